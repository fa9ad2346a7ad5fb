"""Says which failures were flakes. `cost_totals` counts them, and every flake rate is from there.

A failure is a flake if the test passed in a run near it, on the same stage with the same code,
hardware, image, packages, targets and options. Runs are ordered by time, so the order in which they
were stored has no bearing. Only the near ones count, so that a lasting breakage stops counting.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, and_, or_, select, tuple_

from testyard.core.model.request import without_display
from testyard.core.model.results import PASSES, Outcome, outside_cause
from testyard.core.model.run import Purpose
from testyard.core.store.database import batches
from testyard.core.store.results import decode_details
from testyard.core.store.runs import request_of
from testyard.core.store.schema import attempts, results, runs, stage_results, tests

NEAR = 10  # runs on each side
_FAILURES = [one.value for one in Outcome if one.is_failure]
_PASSES = [one.value for one in PASSES]


class Flake(NamedTuple):
    run: int
    stage: str
    test: int


class Flakes(NamedTuple):
    """Among a run and those near it."""

    with_it: set[Flake]
    without_it: set[Flake]


def flakes_near(connection: Connection, run: Row[Any], stages: Sequence[Row[Any]]) -> Flakes:
    """`run` is a row of `runs`, and `stages` are its rows of `stage_results`."""
    found = Flakes(set(), set())
    is_known = run.sources or (run.commit and not run.edited)
    if run.purpose == Purpose.BISECTION or not (is_known and stages):
        return found
    if not connection.scalar(select(runs.c.id).where(_same_code(run)).limit(1)):
        return found
    for stage in stages:
        before = _neighbours(connection, run, stage, is_later=False)
        after = _neighbours(connection, run, stage, is_later=True)
        order = [*reversed(before), run.id, *after]
        near = [*before[:NEAR], run.id, *after[:NEAR]]
        failures = _failures(connection, stage.stage, near) if order[1:] else []
        if not failures:
            continue
        passed_in = _passes(connection, order, {one.test for one in failures})
        settings = _settings(connection, stage.stage, order if passed_in else [])
        others = [one for one in order if one != run.id]
        for failure in (one for one in failures if one.test in passed_in):
            text = decode_details(failure.details)
            if outside_cause(text.reason, text.detail):
                continue
            alike = {
                one for one in passed_in[failure.test] if settings[one] == settings[failure.run]
            }
            for among, flakes in zip((order, others), found, strict=True):
                if alike.intersection(_around(failure.run, among)):
                    flakes.add(Flake(failure.run, stage.stage, failure.test))
    return found


def _around(run: int, order: list[int]) -> list[int]:
    return order[max(0, (at := order.index(run)) - NEAR) : at + NEAR + 1] if run in order else []


def _same_code(run: Row[Any]) -> ColumnElement[bool]:
    """The other runs. Each run of a pull request tests a merge commit of its own."""
    places = [runs.c.commit == run.commit]
    places += [runs.c.change == run.change] if run.change and run.sources else []
    code = runs.c.sources == run.sources
    return and_(
        or_(*places),
        code if run.sources else code & ~runs.c.edited,
        runs.c.repository + "" == run.repository,  # The sum keeps SQLite from a worse index.
        runs.c.purpose != Purpose.BISECTION,
        runs.c.id != run.id,
    )


def _neighbours(
    connection: Connection, run: Row[Any], stage: Row[Any], is_later: bool
) -> list[int]:
    """The nearest first. They reach twice as far, since the near ones have their own."""
    order, own = (runs.c.created, runs.c.id), (run.created, run.id)
    query = (
        select(runs.c.id)
        .join(stage_results)
        .where(_same_code(run), tuple_(*order) > own if is_later else tuple_(*order) < own)
        .where(stage_results.c.stage == stage.stage, stage_results.c.hardware == stage.hardware)
        .order_by(*(one if is_later else one.desc() for one in order))
    )
    return list(connection.scalars(query.limit(2 * NEAR)))


def _failures(connection: Connection, stage: str, among: list[int]) -> Sequence[Any]:
    own = stage_results.c
    red = select(own.run).where(own.run.in_(among), own.stage == stage, own.failed > 0)
    if not (among := list(connection.scalars(red))):
        return []
    query = select(results.c.run, results.c.test, results.c.details).join(tests)
    query = query.where(results.c.run.in_(among), results.c.outcome.in_(_FAILURES))
    return connection.execute(query.where(results.c.attempts > 0, tests.c.stage == stage)).all()


def _passes(
    connection: Connection, among: list[int], wanted: Collection[int]
) -> dict[int, set[int]]:
    """By test, the runs in which it passed."""
    query = select(results.c.test, results.c.run)
    query = query.where(results.c.run.in_(among), results.c.outcome.in_(_PASSES))
    found = defaultdict(set)
    for some in batches(wanted):
        for test, run in connection.execute(query.where(results.c.test.in_(some))):
            found[test].add(run)
    return found


def _settings(connection: Connection, stage: str, among: list[int]) -> dict[int, set[object]]:
    """By run: what it was asked for, and the images and packages that its jobs have reported."""
    query = select(attempts.c.run, attempts.c.image, attempts.c.environment)
    query = query.where(attempts.c.run.in_(among), attempts.c.stage == stage)
    found: dict[int, set[object]] = {run: {_asked(connection, run)} for run in among}
    for run, *digests in connection.execute(query):
        found[run].update(filter(None, digests))
    return found


def _asked(connection: Connection, run: int) -> str:
    """A test may well fail after others and pass alone, or fail only under some option."""
    one = request_of(connection, run)
    picked = (sorted(one.targets), one.last_failed, one.selection.waived)
    return repr((picked, without_display(one.all_pytest_args), one.timeout, one.python, one.seed))
