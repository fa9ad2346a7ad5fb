"""The latest points of one test, metric, fixture or stage on a branch, for a chart."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct, structs
from sqlalchemy import ColumnElement, Connection, Table, exists, func, literal, select

from testyard.core.model.metrics import Direction
from testyard.core.model.results import Outcome
from testyard.core.model.run import Purpose
from testyard.core.store.results import decode_details
from testyard.core.store.schema import fixture_results, metrics, results, runs, stage_results, tests
from testyard.dashboard.queries.results import FAILURES
from testyard.dashboard.queries.runs import OF_A_BRANCH

POINTS = 80
_RUNS_FOR_METRICS = 40
_SUMMARY = stage_results.alias()


class Span(Struct, frozen=True):
    """The runs that points are taken from."""

    repository: str
    branch: str | None
    before: int | None = None

    @property
    def where(self) -> ColumnElement[bool]:
        ours = (runs.c.repository == self.repository) & (runs.c.branch == self.branch)
        return ours & OF_A_BRANCH & (runs.c.id < (self.before or 2**31 - 1))


class Point(Struct, frozen=True):
    run: int
    commit: str | None
    is_edited: bool
    created: float
    hardware: str
    value: float
    outcome: Outcome = Outcome.PASSED
    reason: str = ""
    gpu_memory: int | None = None


class MetricKey(Struct, frozen=True):
    test: str
    stage: str
    number: int  # of that test on that stage
    name: str
    unit: str
    better: Direction | None


def stages_of_test(connection: Connection, repository: str, test: str) -> dict[str, int]:
    """With the number that the test has in each."""
    rows = connection.execute(select(tests).filter_by(name=test))
    return dict(sorted((row.stage, row.id) for row in rows if row.repository == repository))


def names_like(connection: Connection, repository: str, text: str, limit: int) -> list[str]:
    query = select(tests.c.name).filter_by(repository=repository)
    query = query.where(tests.c.name.icontains(text, autoescape=True))
    return sorted(connection.scalars(query.distinct().limit(limit)))


def of_test(connection: Connection, span: Span, stage: str, test: int) -> list[Point]:
    columns = (results.c.seconds, results.c.outcome, results.c.details)
    points, same = [], results.c.test == test
    for *fields, outcome, text in _latest(connection, span, stage, results, columns, same):
        details = decode_details(text)
        fields += Outcome(outcome), details.reason, details.gpu_memory
        points.append(Point(*fields))
    return points


def of_metric(
    connection: Connection, span: Span, key: MetricKey, limit: int = POINTS
) -> list[Point]:
    own = metrics.c
    same = (own.test == key.number) & (own.name == key.name) & (own.unit == key.unit)
    failure = select(results.c.outcome).filter_by(run=own.run, test=own.test)
    failure = failure.where(results.c.outcome.in_([one.value for one in FAILURES]))
    columns = (own.value, failure.scalar_subquery())
    rows = _latest(connection, span, key.stage, metrics, columns, same, limit)
    return [
        structs.replace(Point(*fields), outcome=Outcome(failed or "passed"))
        for *fields, failed in rows
    ]


def of_fixture(connection: Connection, span: Span, stage: str, name: str) -> list[Point]:
    own = fixture_results.c
    same, each = (own.stage == stage) & (own.name == name), own.seconds / own.setups
    return [Point(*r) for r in _latest(connection, span, stage, fixture_results, (each,), same)]


def of_stage(connection: Connection, span: Span, stage: str, is_imported: bool) -> list[Point]:
    own = stage_results.c
    imported = runs.c.purpose == Purpose.IMPORTED
    whole = (own.stage == stage) & own.is_whole & (imported if is_imported else ~imported)
    rows = _latest(connection, span, stage, stage_results, (own.seconds,), whole)
    return [Point(*row) for row in rows]


def _latest(
    connection: Connection,
    span: Span,
    stage: str,
    table: Table,
    columns: tuple[ColumnElement[Any], ...],
    where: ColumnElement[bool],
    limit: int = POINTS,
) -> list[Any]:
    """Latest first."""
    hardware = select(_SUMMARY.c.hardware).filter_by(run=runs.c.id, stage=stage)
    origin = (runs.c.id, runs.c.commit, runs.c.edited, runs.c.created)
    query = select(*origin, func.coalesce(hardware.scalar_subquery(), literal("")), *columns)
    query = query.select_from(table.join(runs)).where(where, span.where)
    return list(connection.execute(query.order_by(table.c.run.desc()).limit(limit)))


def metrics_in(
    connection: Connection, among: Collection[int], test: int | None = None
) -> list[MetricKey]:
    """Those that the runs measured. A test's rates come before its delays."""
    query = select(metrics.c.test, metrics.c.name, metrics.c.unit, metrics.c.better)
    query = query.where(metrics.c.run.in_(among), *([metrics.c.test == test] if test else []))
    keys = query.distinct().subquery()
    named = select(tests.c.name, tests.c.stage, keys).join(keys, keys.c.test == tests.c.id)
    found = (MetricKey(*row) for row in connection.execute(named))
    return sorted(found, key=lambda one: (one.test, one.stage, one.better != "higher", one.name))


def runs_with_metrics(connection: Connection, span: Span) -> list[int]:
    """The latest ones."""
    if connection.scalar(select(metrics.c.run).limit(1)) is None:
        return []
    query = select(runs.c.id).where(span.where, exists().where(metrics.c.run == runs.c.id))
    return list(connection.scalars(query.order_by(runs.c.id.desc()).limit(_RUNS_FOR_METRICS)))


def run_after(connection: Connection, span: Span, commit: str, later: int) -> int | None:
    """The run that came `later` runs after the commit's first, if there have been so many."""
    first = connection.scalar(select(func.min(runs.c.id)).filter_by(commit=commit))
    query = select(runs.c.id).where(span.where, runs.c.id > (first or 2**31 - 1))
    run: int | None = connection.scalar(query.order_by(runs.c.id).offset(later).limit(1))
    return run
