"""How tests fared in the latest runs of a branch."""

from collections.abc import Sequence

from msgspec import Struct
from sqlalchemy import Connection, Select, bindparam, select

from testyard.core.model.results import Outcome, Verdict
from testyard.core.model.run import Gone, Purpose
from testyard.core.store.runs import RUNS_READ
from testyard.core.store.schema import results, runs, stage_results, tests

# Built once, since that takes longer than to run them, which is done for each failure.
_NAMED = select(tests.c.id, tests.c.stage).where(tests.c.name == bindparam("name"))
_PRECEDENTS = (
    select(runs.c.id, runs.c.commit, results.c.outcome, results.c.details)
    .select_from(results.join(runs))
    .where(results.c.run.in_(bindparam("among")), results.c.test.in_(bindparam("ids")))
)


class Precedent(Struct, frozen=True):
    run: int
    commit: str
    outcome: Outcome
    details: str  # JSON, with the reason and the traceback


class WholeRun(Struct, frozen=True):
    """A run that was asked for all of a stage's tests."""

    id: int
    commit: str
    verdict: Verdict  # of the stage


def latest_runs(connection: Connection, repository: str, branch: str) -> list[int]:
    query = select(runs.c.id).filter_by(
        repository=repository, branch=branch, purpose=Purpose.BRANCH
    )
    query = query.where(runs.c.verdict.is_not(None)).order_by(runs.c.id.desc())
    return list(connection.scalars(query.limit(RUNS_READ)))


def runs_of_stage(
    connection: Connection, repository: str, branch: str, stage: str
) -> list[tuple[int, str]]:
    """Each with its commit, latest first. One of only the waived tests does not count."""
    query = _of_stage(repository, branch, stage).where(runs.c.scope != "waived")
    return [(row.id, row.commit) for row in connection.execute(query)]


def whole_runs(connection: Connection, repository: str, branch: str, stage: str) -> list[WholeRun]:
    """Latest first."""
    query = _of_stage(repository, branch, stage).where(runs.c.scope.in_(("full", "stages")))
    return [WholeRun(run, sha, Verdict(end)) for run, sha, end in connection.execute(query)]


def _of_stage(repository: str, branch: str, stage: str) -> Select[int, str, str]:
    return (
        select(runs.c.id, runs.c.commit, stage_results.c.verdict)
        .select_from(runs)
        .filter_by(repository=repository, branch=branch, purpose=Purpose.BRANCH)
        .join(stage_results)
        .where(stage_results.c.stage == stage)
        .where(runs.c.pruned.is_distinct_from(Gone.RESULTS.value))
        .order_by(runs.c.id.desc())
        .limit(RUNS_READ)
    )


def stages_of(connection: Connection, run: int) -> set[str]:
    return set(connection.scalars(select(stage_results.c.stage).filter_by(run=run)))


def outcomes(connection: Connection, run: int, stage: str) -> dict[str, Outcome]:
    query = select(tests.c.name, results.c.outcome).join(results)
    rows = connection.execute(query.where(results.c.run == run, tests.c.stage == stage))
    return {test: Outcome(outcome) for test, outcome in rows}


def precedents(
    connection: Connection, among: Sequence[int], stage: str, test: str
) -> list[Precedent]:
    """In the order of the runs."""
    named = connection.execute(_NAMED, {"name": test})
    ids = [one.id for one in named if one.stage == stage]
    rows = connection.execute(_PRECEDENTS, {"among": list(among), "ids": ids})
    found = {run: Precedent(run, sha, Outcome(end), text or "{}") for run, sha, end, text in rows}
    return [found[run] for run in among if run in found]
