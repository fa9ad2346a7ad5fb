"""How tests fared in the latest runs of a branch."""

from collections.abc import Collection

from msgspec import Struct
from sqlalchemy import Connection, select

from testyard.model.pipeline import Purpose
from testyard.model.results import Outcome
from testyard.store.schema import results, runs, tests

RUNS_READ = 50


class Precedent(Struct, frozen=True):
    run: int
    commit: str
    outcome: Outcome
    details: str  # JSON, with the reason and the traceback


def latest_runs(connection: Connection, repository: str, branch: str) -> list[int]:
    query = select(runs.c.id).filter_by(
        repository=repository, branch=branch, purpose=Purpose.BRANCH
    )
    query = query.where(runs.c.verdict.is_not(None)).order_by(runs.c.id.desc())
    return list(connection.scalars(query.limit(RUNS_READ)))


def precedents(
    connection: Connection, among: Collection[int], stage: str, test: str
) -> list[Precedent]:
    """Latest first."""
    named = connection.execute(select(tests.c.id, tests.c.stage).filter_by(name=test))
    query = (
        select(runs.c.id, runs.c.commit, results.c.outcome, results.c.details)
        .select_from(results.join(runs))
        .where(results.c.run.in_(among))
        .where(results.c.test.in_([one.id for one in named if one.stage == stage]))
        .order_by(runs.c.id.desc())
    )
    rows = connection.execute(query)
    return [Precedent(run, sha, Outcome(end), details or "{}") for run, sha, end, details in rows]
