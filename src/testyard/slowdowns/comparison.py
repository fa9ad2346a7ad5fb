"""Compares a run with its base: which tests are slower or faster, and which fail in both."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.model.plan import Plan
from testyard.core.model.results import Outcome, Remark, Report, Result, Severity
from testyard.core.model.run import Run
from testyard.core.model.units import count
from testyard.core.store.database import Database
from testyard.core.workspace.git import Lineage, commit_of
from testyard.slowdowns import queries
from testyard.slowdowns.model import Shift
from testyard.slowdowns.queries import StageRun, stage_runs
from testyard.slowdowns.report import shift
from testyard.slowdowns.series import NOTICEABLE, along
from testyard.slowdowns.statistics.steps import differs

_LISTED = 20
_BASE_RUNS = 10
_MOST_FAILURES = 300


def with_base_notes(database: Database, run: Run, report: Report) -> Report:
    """For `--base`: adds what a pull request's comment would say of the base. No verdict changes.

    It goes by the earlier runs of the base and of the commits before it.
    """
    repository, base = run.provenance.repository, run.provenance.base
    if not (base and run.root.is_dir() and commit_of(run.root, base)):
        return report
    with database.read() as connection:
        earlier = [one for one in stage_runs(connection, repository) if one.run < run.id]
        of_base = [one for own in along(Lineage(run.root, base), earlier).values() for one in own]
        compared = (connection, repository, of_base, run.plan, report.tests)
        failures = [f"{one.id} (run {number})" for one, number in _shared_failures(*compared)]
        moved = [f"{one.test}: {shift(one.before, one.after, 's')}" for one in shifts(*compared)]
    notes = {
        f"the base fails {len(failures):,} of these tests too": failures,
        f"clearly slower or faster than on the base: {count(len(moved), 'test')}": moved,
    }
    remarks = (
        Remark(Severity.NOTE, message, detail="\n".join(lines[:_LISTED]))
        for message, lines in notes.items()
        if lines
    )
    return structs.replace(report, remarks=(*report.remarks, *remarks))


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


def _shared_failures(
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
