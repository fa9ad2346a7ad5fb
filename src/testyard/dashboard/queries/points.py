"""The latest points of one test, metric, fixture or stage on a branch, for a chart.

Each query takes a branch's runs, latest first, and answers in their order.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct, structs
from sqlalchemy import ColumnElement, Connection, Table, bindparam, func, literal, select

from testyard.core.model.metrics import Comparison, Direction
from testyard.core.model.results import Outcome
from testyard.core.model.run import Purpose
from testyard.core.store.branches import BranchRun
from testyard.core.store.results import decode_details
from testyard.core.store.schema import fixture_results, metrics, results, stage_results, tests
from testyard.dashboard.queries.results import FAILURES
from testyard.slowdowns.model import Subject

POINTS = 80
_RUNS_FOR_METRICS = 40
_FIRST_ASKED, _MOST_ASKED = 100, 1600  # runs in one query
_SUMMARY = stage_results.alias()

Span = Sequence[BranchRun]


class Point(Struct, frozen=True):
    run: BranchRun
    hardware: str
    value: float
    outcome: Outcome = Outcome.PASSED  # of its test
    reason: str = ""
    gpu_memory: int | None = None
    comparison: Comparison | None = None  # of a metric that its run held to a limit
    file: str = ""  # whose failure stands for the test's, since it could not be collected


class MetricKey(Struct, frozen=True):
    test: str
    stage: str
    number: int  # of that test on that stage
    name: str
    unit: str
    better: Direction | None

    def subject(self, hardware: str) -> Subject:
        return Subject(
            kind="metric", name=self.test, metric=self.name, stage=self.stage, hardware=hardware
        )


def by_hardware(points: list[Point]) -> dict[str, list[Point]]:
    found = defaultdict(list)
    for point in points:
        found[point.hardware].append(point)
    return found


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
    span = [one for one in span if (one.purpose == Purpose.IMPORTED) == is_imported]
    whole = (own.stage == stage) & own.is_whole
    rows = _latest(connection, span, stage, stage_results, (own.seconds,), whole)
    return [Point(*row) for row in rows]


def runs_of_stage(connection: Connection, span: Span, stage: str, limit: int) -> list[BranchRun]:
    """The latest that have ended."""
    rows = _rows(connection, span, stage_results, (), stage_results.c.stage == stage)
    return [run for run, *_ in islice(rows, limit)]


def _latest(
    connection: Connection,
    span: Span,
    stage: str,
    table: Table,
    columns: tuple[ColumnElement[Any], ...],
    where: ColumnElement[bool],
    limit: int = POINTS,
) -> list[tuple[Any, ...]]:
    hardware = select(_SUMMARY.c.hardware).filter_by(run=table.c.run, stage=stage)
    columns = (func.coalesce(hardware.scalar_subquery(), literal("")), *columns)
    return list(islice(_rows(connection, span, table, columns, where, limit), limit))


def _rows(
    connection: Connection,
    span: Span,
    table: Table,
    columns: tuple[ColumnElement[Any], ...],
    where: ColumnElement[bool],
    size: int = _FIRST_ASKED,
) -> Iterator[tuple[Any, ...]]:
    """One for each run that has any. It asks for ever more runs at once, as far as it is read."""
    query = select(table.c.run, *columns).where(where, table.c.run.in_(bindparam("among")))
    start = 0
    while some := span[start : start + size]:
        rows = connection.execute(query, {"among": [one.id for one in some]})
        found = {run: values for run, *values in rows}
        yield from ((one, *found[one.id]) for one in some if one.id in found)
        start, size = start + size, min(2 * size, _MOST_ASKED)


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
    has_any = select(metrics.c.run).filter_by(run=stage_results.c.run).exists()
    rows = _rows(connection, span, stage_results, (), has_any, _RUNS_FOR_METRICS)
    return [run.id for run, *_ in islice(rows, _RUNS_FOR_METRICS)]
