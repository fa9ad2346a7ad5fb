"""Adds each ended run to the totals of its day and its week, which `costs` reads.

The end of a run and the importers call `counting`. The totals outlive the results that pruning
removes. A row is one stage's, and its tests are packed into one value, since a row for each would
be written twice more for every result.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, case, delete, insert, select

from testyard.core.model.results import Outcome, outside_cause
from testyard.core.model.run import Purpose
from testyard.core.store.results import decode_details
from testyard.core.store.schema import (
    cost_totals,
    fixture_results,
    results,
    runs,
    stage_inputs,
    stage_results,
    tests,
)

DAY = 86400
WEEK = 7  # days

_FEW_RUNS = 20
_TEST = struct.Struct("<i4f")  # its id, runs, flakes, seconds, and those of them in retries
_FAILURES = [outcome.value for outcome in Outcome if outcome.is_failure]


class Sums(NamedTuple):
    """Of a stage's `StageResult`s."""

    runs: float = 0  # in which it took any time
    seconds: float = 0
    longest: float = 0
    whole_runs: float = 0
    whole_longest: float = 0
    queued: float = 0
    lost: float = 0
    retried: float = 0
    reused: float = 0


class TotalsKey(NamedTuple):
    stage: str
    hardware: str
    pool: str
    purpose: str
    gpus: int


class _Tally:
    def __init__(self) -> None:
        self.budget: float | None = None
        self.sums: Sequence[float] = Sums()
        self.fixtures: dict[str, Sequence[float]] = {}  # setups and seconds
        self.tests: dict[int, bytes] = {}  # each as `_TEST`, in a quarter of a tuple's memory

    @classmethod
    def of_row(cls, row: Row[Any]) -> "_Tally":
        tally = cls()
        tally.budget = row.budget
        tally.sums = msgspec.msgpack.decode(row.sums)
        tally.fixtures = msgspec.msgpack.decode(row.fixtures)
        packed, size = row.tests, _TEST.size
        tally.tests = {
            record[0]: packed[at * size : (at + 1) * size]
            for at, record in enumerate(_TEST.iter_unpack(packed))
        }
        return tally

    def as_row(self) -> dict[str, object]:
        return {
            "budget": self.budget,
            "sums": msgspec.msgpack.encode(self.sums),
            "fixtures": msgspec.msgpack.encode(self.fixtures),
            "tests": b"".join(self.tests.values()),
        }

    def add(self, other: "_Tally", sign: int = 1) -> None:
        self.budget = other.budget
        self.sums = _plus(self.sums, other.sums, sign)
        # A fixture or a test goes when its count falls to zero.
        for name, sums in other.fixtures.items():
            self.fixtures[name] = _plus(self.fixtures.get(name, (0, 0)), sums, sign)
            if self.fixtures[name][0] <= 0:
                del self.fixtures[name]
        for test, packed in other.tests.items():
            if test not in self.tests:
                if sign > 0:
                    self.tests[test] = packed
                continue
            a, b = _TEST.unpack(self.tests[test]), _TEST.unpack(packed)
            if (runs := a[1] + sign * b[1]) > 0:
                rest = a[2] + sign * b[2], a[3] + sign * b[3], a[4] + sign * b[4]
                self.tests[test] = _TEST.pack(test, runs, *rest)
            else:
                del self.tests[test]


_Tallies = dict[TotalsKey, _Tally]


