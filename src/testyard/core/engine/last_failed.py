"""Finds the tests for `--lf`: those that failed in a local run, and have not passed since.

The command asks before it plans. A test that has passed without its company is still among them
for as long as `standing.py` keeps its failure.
"""

from collections.abc import Iterator, Mapping

from sqlalchemy import ColumnElement, Connection, func, select

from testyard.core.engine.standing import load_standing
from testyard.core.model.results import PASSES, Outcome, Verdict
from testyard.core.model.run import Purpose, Run
from testyard.core.store.database import Database
from testyard.core.store.schema import results, runs, stage_results, tests
from testyard.worker.ids import EVERYTHING, reach_of

_FAILURES = [outcome.value for outcome in Outcome if outcome.is_failure]
_PASSES = [outcome.value for outcome in (*PASSES, Outcome.REUSED)]


def last_failed(database: Database, run: Run) -> dict[str, tuple[str, ...]]:
    """By stage. `run` is not stored, and says which stages and which tree are meant."""
    standing, found = load_standing(database, run), {}
    own = (runs.c.repository == run.provenance.repository) & (runs.c.purpose == Purpose.LOCAL)
    with database.read() as connection:
        for name, has_files in ((one.name, not one.config.ctest) for one in run.plan.stages):
            latest = _since_failure(connection, own, name, has_files)
            # Tests that have skipped ever since would by themselves make a run that tests nothing.
            if standing.get(name) or any(outcome in _FAILURES for outcome in latest.values()):
                found[name] = tuple(sorted({*latest, *standing.get(name, ())}))
    return found


def _since_failure(
    connection: Connection, own: ColumnElement[bool], stage: str, has_files: bool
) -> dict[str, str]:
    """The latest outcome of each test that has failed, and not passed since."""
    of_stage = select(runs.c.id).join(stage_results).where(own, stage_results.c.stage == stage)
    # A test that a whole pass did not hold is gone.
    whole = of_stage.where(stage_results.c.is_whole, stage_results.c.verdict == Verdict.PASSED)
    since = connection.scalar(whole.order_by(runs.c.id.desc()).limit(1)) or 0
    red = of_stage.where(runs.c.id > since, stage_results.c.failed > 0)
    failed = select(results.c.test).where(results.c.run.in_(red), results.c.outcome.in_(_FAILURES))
    query = (
        select(tests.c.name, results.c.run, results.c.outcome)
        .select_from(results.join(tests).join(runs))
        .where(own, tests.c.stage == stage, results.c.test.in_(failed), results.c.run > since)
        .where(results.c.outcome != Outcome.NOT_RUN.value)
        .order_by(results.c.run)
    )
    latest: dict[str, str] = {}
    failed_in: dict[str, int] = {}
    for test, number, outcome in connection.execute(query):
        if outcome in _PASSES:
            latest.pop(test, None)
        elif outcome in _FAILURES:
            latest[test], failed_in[test] = outcome, number
        elif test in latest:
            latest[test] = outcome
    files = {test: failed_in[test] for test in latest if has_files and "::" not in test}
    for file in _collected_since(connection, own & (tests.c.stage == stage), files):
        del latest[file]
    return latest


def _collected_since(
    connection: Connection, own: ColumnElement[bool], files: Mapping[str, int]
) -> Iterator[str]:
    """A file that could not be collected never passes under its own id, but its tests do."""
    for file, number in files.items():
        scope = reach_of(file)
        starts = [""] if scope == EVERYTHING else [f"{scope}::", f"{scope}/"]
        query = select(results.c.run).select_from(results.join(tests).join(runs)).limit(1)
        query = query.where(own, results.c.run > number, results.c.attempts > 0)
        query = query.where(tests.c.name != file)
        inside = (func.substr(tests.c.name, 1, len(start)) == start for start in starts)
        if any(connection.scalar(query.where(one)) for one in inside):
            yield file
