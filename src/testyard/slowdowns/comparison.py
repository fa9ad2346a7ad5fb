"""A run against its base: the tests that it makes slower or faster, and failures that both have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from sqlalchemy import Connection

from testyard.core.model.plan import Plan
from testyard.core.model.results import Outcome, Result
from testyard.slowdowns import queries
from testyard.slowdowns.changes import NOTICEABLE
from testyard.slowdowns.model import Shift
from testyard.slowdowns.queries import StageRun
from testyard.slowdowns.statistics.steps import differs

_BASE_RUNS = 10
_MOST_FAILURES = 300


def shifts(
    connection: Connection,
    repository: str,
    of_base: Sequence[StageRun],
    plan: Plan,
    results: Sequence[Result],
) -> list[Shift]:
    """Against the last runs of the base on the same hardware. The largest first."""
    base = _latest(of_base)
    passed: dict[str, list[Result]] = defaultdict(list)
    for result in (one for one in results if one.outcome is Outcome.PASSED):
        passed[result.stage].append(result)
    found = [
        shift
        for stage in plan.stages
        if (runs := base.get((stage.name, stage.hardware)))
        for shift in _of_stage(connection, repository, stage.name, runs, passed[stage.name])
    ]
    return sorted(found, key=lambda one: -abs(one.after - one.before))


def shared_failures(
    connection: Connection,
    repository: str,
    of_base: Sequence[StageRun],
    plan: Plan,
    results: Sequence[Result],
) -> Iterator[tuple[Result, int]]:
    """Each with the run in which the base, when it last ran that test, failed it too."""
    base, hardware = _latest(of_base), {stage.name: stage.hardware for stage in plan.stages}
    for result in [one for one in results if one.outcome.is_failure][:_MOST_FAILURES]:
        runs = base.get((result.stage, hardware[result.stage]), [])
        found = queries.outcomes(connection, repository, result.stage, runs, result.id)
        ends = {run: end for run, end, _ in found if end.is_failure or end in queries.TIMED}
        if (last := next((run for run in runs[::-1] if run in ends), 0)) and ends[last].is_failure:
            yield result, last


def _latest(of_base: Sequence[StageRun]) -> dict[tuple[str, str], list[int]]:
    runs: dict[tuple[str, str], list[int]] = defaultdict(list)
    for one in of_base:
        runs[one.stage, one.hardware].append(one.run)
    return {key: own[-_BASE_RUNS:] for key, own in runs.items()}


def _of_stage(
    connection: Connection, repository: str, stage: str, runs: list[int], results: list[Result]
) -> Iterator[Shift]:
    long: dict[str, dict[int, float]] = defaultdict(dict)
    for test, run, seconds in queries.durations(connection, repository, stage, runs, NOTICEABLE):
        long[test][run] = seconds
    for result in results:
        by_run = long.get(result.id, {})
        if not by_run and result.seconds > NOTICEABLE:
            ends = queries.outcomes(connection, repository, stage, runs, result.id)
            by_run = {run: seconds for run, end, seconds in ends if end in queries.TIMED}
        before = [by_run[run] for run in runs if run in by_run]
        if differs(before, result.seconds) and abs(result.seconds - median(before)) > NOTICEABLE:
            yield Shift(result.id, stage, median(before), result.seconds, len(before))
