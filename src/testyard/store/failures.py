"""What still failed when a pull request last ran."""

from collections import defaultdict

from sqlalchemy import Connection, exists, select

from testyard.model.results import Outcome
from testyard.model.run import Run
from testyard.store.schema import results, runs, tests

_RUNS_READ = 5  # the very last may have been stopped before it got to the failure
_MOST = 1000  # with more, any order shows one soon


def last_failures(connection: Connection, run: Run) -> dict[str, list[str]]:
    """By stage. Nothing for a run that belongs to no pull request."""
    origin = run.provenance
    if origin.change is None:
        return {}
    same = (runs.c.repository == origin.repository, runs.c.change == origin.change)
    earlier = select(runs.c.id).where(*same, runs.c.id < run.id).order_by(runs.c.id.desc())
    recent = list(connection.scalars(earlier.limit(_RUNS_READ)))
    later = results.alias()
    has_passed_since = exists().where(
        later.c.test == results.c.test,
        later.c.run.in_(recent),
        later.c.run > results.c.run,
        later.c.outcome == Outcome.PASSED.value,
    )
    failures = [outcome.value for outcome in Outcome if outcome.is_failure]
    query = (
        select(tests.c.stage, tests.c.name)
        .join(results)
        .where(results.c.run.in_(recent), results.c.outcome.in_(failures), ~has_passed_since)
    )
    found = defaultdict(list)
    for stage, test in connection.execute(query.distinct().limit(_MOST)):
        found[stage].append(test)
    return dict(found)
