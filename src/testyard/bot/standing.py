"""The faults that a run leaves, those that it lifts, and those that stand."""

from collections.abc import Iterator, Mapping, Sequence

from testyard.engine.standing import PASSES
from testyard.engine.verdict import StageReport, by_stage
from testyard.model.pipeline import Ending, Fault, Order, Phase, Pipeline, Purpose, Standing
from testyard.model.plan import Plan
from testyard.model.request import Selection
from testyard.model.results import Outcome, Report, Result, Verdict
from testyard.worker.ids import scopes_of

_MOST_TESTS = 1000  # of one stage, which must pass as a whole in any case


def is_own(pipeline: Pipeline, target: Order) -> bool:
    """Whether it tests that commit for that base, in whichever pull request."""
    order = pipeline.order
    has_same_base = order.branch == target.branch or order.purpose is Purpose.BRANCH
    return (order.head, order.purpose) == (target.head, target.purpose) and has_same_base


def standing(target: Order, pipelines: Sequence[Pipeline]) -> list[Standing]:
    """On the tree that was last tested in full for the target.

    Faults of the commit's older trees stand too, or any push to the base would lift them. Only a
    pull request answers for the faults of other commits, since only there can one be overridden.
    """
    own = [one for one in pipelines if is_own(one, target)]
    trees = [one.tree for one in own if one.tree]
    tree = next((one.tree for one in reversed(own) if one.tree and one.is_full), None)
    shares_tree = (one for one in pipelines if target.pull and one.tree in trees)
    related = {one.id: one for one in (*own, *shares_tree)}
    overridden = max((p.id for p in own if p.conclusion.ending is Ending.OVERRIDDEN), default=0)
    lifted = {
        (number, stage)
        for one in related.values()
        for number, stage in one.conclusion.lifts
        if number in related and (one.tree == tree or related[number].tree != tree)
    }
    return [
        Standing(related[number], fault)
        for number in sorted(related)
        for fault in related[number].conclusion.faults
        if number > overridden and (number, fault.stage) not in lifted
    ]


def failures_in(plan: Plan, report: Report) -> tuple[Fault, ...]:
    """Also of a run that was cancelled, or is under way."""
    reports = by_stage(plan, report) if _is_evidence(plan) else {}
    return tuple(
        Fault(name, tuple(r.id for r in own.results if r.outcome.is_failure)[:_MOST_TESTS])
        for stage in plan.stages
        if (own := reports.get(name := stage.name)) and own.verdict is Verdict.FAILED
        if not (stage.stage.allow_failure or stage.pool.simulated)
    )


def lifted_by(
    pipeline: Pipeline, plan: Plan, report: Report, stands: Sequence[Standing]
) -> Iterator[tuple[int, str]]:
    """Only a pass of the whole stage lifts its fault. The run's own losses stand in their turn."""
    assert pipeline.tested
    reports, stages = by_stage(plan, report), {one.name: one for one in plan.stages}
    for one in stands if runs_whole_stages(plan, report) else ():
        fault, stage = one.fault, stages.get(one.fault.stage)
        is_older = one.pipeline.tree != pipeline.tree
        if one.pipeline.phase is not Phase.ENDED or one.pipeline.id >= pipeline.id:
            continue
        if stage is None:
            is_gone = is_older and fault.stage not in pipeline.tested.stages
            is_lifted = is_gone or (fault.is_loss and fault.stage in pipeline.tested.withdrawn)
        elif stage.stage.allow_failure or stage.pool.simulated or not stage.whole:
            is_lifted = stage.stage.allow_failure
        else:
            own = reports[stage.name]
            is_lifted = own.verdict is Verdict.PASSED and (
                is_older or fault.is_loss or _ran_again(fault, own)
            )
        if is_lifted:
            yield one.pipeline.id, fault.stage


def runs_whole_stages(plan: Plan, report: Report) -> bool:
    """Also if it leaves some stages out."""
    return _is_evidence(plan) and not any(one.partial for one in report.remarks)


def rerun_command(stands: Sequence[Standing], latest: Pipeline) -> str:
    """`latest` is the pipeline that tells which stages there are now."""
    there = latest.tested.stages if latest.tested else ()
    stands_on = [one for one in stands if not there or one.fault.stage in there]
    extra = (one for one in stands_on if not (one.fault.is_loss and _is_plain(one.pipeline)))
    names = dict.fromkeys(one.fault.stage for one in extra)
    flags = [f'--extra-stage "{", ".join(names)}"'] if names else []
    if any(not one.fault.tests for one in stands_on):
        flags.append("--disable-reuse-test")
    if any(one.fault.is_loss for one in stands):
        flags.append("--accept-lost")
    return " ".join(["/bot run", *flags])


def _is_plain(pipeline: Pipeline) -> bool:
    return pipeline.is_full and Selection().covers(pipeline.order.selection)


def _is_evidence(plan: Plan) -> bool:
    """`--waived` runs the tests that are expected to fail, and no others."""
    return not plan.request.selection.waived


def _ran_again(fault: Fault, report: StageReport) -> bool:
    """A pass that is reused is older than the failure, and a skip is no pass."""
    if not fault.tests:
        return any(one.outcome is not Outcome.REUSED for one in report.results)
    results = {one.id: one for one in report.results}
    return all(_has_passed(test, results) for test in fault.tests)


def _has_passed(test: str, results: Mapping[str, Result]) -> bool:
    result = next(filter(None, map(results.get, scopes_of(test))), None)
    # A file that could not be collected has no result of its own once its tests have run.
    return result.outcome in PASSES if result else "::" not in test
