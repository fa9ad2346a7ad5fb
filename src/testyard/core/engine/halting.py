"""Says when a whole run stops early: after `-x` or `--maxfail`, or after `quit` in a debugger.

The run's state asks at each tick, and has the reconciler cancel what still runs. A shard that has
met the cause itself ends in order, by `worker/halt.py`. A stop only ever leaves tests `not_run`.
"""

from collections.abc import Iterator

from msgspec import structs

from testyard.core.engine.events import EventsByShard, ShardEvents
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Outcome, Remark, RemarkKind, Report, Severity
from testyard.core.model.units import count
from testyard.worker.job import FAILURES, Retries


def why_halted(plan: Plan, shard_events: EventsByShard) -> str:
    """Empty while the run may go on."""
    if any(events.asides.quitters for events in shard_events.values()):
        return "the debugger was quit"
    if not (maxfail := plan.request.maxfail):
        return ""
    failures = {
        (stage.name, test)
        for stage in plan.stages
        for shard in stage.shards
        for test in _final_failures(stage, shard_events[shard.name])
    }
    flag = "-x" if maxfail == 1 else "--maxfail"
    return f"{count(maxfail, 'test')} failed first ({flag})" if len(failures) >= maxfail else ""


def halts_by_itself(plan: Plan, stage: StagePlan, events: ShardEvents) -> bool:
    failures = sum(1 for _ in _final_failures(stage, events))
    return bool(events.asides.quitters) or 0 < plan.request.maxfail <= failures


def _final_failures(stage: StagePlan, events: ShardEvents) -> Iterator[str]:
    """Those that no retry can lift. A file that could not be collected gets no retry."""
    config = stage.config
    retries = Retries(config.retries, config.retry_under)
    for test in () if config.allow_failure else events.failing:
        failures = [one for one in events.tries.get(test, ()) if one.outcome in FAILURES]
        is_file = not ("::" in test or config.ctest) and all(s.name != test for s in stage.steps)
        is_last = failures and not (
            failures[-1].trial or retries.allow(len(failures), failures[-1])
        )
        if events.ended or is_file or is_last:
            yield test


def with_halt(plan: Plan, report: Report, shard_events: EventsByShard) -> Report:
    """Tells of the stop once, in place of each shard and test that it has cut short."""
    if not (why := why_halted(plan, shard_events)):
        return report
    tests = tuple(
        structs.replace(one, reason=why) if one.outcome is Outcome.NOT_RUN else one
        for one in report.tests
    )
    remarks = [one for one in report.remarks if one.kind is not RemarkKind.UNFINISHED]
    if len(remarks) < len(report.remarks) or any(one.outcome is Outcome.NOT_RUN for one in tests):
        told = Remark(Severity.INCOMPLETE, f"stopped early, since {why}", kind=RemarkKind.HALTED)
        # Each stage keeps a remark, since its own verdict goes by them.
        stages = {one.stage for one in report.remarks if one.kind is RemarkKind.UNFINISHED}
        remarks += [structs.replace(told, stage=name) for name in sorted(stages)] or [told]
    return structs.replace(report, tests=tests, remarks=tuple(remarks))
