"""`/bot reuse-pipeline`: passes the gate on the strength of an earlier full pass."""

from sqlalchemy import Connection

from testyard.bot.actions import put_into_effect, say
from testyard.bot.context import RepoContext
from testyard.bot.gate import open_faults
from testyard.bot.pipeline import Conclusion, Phase, Pipeline, PipelineEnding, PipelineSpec, Tested
from testyard.bot.store import pipelines
from testyard.core.model.units import count
from testyard.core.report.text import code_block, inline_code

NO_PASS = "No earlier run of this pull request was a full pass, so there is none to reuse."


def full_passes(connection: Connection, repo: RepoContext, spec: PipelineSpec) -> list[Pipeline]:
    found = pipelines.find(connection, repository=repo.key, pull=spec.pull, is_full=True)
    return [one for one in found if one.conclusion.ending is PipelineEnding.PASSED]


def reuse_pipeline(repo: RepoContext, pipeline: Pipeline, tested: Tested) -> None:
    spec = pipeline.spec
    assert spec.pull
    with repo.database.read() as connection:
        passes = full_passes(connection, repo, spec)
    # One of an equal tree if there is one, and else the latest.
    source = max(passes, key=lambda one: (one.tree == tested.tree, one.id))
    summary, paths = _difference(repo, source, spec, tested)
    with repo.write() as connection:
        if pipelines.get(connection, pipeline.id).phase is not Phase.WAITING:
            return
        pipelines.change(connection, pipeline.id, phase=Phase.ENDED, tested=tested)
        faults = open_faults(spec, pipelines.around(connection, repo.key, spec.head))
        if faults and not summary:
            what = "lost tests" if faults[0].fault.is_loss else "failed"
            where = "the same" if faults[0].pipeline.tree == tested.tree else "an earlier"
            summary = f"run {faults[0].pipeline.run} {what} on {where} tree"
        conclusion, reply = _answer(spec, source, summary, paths)
        passes_gate = bool(conclusion.ending)
        now = pipelines.change(connection, pipeline.id, conclusion=conclusion, is_full=passes_gate)
        note = put_into_effect(connection, repo, now)
        say(connection, repo, spec.pull, f"pipeline {now.id}", reply + note * passes_gate)


def _difference(
    repo: RepoContext, source: Pipeline, spec: PipelineSpec, tested: Tested
) -> tuple[str, str]:
    """Why the earlier pass does not speak for this tree, and the paths that differ."""
    assert source.tested
    if source.tree != tested.tree:
        paths = repo.mirror.differences(source.tested.commit, tested.commit)
        where = ", counting the base's" * (source.tested.base != tested.base)
        return f"since then {count(len(paths), 'file')} changed{where}", "\n".join(paths)
    if source.spec.branch != spec.branch:
        return "against another base branch", ""
    if not source.spec.selection.covers(spec.selection):
        return "a label has asked for more", ""
    return "", ""


def _answer(
    spec: PipelineSpec, source: Pipeline, summary: str, paths: str
) -> tuple[Conclusion, str]:
    assert spec.writer
    run, who, head = source.run, inline_code(spec.writer), spec.head[:10]
    listing = f"\n\n{code_block(paths)}" if paths else ""
    if not summary:
        text = f"Reuses run {run}, which passed on an equal tree"
        reply = f"Run {run} passed on an equal tree, so {head} passes the gate."
        return Conclusion(PipelineEnding.REUSED, text, source=run), reply
    if not spec.may_override:
        reply = f"Run {run} passed, but {summary}. {who} may not override that.{listing}"
        return Conclusion(), reply
    text = f"Override by {spec.writer}: run {run} passed, but {summary}"
    reply = (
        f"**Override.** {who} passed the gate of {head} on the strength of "
        f"run {run}. It passed, but {summary}.{listing}"
    )
    return Conclusion(PipelineEnding.OVERRIDDEN, text, source=run), reply
