"""Adds each ended run to the totals of its day and its week, which `costs` reads.

The end of a run and the importers call `counting`. The totals outlive the results that pruning
removes. A row is one stage's, and its tests are packed into one value, since a row for each would
be written twice more for every result.
"""

import contextlib
import itertools
import struct
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Row, case, delete, insert, select

from testyard.core.store.flakes import Flake, flakes_near
from testyard.core.store.results import decode_details
from testyard.core.store.schema import (
    cost_totals,
    fixture_results,
    results,
    runs,
    stage_results,
    tests,
)

DAY = 86400
WEEK = 7  # days

_TEST = struct.Struct("<i4f")  # its id, runs, flakes, seconds, and those of them in retries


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
                # Earlier releases told flakes by another rule, so one may never have been added.
                flakes = min(max(0, a[2] + sign * b[2]), runs)
                rest = flakes, a[3] + sign * b[3], a[4] + sign * b[4]
                self.tests[test] = _TEST.pack(test, runs, *rest)
            else:
                del self.tests[test]


_Tallies = dict[TotalsKey, _Tally]


@contextlib.contextmanager
def counting(connection: Connection, run_id: int) -> Iterator[None]:
    """Encloses the storing of a run's results. If it had ended before, it still counts once."""
    run = connection.execute(select(runs).where(runs.c.id == run_id)).one()
    _count(connection, run, -1)
    yield
    _count(connection, run, 1)


def _count(connection: Connection, run: Row[Any], sign: int) -> None:
    """Its passes may show that other runs' failures were flakes, which count on their days."""
    stages = _stages_of(connection, run)
    with_it, without_it = flakes_near(connection, run, stages)
    _store(connection, run, _tallies(connection, run, stages, with_it), sign)
    changes: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for one in (one for one in with_it ^ without_it if one.run != run.id):
        changes[one.run, one.stage][one.test] = 1 if one in with_it else -1
    for (number, name), by_test in changes.items():
        other = connection.execute(select(runs).filter_by(id=number)).one()
        (stage,) = _stages_of(connection, other, stage=name)
        tallies: _Tallies = defaultdict(_Tally)
        query = select(results.c.test, results.c.shard).filter_by(run=number)
        shards = dict(connection.execute(query).all()) if stage.other_sizes else {}
        for test, change in by_test.items():
            tally = tallies[_key_of(other, stage, shards.get(test))]
            tally.budget, tally.tests[test] = stage.budget, _TEST.pack(test, 0, change, 0, 0)
        _store(connection, other, tallies, sign)


def count_if_empty(connection: Connection) -> None:
    """Counts all stored runs. A migration that changes the totals need only empty them."""
    if connection.scalar(select(cost_totals.c.days).limit(1)):
        return
    every = connection.execute(select(runs).order_by(runs.c.repository, runs.c.created)).all()
    for _, of_day in itertools.groupby(every, lambda r: (r.repository, int(r.created // DAY))):
        totals: _Tallies = {}
        for run in of_day:
            stages = _stages_of(connection, run)
            flakes = flakes_near(connection, run, stages).with_it
            for place, tally in _tallies(connection, run, stages, flakes).items():
                totals.setdefault(place, _Tally()).add(tally)
        _store(connection, run, totals, 1)


def _store(connection: Connection, run: Row[Any], tallies: _Tallies, sign: int) -> None:
    """To the totals of the run's day and week."""
    day = int(run.created // DAY)
    for days, (place, tally) in itertools.product((1, WEEK), tallies.items()):
        key = {"repository": run.repository, "days": days, "first_day": day - day % days}
        key |= place._asdict()
        row = connection.execute(select(cost_totals).filter_by(**key)).first()
        total = _Tally.of_row(row) if row else _Tally()
        total.add(tally, sign)
        if row:
            connection.execute(delete(cost_totals).filter_by(**key))
        if total.tests or max(total.sums) > 1e-6:  # not when all was taken out again
            connection.execute(insert(cost_totals), key | total.as_row())


def _stages_of(connection: Connection, run: Row[Any], **which: str) -> Sequence[Row[Any]]:
    """A run has none until it first ends."""
    return connection.execute(select(stage_results).filter_by(run=run.id, **which)).all()


def _key_of(run: Row[Any], stage: Row[Any], shard: str | None = None) -> TotalsKey:
    gpus, _ = (stage.other_sizes or {}).get(shard, (stage.gpus, 0))
    return TotalsKey(stage.stage, stage.hardware, stage.pool, run.purpose, gpus)


def _tallies(
    connection: Connection, run: Row[Any], stages: Sequence[Row[Any]], flakes: Container[Flake]
) -> _Tallies:
    """From what is stored of the run."""
    if not (by_name := {one.stage: one for one in stages}):
        return {}
    tallies = {key: tally for one in stages for key, tally in _parts_of(run, one).items()}
    for one in connection.execute(select(fixture_results).filter_by(run=run.id)):
        tallies[_key_of(run, by_name[one.stage])].fixtures[one.name] = (one.setups, one.seconds)
    # Tests that ran at once held the GPUs together, so each is charged its part.
    own = results.c
    held = own.seconds / case((own.shared > 1, own.shared), else_=1)
    columns = (own.shard, own.test, own.outcome, held, own.attempts, own.details)
    query = select(tests.c.stage, *columns).join_from(results, tests)
    parts = connection.execute(query.where(own.run == run.id, own.attempts > 0)).partitions(1000)
    tally_of = cache(lambda stage, shard: tallies[_key_of(run, by_name[stage], shard)])
    for stage, shard, test, outcome, seconds, attempts, details in itertools.chain.from_iterable(
        parts
    ):
        retried = decode_details(details).retried if attempts > 1 else 0
        if details and '"inner_seconds"' in details:  # A script is charged the rest of its time.
            left = max(0, 1 - decode_details(details).inner_seconds / (seconds + retried or 1))
            seconds, retried = seconds * left, retried * left
        has_flaked = outcome == "flaky" or (run.id, stage, test) in flakes
        packed = _TEST.pack(test, 1, has_flaked, seconds + retried, retried)
        tally_of(stage, shard).tests[test] = packed
    return {key: tally for key, tally in tallies.items() if any(tally.sums) or tally.tests}


def _parts_of(run: Row[Any], stage: Row[Any]) -> _Tallies:
    """Other pools, and shards of other sizes, get their time. The run itself counts once."""
    tallies: _Tallies = defaultdict(_Tally)
    main = tallies[key := _key_of(run, stage)]
    whole = (1, stage.longest) if stage.is_whole else (0, 0)
    spent = (stage.queued, stage.lost, stage.retried, stage.reused)
    main.sums = (int(stage.seconds > 0), stage.seconds, stage.longest, *whole, *spent)
    parts = [
        (key._replace(pool=pool), Sums(seconds=seconds, queued=queued))
        for pool, (seconds, queued, _) in (stage.elsewhere or {}).items()
    ]
    for gpus, seconds in (stage.other_sizes or {}).values():
        parts.append((key._replace(gpus=gpus), Sums(seconds=seconds)))
    for place, sums in parts:
        tallies[place].sums = _plus(tallies[place].sums, sums, 1)
        main.sums = _plus(main.sums, sums, -1)
    for tally in tallies.values():
        tally.budget = stage.budget
    return tallies


def _plus(ours: Sequence[float], theirs: Sequence[float], sign: int) -> list[float]:
    return [a + sign * b for a, b in zip(ours, theirs, strict=True)]
