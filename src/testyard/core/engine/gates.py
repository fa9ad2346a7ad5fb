"""Holds a benchmark's result against its gate. Every verdict is made from what this returns."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from testyard.core.model.gate import compare
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import Outcome, Remark, Result, Severity

_PASSES = (Outcome.PASSED, Outcome.FLAKY)


def gated(stage: StagePlan, result: Result) -> Result:
    gate = stage.gates.get(result.id)
    if gate is None or result.outcome not in _PASSES:
        return result
    comparisons = compare(gate, result.metrics)
    faults = [str(one) for one in comparisons if one.state == "regressed"]
    measured = {one.measured.name for one in comparisons}
    faults += (
        f"{one.metric} was not measured" for one in gate.limits if one.metric not in measured
    )
    if not faults:
        return result
    return structs.replace(
        result, outcome=Outcome.FAILED, reason=faults[0], detail="\n".join(faults[1:])
    )


def gate_remarks(stage: StagePlan, results: Iterable[Result]) -> Iterator[Remark]:
    """A pass that the gate did not vouch for is said aloud."""
    for result in (one for one in results if one.id in stage.gates and one.outcome in _PASSES):
        gate = stage.gates[result.id]
        comparisons = compare(gate, result.metrics)
        if warned := [one for one in comparisons if one.state == "warned"]:
            base = warned[0].limit.on_base
            why = gate.leniency or f"the base has regressed too, in run {base and base.run}"
            message = f"{result.id} has regressed, and passes since {why}"
            yield Remark(Severity.NOTE, message, stage.name, "\n".join(map(str, warned)))
        if not comparisons or any(one.state == "no_baseline" for one in comparisons):
            message = f"{result.id} has no baseline with equal settings, so it passes unchecked"
            yield Remark(Severity.NOTE, message, stage.name)
