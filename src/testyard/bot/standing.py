"""The faults that a run leaves, those that it lifts, and those that stand."""

from collections.abc import Iterator, Sequence

from testyard.bot.pipeline import Ending, Fault, Order, Phase, Pipeline, Standing
from testyard.core.engine.verdict import StageReport, by_stage
from testyard.core.model.plan import Plan
from testyard.core.model.request import Selection
from testyard.core.model.results import PASSES, Outcome, Report, Result, Verdict
from testyard.core.model.run import Purpose
from testyard.worker.ids import narrowest_of, scopes_of

PASSED_OR_REUSED = (*PASSES, Outcome.REUSED)
MOST_TESTS = 1000  # of one stage, which must pass as a whole in any case


def is_own(pipeline: Pipeline, target: Order) -> bool:
    """Whether it tests that commit for that base, in whichever pull request."""
    order = pipeline.order
    has_same_base = order.branch == target.branch or order.purpose is Purpose.BRANCH
    return (order.head, order.purpose) == (target.head, target.purpose) and has_same_base


def related(target: Order, pipelines: Sequence[Pipeline]) -> list[Pipeline]:
    """Those whose faults the target answers for, but for any that an override has put behind it.

    A pull request also answers for other commits with its tree, and for its change before a rebase.
    Branches and merge groups do not, since nobody can override their statuses.
    """
    own = [one for one in pipelines if is_own(one, target)]
    trees = {one.tree for one in own if one.tree and target.pull}
    patches = {(one.patch, target.branch) for one in own if one.patch}
    overridden = max((p.id for p in own if p.conclusion.ending is Ending.OVERRIDDEN), default=0)
    later = (one for one in pipelines if one.id > overridden)
    return [
        one
        for one in later
        if is_own(one, target) or one.tree in trees or (one.patch, one.order.branch) in patches
    ]


def standing(target: Order, pipelines: Sequence[Pipeline]) -> list[Standing]:
    """On the tree that was last tested in full for the target.

    Faults of the change's older trees stand too, or any push to the base would lift them.
    """
    full = (one for one in reversed(pipelines) if one.is_full and is_own(one, target))
    tree = next((one.tree for one in full if one.tree), None)
    by_id = {one.id: one for one in related(target, pipelines)}
    lifted = {
        (number, stage)
        for one in by_id.values()
        for number, stage in one.conclusion.lifts
        if number in by_id and (one.tree == tree or by_id[number].tree != tree)
    }
    return [
        Standing(one, fault)
        for one in by_id.values()
        for fault in one.conclusion.faults
        if (one.id, fault.stage) not in lifted
        if not fault.is_loss or one.order.branch == target.branch
    ]


def failures_in(plan: Plan, report: Report) -> tuple[Fault, ...]:
    """Also of a run that was cancelled, or is under way."""
    reports = by_stage(plan, report) if _is_evidence(plan) else {}
    return tuple(
        Fault(name, tuple(r.id for r in own.results if r.outcome.is_failure)[:MOST_TESTS])
        for stage in plan.stages
        if (own := reports.get(name := stage.name)) and own.verdict is Verdict.FAILED
        if not (stage.config.allow_failure or stage.pool.simulated)
    )


def lifted_by(
    pipeline: Pipeline, plan: Plan, report: Report, stands: Sequence[Standing]
) -> Iterator[tuple[int, str]]:
    """Only a pass of the whole stage lifts its fault. The run's own losses stand in their turn."""
    assert pipeline.tested
    reports, stages = by_stage(plan, report), {one.name: one for one in plan.stages}
    tested, accepts = pipeline.tested, plan.request.selection.accept_lost
    excuses_skips = accepts and pipeline.order.may_override
    for one in stands if runs_whole_stages(plan, report) else ():
        fault, stage = one.fault, stages.get(one.fault.stage)
        is_older = one.pipeline.tree != pipeline.tree
        if one.pipeline.phase is not Phase.ENDED or one.pipeline.id >= pipeline.id:
            continue
        if fault.is_loss and fault.stage in tested.withdrawn:
            is_lifted = True
        elif stage is None:
            is_gone = bool(tested.stages) and fault.stage not in tested.stages
            is_lifted = is_gone and (accepts if fault.is_loss else is_older)
        elif stage.config.allow_failure or stage.pool.simulated or not stage.whole:
            is_lifted = stage.config.allow_failure
        else:
            own = reports[stage.name]
            is_lifted = own.verdict is Verdict.PASSED and (
                fault.is_loss or _is_mended(one, own, is_older, excuses_skips)
            )
        if is_lifted:
            yield one.pipeline.id, fault.stage


def runs_whole_stages(plan: Plan, report: Report) -> bool:
    """Also if it leaves some stages out."""
    return _is_evidence(plan) and not any(one.partial for one in report.remarks)


def rerun_command(stands: Sequence[Standing], latest: Pipeline, excuses_skips: bool = False) -> str:
    """`latest` is the pipeline that tells which stages there are now."""
    there = latest.tested.stages if latest.tested else ()
    stands_on = [one for one in stands if not there or one.fault.stage in there]
    in_plain_run = {
        one.fault.stage
        for one in stands_on
        if _is_plain(one.pipeline) and (one.fault.is_loss or one.pipeline.id == latest.id)
    }
    names = dict.fromkeys(s.fault.stage for s in stands_on if s.fault.stage not in in_plain_run)
    flags = [f'--extra-stage "{", ".join(names)}"'] if names else []
    if excuses_skips or any(not one.fault.tests for one in stands_on):
        flags.append("--disable-reuse-test")
    if excuses_skips or any(one.fault.is_loss for one in stands):
        flags.append("--accept-lost")
    return " ".join(["/bot run", *flags])


def skips_a_failure(report: Report, stands: Sequence[Standing]) -> bool:
    failed = {(s.fault.stage, t) for s in stands if not s.fault.is_loss for t in s.fault.tests}
    scopes = {(stage, scope) for stage, test in failed for scope in scopes_of(test)}
    return any(
        one.outcome is Outcome.SKIPPED or one.caveat == "failed_before"
        for one in report.tests
        if (one.stage, one.id) in scopes
    )


def _is_plain(pipeline: Pipeline) -> bool:
    return pipeline.is_full and Selection().covers(pipeline.order.selection)


def _is_evidence(plan: Plan) -> bool:
    """`--waived` runs the tests that are expected to fail, and no others."""
    return not plan.request.selection.waived


def _is_mended(stands: Standing, report: StageReport, is_older: bool, excuses_skips: bool) -> bool:
    """A skip is no pass, and nor is one that is reused from before the failure.

    On another tree a test may be gone or waived, and its passes are that tree's own.
    """

    def counts(result: Result) -> bool:
        if result.outcome is Outcome.SKIPPED:
            return excuses_skips
        if result.outcome is Outcome.REUSED:
            return is_older or result.reused_from > (stands.pipeline.run or 0)
        return is_older or result.outcome in PASSES

    def has_passed(test: str) -> bool:
        result = results.get(narrowest_of(test, results) or "")
        # A file that could not be collected has no result of its own once its tests have run.
        return counts(result) if result else is_older or "::" not in test

    results, tests = {one.id: one for one in report.results}, stands.fault.tests
    return all(map(has_passed, tests)) if tests else any(map(counts, report.results))
