"""The tests that a change makes clearly slower or faster than its base."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from sqlalchemy import Connection

from testyard.investigate.changes import NOTICEABLE
from testyard.investigate.statistics.steps import differs
from testyard.model.plan import Plan
from testyard.model.results import Outcome, Result
from testyard.model.slowdown import Shift
from testyard.store import series

_BASE_RUNS = 10


def shifts(
    connection: Connection, repository: str, branch: str, plan: Plan, results: Sequence[Result]
) -> list[Shift]:
    """Against the latest runs of the branch on the same hardware. The largest first."""
    base: dict[tuple[str, str], list[int]] = defaultdict(list)
    for run in series.stage_runs(connection, repository, branch=branch):
        base[run.stage, run.hardware].append(run.run)
    passed: dict[str, list[Result]] = defaultdict(list)
    for result in (one for one in results if one.outcome is Outcome.PASSED):
        passed[result.stage].append(result)
    found = [
        shift
        for stage in plan.stages
        if (runs := base[stage.name, stage.hardware][-_BASE_RUNS:])
        for shift in _of_stage(connection, repository, stage.name, runs, passed[stage.name])
    ]
    return sorted(found, key=lambda one: -abs(one.after - one.before))


def _of_stage(
    connection: Connection, repository: str, stage: str, runs: list[int], results: list[Result]
) -> Iterator[Shift]:
    long: dict[str, dict[int, float]] = defaultdict(dict)
    for test, run, seconds in series.durations(connection, repository, stage, runs, NOTICEABLE):
        long[test][run] = seconds
    for result in results:
        by_run = long.get(result.id, {})
        if not by_run and result.seconds > NOTICEABLE:
            ends = series.outcomes(connection, repository, stage, runs, result.id)
            by_run = {run: seconds for run, end, seconds in ends if end in series.TIMED}
        before = [by_run[run] for run in sorted(by_run)]
        if differs(before, result.seconds) and abs(result.seconds - median(before)) > NOTICEABLE:
            yield Shift(result.id, stage, median(before), result.seconds, len(before))
