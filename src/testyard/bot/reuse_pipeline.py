"""`/bot reuse-pipeline`: passes the gate on the strength of an earlier full pass."""

from sqlalchemy import Connection

from testyard.bot.pipeline import Conclusion, Ending, Order, Phase, Pipeline, Tested
from testyard.bot.posts import put_into_effect, say
from testyard.bot.served import Served
from testyard.bot.standing import standing
from testyard.bot.store import pipelines
from testyard.core.model.units import count
from testyard.core.report.markdown_text import code_block, inline_code

NO_PASS = "No earlier run of this pull request was a full pass, so there is none to reuse."


def full_passes(connection: Connection, served: Served, order: Order) -> list[Pipeline]:
    found = pipelines.find(connection, repository=served.key, pull=order.pull, is_full=True)
    return [one for one in found if one.conclusion.ending is Ending.PASSED]


def reuse_pipeline(served: Served, pipeline: Pipeline, tested: Tested) -> None:
    order = pipeline.order
    assert order.pull
    with served.database.read() as connection:
        passes = full_passes(connection, served, order)
    # One of an equal tree if there is one, and else the latest.
    source = max(passes, key=lambda one: (one.tree == tested.tree, one.id))
    summary, paths = _difference(served, source, order, tested)
    with served.write() as connection:
        if pipelines.get(connection, pipeline.id).phase is not Phase.WAITING:
            return
        pipelines.change(connection, pipeline.id, phase=Phase.ENDED, tested=tested)
        stands = standing(order, pipelines.around(connection, served.key, order.head))
        if stands and not summary:
            what = "lost tests" if stands[0].fault.is_loss else "failed"
            where = "the same" if stands[0].pipeline.tree == tested.tree else "an earlier"
            summary = f"run {stands[0].pipeline.run} {what} on {where} tree"
        conclusion, reply = _answer(order, source, summary, paths)
        passes_gate = bool(conclusion.ending)
        now = pipelines.change(connection, pipeline.id, conclusion=conclusion, is_full=passes_gate)
        note = put_into_effect(connection, served, now)
        say(connection, served, order.pull, f"pipeline {now.id}", reply + note * passes_gate)


def _difference(served: Served, source: Pipeline, order: Order, tested: Tested) -> tuple[str, str]:
    """Why the earlier pass does not speak for this tree, and the paths that differ."""
    assert source.tested
    if source.tree != tested.tree:
        paths = served.mirror.differences(source.tested.commit, tested.commit)
        where = ", counting the base's" * (source.tested.base != tested.base)
        return f"since then {count(len(paths), 'file')} changed{where}", "\n".join(paths)
    if source.order.branch != order.branch:
        return "against another base branch", ""
    if not source.order.selection.covers(order.selection):
        return "a label has asked for more", ""
    return "", ""


def _answer(order: Order, source: Pipeline, summary: str, paths: str) -> tuple[Conclusion, str]:
    assert order.writer
    run, who, head = source.run, inline_code(order.writer), order.head[:10]
    listing = f"\n\n{code_block(paths)}" if paths else ""
    if not summary:
        text = f"Reuses run {run}, which passed on an equal tree"
        reply = f"Run {run} passed on an equal tree, so {head} passes the gate."
        return Conclusion(Ending.REUSED, text, source=run), reply
    if not order.may_override:
        return (
            Conclusion(),
            f"Run {run} passed, but {summary}. {who} may not override that.{listing}",
        )
    text = f"Override by {order.writer}: run {run} passed, but {summary}"
    reply = (
        f"**Override.** {who} passed the gate of {head} on the strength of "
        f"run {run}. It passed, but {summary}.{listing}"
    )
    return Conclusion(Ending.OVERRIDDEN, text, source=run), reply
