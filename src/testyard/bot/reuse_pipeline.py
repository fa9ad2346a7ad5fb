"""`/bot reuse-pipeline`: passes the gate on the strength of an earlier full pass."""

from sqlalchemy import Connection

from testyard.bot.posts import say, set_status
from testyard.bot.served import Served
from testyard.forge.values import StatusState
from testyard.model.pipeline import Order, Phase, Pipeline, Tested
from testyard.model.units import count
from testyard.report.markdown_text import code_block, inline_code
from testyard.store import pipelines

NO_PASS = "No earlier run of this pull request was a full pass, so there is none to reuse."


def has_full_pass(connection: Connection, served: Served, order: Order) -> bool:
    return bool(pipelines.find(connection, repository=served.key, pull=order.pull, full_pass=True))


def reuse_pipeline(served: Served, pipeline: Pipeline, tested: Tested) -> None:
    order = pipeline.order
    assert order.pull and order.writer
    with served.database.read() as connection:
        earlier = pipelines.find(connection, [Phase.ENDED], repository=served.key, pull=order.pull)
    # One of an equal tree if there is one, and else the latest.
    passes = sorted((one for one in earlier if one.full_pass), key=lambda p: _has_tree(p, tested))
    source = passes[-1] if passes else None
    reply, text, ground = NO_PASS, "", ""
    if source and (difference := _difference(served, source, earlier, pipeline, tested)):
        who, (summary, paths) = inline_code(order.writer), difference
        listing = f"\n\n{code_block(paths)}" if paths else ""
        reply = f"Since run {source.run} passed, {summary}. {who} may not override that.{listing}"
        if order.may_override:
            ground, text = "override", f"Override by {order.writer}: run {source.run} passed, "
            text += f"but since then {summary}"
            reply = (
                f"**Override.** {who} passed the gate of {order.head[:10]} on the strength of "
                f"run {source.run}. Since that run, {summary}.{listing}"
            )
    elif source:
        ground, text = "reuse", f"Reuses run {source.run}, which passed on an equal tree"
        reply = f"Run {source.run} passed on an equal tree, so {order.head[:10]} passes the gate."
    with served.write() as connection:
        now = pipelines.get(connection, pipeline.id)
        if now.phase is Phase.WAITING:
            pipelines.change(connection, pipeline.id, phase=Phase.ENDED)
            if source and ground and now.reports:
                green = StatusState.SUCCESS
                set_status(connection, served, order, green, text, run=source.run, ground=ground)
            elif ground:
                reply = "A newer command has taken over this commit's gate, so I did nothing."
            say(connection, served, order.pull, f"pipeline {pipeline.id}", reply)


def _has_tree(pipeline: Pipeline, tested: Tested) -> bool:
    return pipeline.tested is not None and pipeline.tested.tree == tested.tree


def _difference(
    served: Served, source: Pipeline, earlier: list[Pipeline], pipeline: Pipeline, tested: Tested
) -> tuple[str, str] | None:
    """Why the earlier pass does not speak for this tree, and the paths that differ."""
    assert source.tested
    if not _has_tree(source, tested):
        paths = served.mirror.differences(source.tested.commit, tested.commit)
        has_moved = source.tested.base != tested.base
        where = ", counting the base's" * has_moved
        return f"{count(len(paths), 'file')} changed{where}", "\n".join(paths)
    if source.order.branch != pipeline.order.branch:
        return "the base branch was changed", ""
    later = (one for one in earlier if one.id > source.id and _has_tree(one, tested))
    failed = next((one for one in later if one.has_failed), None)
    return (f"run {failed.run} failed on the same tree", "") if failed else None
