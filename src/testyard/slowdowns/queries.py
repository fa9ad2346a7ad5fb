"""What the runs of a repository measured, for series over its commits."""

import zlib
from collections.abc import Collection, Iterator

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Select, func, select

from testyard.core.model.metrics import Metric, Thresholds
from testyard.core.model.results import Outcome
from testyard.core.model.run import Purpose
from testyard.core.store.results import load_stage_results
from testyard.core.store.runs import LATEST_FIRST
from testyard.core.store.schema import (
    attempts,
    environments,
    fixture_results,
    metrics,
    plans,
    results,
    runs,
    stage_results,
    tests,
)

_RUNS_READ = 2000
_OF_A_BRANCH = (Purpose.LOCAL, Purpose.MERGE, Purpose.IMPORTED, Purpose.BRANCH)
# A test that timed out took at least that long, and hiding it would hide the worst steps.
TIMED = (Outcome.PASSED.value, Outcome.FLAKY.value, Outcome.TIMED_OUT.value)


class StageRun(Struct, frozen=True):
    run: int
    commit: str
    is_imported: bool
    stage: str
    hardware: str
    gpus: int
    seconds: float
    longest: float
    budget: float | None
    is_whole: bool


class Surroundings(Struct, frozen=True):
    image: str | None
    driver: str | None
    node: str
    packages: dict[str, str]


class _Named(Struct):
    name: str


class _StageThresholds(Struct):
    stage: _Named
    thresholds: dict[str, Thresholds] = msgspec.field(default_factory=dict, name="gates")


class _PlanThresholds(Struct):
    """A plan without its tests, which may be many."""

    stages: list[_StageThresholds]


def stage_runs(connection: Connection, repository: str, **equal: object) -> list[StageRun]:
    """Of the latest runs that tested a commit as it is, and no pull request. Oldest first."""
    latest = (
        select(runs.c.id, runs.c.commit, runs.c.purpose, runs.c.created)
        .filter_by(repository=repository, **equal)
        .where(runs.c.purpose.in_(_OF_A_BRANCH), runs.c.commit.is_not(None), ~runs.c.edited)
        .order_by(*LATEST_FIRST)
        .limit(_RUNS_READ)
        .subquery()
    )
    columns = (stage_results.c[name] for name in StageRun.__struct_fields__[3:])
    query = (
        select(latest.c.id, latest.c.commit, latest.c.purpose == Purpose.IMPORTED, *columns)
        .join_from(latest, stage_results, stage_results.c.run == latest.c.id)
        .order_by(latest.c.created, latest.c.id)
    )
    return [StageRun(*row) for row in connection.execute(query)]


def runs_ended(connection: Connection, repository: str) -> tuple[int, int | None]:
    """How many that series are made of, and the latest."""
    query = select(func.count(), func.max(runs.c.id)).filter_by(repository=repository)
    query = query.where(runs.c.purpose.in_(_OF_A_BRANCH), runs.c.verdict.is_not(None))
    number, latest = connection.execute(query).one()
    return number, latest


def branch_tip(
    connection: Connection, repository: str, branch: str | None = None
) -> tuple[str, str] | None:
    """A server's branch, by default that with the most runs, and the commit of its latest run."""
    ended = select(runs.c.branch).filter_by(repository=repository, purpose=Purpose.BRANCH)
    ended = ended.where(runs.c.verdict.is_not(None))
    busiest = ended.group_by(runs.c.branch).order_by(func.count().desc())
    branch = branch or connection.scalar(busiest)
    query = ended.add_columns(runs.c.commit).filter_by(branch=branch).order_by(runs.c.id.desc())
    return connection.execute(query.limit(1)).first()


def durations(
    connection: Connection, repository: str, stage: str, among: Collection[int], least: float
) -> Iterator[tuple[str, int, float]]:
    """Test, run and seconds, of the tests that took `least` seconds or more in any of the runs."""
    timed = (results.c.run.in_(among), results.c.outcome.in_(TIMED), results.c.shared == 0)
    long = select(results.c.test).where(*timed, results.c.seconds >= least)
    long = long.where(results.c.test.in_(_tests_of(repository, stage))).correlate(None)
    query = select(tests.c.name, results.c.run, results.c.seconds).select_from(results.join(tests))
    yield from connection.execute(query.where(*timed, results.c.test.in_(long)))


