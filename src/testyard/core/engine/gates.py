"""Holds a benchmark's result against its thresholds."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from testyard.core.model.metrics import compare
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import PASSES, Outcome, Remark, Result, Severity


def _within_thresholds(stage: StagePlan, result: Result) -> Result:
    thresholds = stage.thresholds.get(result.id)
    if thresholds is None or result.outcome not in PASSES:
        return result
    comparisons = compare(thresholds, result.metrics)
    faults = [str(one) for one in comparisons if one.state == "regressed"]
    measured = {one.measured.name for one in comparisons}
    faults += (
        f"{one.metric} was not measured" for one in thresholds.limits if one.metric not in measured
    )
    if not faults:
        return result
    return structs.replace(
        result, outcome=Outcome.FAILED, reason=faults[0], detail="\n".join(faults[1:])
    )


def _threshold_remarks(stage: StagePlan, results: Iterable[Result]) -> Iterator[Remark]:
    """Tells of each pass that its thresholds did not vouch for."""
    for result in (one for one in results if one.id in stage.thresholds and one.outcome in PASSES):
        thresholds = stage.thresholds[result.id]
        comparisons = compare(thresholds, result.metrics)
        if warned := [one for one in comparisons if one.state == "warned"]:
            base = warned[0].limit.on_base
            why = thresholds.leniency or f"the base has regressed too, in run {base and base.run}"
            message = f"{result.id} has regressed, and passes since {why}"
            yield Remark(Severity.NOTE, message, stage.name, "\n".join(map(str, warned)))
        if not comparisons or any(one.state == "no_baseline" for one in comparisons):
            message = f"{result.id} has no baseline with equal settings, so it passes unchecked"
            yield Remark(Severity.NOTE, message, stage.name)
