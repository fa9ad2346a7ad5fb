"""Reads the totals of a window of days."""

from collections import defaultdict
from collections.abc import Collection

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from sqlalchemy import Connection, and_, func, or_, select

from testyard.core.store.cost_totals import DAY, WEEK, Sums, TotalsKey
from testyard.core.store.schema import cost_totals, runs, stage_results, tests

_TEST = np.dtype([("id", "<i4"), ("sums", "<f4", 4)])
_MOST_ASKED = 500  # ids in one query


class StageTotals(Struct, frozen=True):
    place: TotalsKey
    budget: float | None  # the latest
    last_day: int
    sums: Sums
    fixtures: dict[str, list[float]]  # setups and seconds
    # A test has an item for each day or week in which it ran.
    test_ids: NDArray[np.int32]
    test_sums: NDArray[np.float32]  # runs, flakes, seconds, and those of them in retries


def totals_since(
    connection: Connection, repository: str, day: int, stage: str | None = None
) -> list[StageTotals]:
    """The least recent first. Single days are read only until a week begins."""
    column, week = cost_totals.c, day + -day % WEEK
    own = column.repository == repository
    days = and_(own, column.days == 1, column.first_day >= day, column.first_day < week)
    weeks = and_(own, column.days == WEEK, column.first_day >= week)
    query = select(cost_totals).where(or_(days, weeks))
    grouped = defaultdict(list)
    for row in connection.execute(query.filter_by(stage=stage) if stage else query):
        grouped[TotalsKey(row.stage, row.hardware, row.pool, row.purpose, row.gpus)].append(row)
    found = []
    for place, rows in grouped.items():
        fixtures: dict[str, list[float]] = defaultdict(lambda: [0, 0])
        for row in rows:
            for name, (setups, seconds) in msgspec.msgpack.decode(row.fixtures).items():
                fixtures[name][0] += setups
                fixtures[name][1] += seconds
        sums = Sums(*map(sum, zip(*(msgspec.msgpack.decode(r.sums) for r in rows), strict=True)))
        packed = np.frombuffer(b"".join(row.tests for row in rows), _TEST)
        last = max(rows, key=lambda row: row.first_day)
        found.append(
            StageTotals(
                place, last.budget, last.first_day, sums, fixtures, packed["id"], packed["sums"]
            )
        )
    return sorted(found, key=lambda one: one.last_day)


def runs_by_purpose(
    connection: Connection, repository: str, day: int, stage: str | None = None
) -> dict[str, int]:
    """How many have ended."""
    ended = select(stage_results.c.run).where(stage_results.c.run == runs.c.id)
    query = (
        select(runs.c.purpose, func.count())
        .where(runs.c.repository == repository, runs.c.created >= day * DAY)
        .where((ended.filter_by(stage=stage) if stage else ended).exists())
        .group_by(runs.c.purpose)
    )
    return dict(connection.execute(query).all())


def names_of(
    connection: Connection, repository: str, ids: Collection[int]
) -> dict[int, tuple[str, str]]:
    """The stage and the name of at least these tests."""
    which = tests.c.id.in_(ids) if len(ids) <= _MOST_ASKED else tests.c.repository == repository
    rows = connection.execute(select(tests.c.id, tests.c.stage, tests.c.name).where(which))
    return {test: (stage, name) for test, stage, name in rows}


def latest_run_times(connection: Connection) -> dict[str, float]:
    """By repository."""
    query = select(runs.c.repository, func.max(runs.c.created)).group_by(runs.c.repository)
    return dict(connection.execute(query).all())