def outcomes(
    connection: Connection, repository: str, stage: str, among: Collection[int], test: str
) -> Iterator[tuple[int, Outcome, float | None]]:
    """With the seconds, unless other processes ran beside the test."""
    query = select(results.c.run, results.c.outcome, results.c.seconds, results.c.shared)
    query = query.where(results.c.test.in_(_tests_of(repository, stage, name=test)))
    for run, outcome, seconds, shared in connection.execute(query.where(results.c.run.in_(among))):
        yield run, Outcome(outcome), None if shared else seconds


def measured(
    connection: Connection, repository: str, stage: str, among: Collection[int]
) -> Iterator[tuple[str, int, Metric]]:
    query = select(metrics, tests.c.name.label("of")).join(tests)
    query = query.where(tests.c.repository == repository, tests.c.stage == stage)
    for row in connection.execute(query.where(metrics.c.run.in_(among))):
        yield row.of, row.run, Metric(row.name, row.value, row.unit, row.better)


def fixtures(
    connection: Connection, stage: str, among: Collection[int]
) -> Iterator[tuple[str, int, float]]:
    """Fixture, run, and the seconds of one setup, since their number varies with the shards."""
    query = select(fixture_results).filter_by(stage=stage, shared=False)
    query = query.where(fixture_results.c.run.in_(among))
    return ((row.name, row.run, row.seconds / row.setups) for row in connection.execute(query))


def times_run(
    connection: Connection, repository: str, stage: str, seconds: float, test: str | None = None
) -> tuple[int, float]:
    """How often a stage or its test ran within `seconds` of its latest run, and over how long."""
    its = (
        select(runs.c.id, runs.c.created)
        .join(stage_results)
        .where(runs.c.repository == repository, runs.c.purpose != Purpose.BISECTION)
        .where(stage_results.c.stage == stage, stage_results.c.seconds > 0)
    )
    last = connection.scalar(its.with_only_columns(func.max(runs.c.created))) or 0
    recent = its.where(runs.c.created > last - seconds)
    if test is not None:
        ran = results.c.test.in_(_tests_of(repository, stage, name=test)) & (results.c.attempts > 0)
        recent = recent.join(results, results.c.run == runs.c.id).where(ran)
    counted = recent.with_only_columns(func.count(), func.min(runs.c.created))
    times, first = connection.execute(counted).one()
    return times, last - (first or last)


def gpu_seconds(connection: Connection, run: int) -> float:
    """A stage without GPUs counts as one."""
    return sum(one.gpu_seconds or one.seconds for one in load_stage_results(connection, [run])[run])


def gpus_of(connection: Connection, run: int, stage: str) -> int:
    return connection.scalar(select(stage_results.c.gpus).filter_by(run=run, stage=stage)) or 0


def node_of(connection: Connection, run: int, shard: str) -> str:
    """That of the shard's last attempt."""
    query = select(attempts.c.node).filter_by(run=run, shard=shard)
    return connection.scalar(query.order_by(attempts.c.number.desc()).limit(1)) or ""


def surroundings(connection: Connection, stage: str, run: int) -> list[Surroundings]:
    """Of each attempt that ran to its end."""
    query = select(attempts, environments.c.packages).outerjoin(environments)
    query = query.where(attempts.c.run == run, attempts.c.stage == stage)
    return [
        Surroundings(row.image, row.driver, row.node, msgspec.json.decode(row.packages or "{}"))
        for row in connection.execute(query.where(attempts.c.state == "finished"))
        if row.began
    ]


def thresholds(connection: Connection, run: int) -> dict[str, dict[str, Thresholds]]:
    """By stage, and then by the ids of its benchmarks."""
    if not (packed := connection.scalar(select(plans.c.plan).filter_by(run=run))):
        return {}
    plan = msgspec.json.decode(zlib.decompress(packed), type=_PlanThresholds)
    return {one.stage.name: one.thresholds for one in plan.stages if one.thresholds}


def _tests_of(repository: str, stage: str, **equal: str) -> Select[tuple[int]]:
    query = select(tests.c.id).filter_by(repository=repository, stage=stage, **equal)
    return query.correlate(None)