@contextlib.contextmanager
def counting(connection: Connection, run_id: int) -> Iterator[None]:
    """Encloses the storing of a run's results. If it had ended before, it still counts once."""
    run = connection.execute(select(runs).where(runs.c.id == run_id)).one()
    day = int(run.created // DAY)
    _store(connection, run.repository, day, _tallies(connection, run), -1)
    yield
    _store(connection, run.repository, day, _tallies(connection, run), 1)


def count_if_empty(connection: Connection) -> None:
    """Counts all stored runs. A migration that changes the totals need only empty them."""
    if connection.scalar(select(cost_totals.c.days).limit(1)):
        return
    every = connection.execute(select(runs).order_by(runs.c.repository, runs.c.created)).all()
    for key, of_day in itertools.groupby(every, lambda r: (r.repository, int(r.created // DAY))):
        totals: _Tallies = {}
        for run in of_day:
            for place, tally in _tallies(connection, run).items():
                totals.setdefault(place, _Tally()).add(tally)
        _store(connection, *key, totals, 1)


def _store(connection: Connection, repository: str, day: int, tallies: _Tallies, sign: int) -> None:
    for days, (place, tally) in itertools.product((1, WEEK), tallies.items()):
        key = {"repository": repository, "days": days, "first_day": day - day % days}
        key |= place._asdict()
        row = connection.execute(select(cost_totals).filter_by(**key)).first()
        total = _Tally.of_row(row) if row else _Tally()
        total.add(tally, sign)
        if row:
            connection.execute(delete(cost_totals).filter_by(**key))
        if total.tests or max(total.sums) > 1e-6:  # not when all was taken out again
            connection.execute(insert(cost_totals), key | total.as_row())


def _tallies(connection: Connection, run: Row[Any]) -> _Tallies:
    """From what is stored of the run, which is nothing until it first ends."""
    stages = connection.execute(select(stage_results).filter_by(run=run.id)).all()
    tallies = {one.stage: _Tally() for one in stages}
    if not tallies:
        return {}
    for one in stages:
        tallies[one.stage].budget = one.budget
        whole = (1, one.longest) if one.is_whole else (0, 0)
        spent = (one.queued, one.lost, one.retried, one.reused)
        tallies[one.stage].sums = (int(one.seconds > 0), one.seconds, one.longest, *whole, *spent)
    for one in connection.execute(select(fixture_results).filter_by(run=run.id)):
        tallies[one.stage].fixtures[one.name] = (one.setups, one.seconds)
    suspects = _failed_last_time(connection, run)
    # Tests that ran at once held the GPUs together, so each is charged its part.
    held = results.c.seconds / case((results.c.shared > 1, results.c.shared), else_=1)
    columns = (results.c.test, results.c.outcome, held, results.c.attempts, results.c.details)
    query = select(tests.c.stage, *columns).join_from(results, tests)
    query = query.where(results.c.run == run.id, results.c.attempts > 0)
    parts = connection.execute(query).partitions(1000)
    for stage, test, outcome, seconds, attempts, details in itertools.chain.from_iterable(parts):
        retried = decode_details(details).retried if attempts > 1 else 0
        if details and '"inner_seconds"' in details:  # A script is charged the rest of its time.
            left = max(0, 1 - decode_details(details).inner_seconds / (seconds + retried or 1))
            seconds, retried = seconds * left, retried * left
        has_flaked = outcome == "flaky" or (outcome == "passed" and test in suspects)
        tallies[stage].tests[test] = _TEST.pack(test, 1, has_flaked, seconds + retried, retried)
    return {
        TotalsKey(one.stage, one.hardware, pool, run.purpose, one.gpus): tally
        for one in stages
        for pool, tally in _by_pool(one, tallies[one.stage]).items()
        if any(tally.sums) or tally.tests
    }


def _by_pool(stage: Row[Any], whole: _Tally) -> dict[str, _Tally]:
    """Other pools get their time. The run itself and its tests count once, on the main one."""
    found = {stage.pool: whole}
    for pool, (seconds, queued, _) in (stage.elsewhere or {}).items():
        part = found[pool] = _Tally()
        part.budget, part.sums = whole.budget, Sums(seconds=seconds, queued=queued)
        whole.sums = _plus(whole.sums, part.sums, -1)
    return found


def _failed_last_time(connection: Connection, run: Row[Any]) -> set[int]:
    """The tests that failed when their stage last ran with the same inputs, outages aside."""
    inputs = select(stage_inputs.c.stage, stage_inputs.c.digest).filter_by(run=run.id)
    latest = {
        stage: earlier
        for stage, digest in connection.execute(inputs).all()
        if digest and (earlier := _last_with_inputs(connection, run, stage, digest))
    }
    failures = (
        select(results.c.run, tests.c.stage, results.c.test, results.c.details)
        .join_from(results, tests)
        .where(results.c.run.in_(set(latest.values())), results.c.outcome.in_(_FAILURES))
    )
    return {
        test
        for earlier, stage, test, details in (connection.execute(failures) if latest else ())
        if latest.get(stage) == earlier
        if not outside_cause((text := decode_details(details)).reason, text.detail)
    }


def _last_with_inputs(connection: Connection, run: Row[Any], stage: str, digest: str) -> int | None:
    """No index has such runs in order. A few are sorted, and of many the last is sought nearby."""
    alike = select(stage_inputs.c.run).filter_by(digest=digest, stage=stage)
    few = connection.scalars(alike.limit(_FEW_RUNS)).all()
    is_alike: ColumnElement[bool] = runs.c.id.in_(few)
    if len(few) == _FEW_RUNS:
        own = select(stage_inputs.c.digest).filter_by(run=runs.c.id, stage=stage)
        is_alike = own.scalar_subquery() == digest
    query = select(runs.c.id).where(is_alike, runs.c.id < run.id)
    query = query.where(runs.c.repository == run.repository, runs.c.purpose != Purpose.BISECTION)
    last: int | None = connection.scalar(query.order_by(runs.c.id.desc()).limit(1))
    return last


def _plus(ours: Sequence[float], theirs: Sequence[float], sign: int) -> list[float]:
    return [a + sign * b for a, b in zip(ours, theirs, strict=True)]
