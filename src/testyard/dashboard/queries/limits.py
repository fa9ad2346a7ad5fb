"""Metrics against the limits in their runs' plans. `compare` judges them, as for the verdict."""

from msgspec import Struct, structs
from sqlalchemy import select

from testyard.core.model.metrics import Comparison, Metric, compare
from testyard.core.model.results import Outcome
from testyard.core.model.run import Purpose
from testyard.core.store.runs import LATEST_FIRST
from testyard.core.store.schema import metrics, results, runs, tests
from testyard.dashboard.queries.points import MetricKey, Point
from testyard.dashboard.queries.runs import RunRow, by_id
from testyard.dashboard.sources import Sources

_RUNS_READ = 200


class MissedLimit(Struct, frozen=True):
    run: RunRow
    stage: str
    test: str
    comparison: Comparison


def _compared(sources: Sources, run: int, stage: str, test: str, one: Metric) -> Comparison | None:
    thresholds = sources.thresholds(run).get(stage, {}).get(test)
    return next(iter(compare(thresholds, [one])), None) if thresholds else None


def judged(sources: Sources, key: MetricKey, points: list[Point]) -> list[Point]:
    """Each with its comparison. No more plans are read for a metric that has no limit of late."""

    def comparison(point: Point) -> Comparison | None:
        measured = Metric(key.name, point.value, key.unit, key.better)
        return _compared(sources, point.run.id, key.stage, key.test, measured)

    if not any(map(comparison, points[:3])):
        return points
    return [structs.replace(one, comparison=comparison(one)) for one in points]


def missed_limits(sources: Sources, repository: str, test: str | None = None) -> list[MissedLimit]:
    """Those that have failed a recent run, of any branch or pull request. Latest first."""
    recent = select(runs.c.id).filter_by(repository=repository).order_by(*LATEST_FIRST)
    recent = recent.where(runs.c.purpose != Purpose.BISECTION).limit(_RUNS_READ)
    own = metrics.c
    outcome = select(results.c.outcome).filter_by(run=own.run, test=own.test).scalar_subquery()
    query = select(own.run, tests.c.stage, tests.c.name, own.name, own.value, own.unit, own.better)
    query = query.join_from(metrics, tests).where(outcome == Outcome.FAILED.value)
    with sources.database.read() as connection:
        query = query.where(own.run.in_(list(connection.scalars(recent))))
        rows = connection.execute(query.where(tests.c.name == test) if test else query).all()
        of_runs = by_id(connection, {row.run for row in rows})
    found = (
        MissedLimit(of_runs[run], stage, name, comparison)
        for run, stage, name, *measured in rows
        if (comparison := _compared(sources, run, stage, name, Metric(*measured)))
        if comparison.state == "regressed"
    )
    return sorted(found, key=lambda one: (-one.run.created, one.test, one.comparison.measured.name))
