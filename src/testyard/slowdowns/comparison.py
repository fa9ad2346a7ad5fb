"""Compares a run with its base: which tests are slower or faster, and which fail in both."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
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
        runs, tests = BaseRuns(connection, repository, of_base, run.plan), report.tests
        failures = [f"{one.id} (run {number})" for one, number in runs.shared_failures(tests)]
        moved = [f"{one.test}: {shift(one.before, one.after, 's')}" for one in runs.shifts(tests)]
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


class BaseRuns:
    """The base's last runs of each stage of a plan, on the same hardware."""

    def __init__(
        self, connection: Connection, repository: str, of_base: Sequence[StageRun], plan: Plan
    ) -> None:
        runs = defaultdict(list)
        for one in of_base:
            runs[one.stage, one.hardware].append(one.run)
        self._runs = {one.name: runs[one.name, one.hardware][-_BASE_RUNS:] for one in plan.stages}
        self._durations = partial(queries.durations, connection, repository)
        self._outcomes = partial(queries.outcomes, connection, repository)

    def shared_failures(self, results: Sequence[Result]) -> Iterator[tuple[Result, int]]:
        """Each with the run in which the base, when it last ran that test, failed it too."""
        for result in [one for one in results if one.outcome.is_failure][:_MOST_FAILURES]:
            runs = self._runs[result.stage]
            found = self._outcomes(result.stage, runs, result.id)
            ends = {run: end for run, end, _ in found if end.is_failure or end in queries.TIMED}
            last = next((run for run in reversed(runs) if run in ends), None)
            if last and ends[last].is_failure:
                yield result, last

    def shifts(self, results: Sequence[Result]) -> list[Shift]:
        """The largest first."""
        passed = defaultdict(list)
        for result in (one for one in results if one.outcome is Outcome.PASSED and not one.shared):
            passed[result.stage].append(result)
        stages = (stage for stage, runs in self._runs.items() if runs)
        found = (one for stage in stages for one in self._shifts_in(stage, passed[stage]))
        return sorted(found, key=lambda one: -abs(one.after - one.before))

    def _shifts_in(self, stage: str, results: list[Result]) -> Iterator[Shift]:
        runs = self._runs[stage]
        long: dict[str, dict[int, float]] = defaultdict(dict)
        for test, run, seconds in self._durations(stage, runs, NOTICEABLE):
            long[test][run] = seconds
        for result in results:
            by_run, now = long.get(result.id, {}), result.seconds
            if not by_run and now > NOTICEABLE:
                ends = self._outcomes(stage, runs, result.id)
                by_run = {run: s for run, end, s in ends if end in queries.TIMED and s is not None}
            before = [by_run[run] for run in runs if run in by_run]
            if result.compiled and before and now > median(before):
                continue  # The base may have found its kernels in a cache.
            if differs(before, now) and abs(now - median(before)) > NOTICEABLE:
                yield Shift(result.id, stage, median(before), now, len(before))
