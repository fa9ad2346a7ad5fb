"""Reads the totals of a window of days, and ranks what its runs spent their time on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray
from sqlalchemy import Connection, and_, func, or_, select

from testyard.core.model.errors import UsageError, suggest
from testyard.core.model.results import Miss
from testyard.core.model.run import Purpose
from testyard.core.model.stage import is_simulated
from testyard.core.store.accounts import find_misses
from testyard.core.store.cost_totals import DAY, WEEK, Sums, TotalsKey
from testyard.core.store.history import load_history
from testyard.core.store.schema import cost_totals, runs, stage_results, tests

_TEST = np.dtype([("id", "<i4"), ("sums", "<f4", 4)])
_HOUR = 3600


class Cost(Struct, frozen=True, kw_only=True):
    """One line of a ranking. What does not apply to its kind is None."""

    name: str
    stage: str | None = None  # of a fixture, or of a test that ran on only one
    runs: int  # of a fixture: its setups; of a pool: those of its stages
    seconds: float
    gpu_hours: float
    share: float = 0  # of the total, in what the ranking is by
    mean_seconds: float | None = None  # of a stage: those of its longest shard
    budget_seconds: float | None = None  # of each shard of the stage
    budget_share: float | None = None  # the mean, over the budget
    retry_seconds: float | None = None  # in tests' earlier tries, and in lost attempts
    retry_gpu_hours: float | None = None
    queue_seconds: float | None = None
    reuse_seconds: float | None = None  # saved, and so no part of `seconds`
    reuse_gpu_hours: float | None = None
    flakes: int | None = None
    flake_rate: float | None = None
    sharing_gpu_hours: float | None = None  # that `processes = "auto"` would save, by estimate
    stages: list["Cost"] | None = None  # of a test: its part on each, the costliest first


class Costs(Struct, frozen=True, kw_only=True):
    """Each ranking has the costliest first."""

    repository: str
    since: float  # the start of a day, in UTC
    ranked_by: Literal["gpu_hours", "seconds"]
    simulated: bool  # some of the GPUs were
    total: Cost
    purposes: list[Cost]
    pools: list[Cost]
    stages: list[Cost]
    tests: list[Cost]
    fixtures: list[Cost]
    flaky: list[Cost]  # those with the most flakes first
    misses: list[Miss]  # those found since then, and older ones that nobody has cleared


class _StageTotals(Struct, frozen=True):
    place: TotalsKey
    budget: float | None  # the latest
    last_day: int
    sums: Sums
    fixtures: list[dict[str, list[float]]]  # setups and seconds, for each day or week
    # Likewise, each with its id and its sums: runs, flakes, seconds, and those of them in retries.
    tests: NDArray[np.void]


def costs_since(
    connection: Connection,
    repository: str,
    since: float,
    limit: int | None = None,
    stage: str | None = None,
    test: str | None = None,
) -> Costs:
    """From the start of the day of `since`. `limit` bounds the tests, fixtures and flaky tests.

    With a `test`, no other is ranked.
    """
    day = int(since // DAY)
    totals = _totals_since(connection, repository, day, stage)
    if stage and not totals and stage not in (known := stage_names(connection, repository)):
        raise UsageError(f"no run has had a stage {stage!r}", suggest(stage, known))
    counts = _runs_by_purpose(connection, repository, day, stage)
    budgets = {one.place.stage: one.budget for one in totals}
    savings = _saved_by_sharing(connection, repository, totals)
    total = _sum("total", totals)
    total = structs.replace(
        total, runs=sum(counts.values()), sharing_gpu_hours=sum(savings.values())
    )

    def finish(cost: Cost) -> Cost:
        share = _ratio(cost.gpu_hours, total.gpu_hours)
        share = _ratio(cost.seconds, total.seconds) if share is None else share
        where = cost.stage if cost.stages else cost.stage or cost.name
        budget = budgets.get(where or "") if cost.mean_seconds is not None else None
        used = _ratio(cost.mean_seconds or 0, budget)
        cost = structs.replace(cost, share=share or 0, budget_seconds=budget, budget_share=used)
        return structs.replace(cost, stages=ranked(cost.stages)) if cost.stages else cost

    def ranked(costs: Iterable[Cost], limit: int | None = None) -> list[Cost]:
        order = sorted(costs, key=lambda one: (-one.gpu_hours, -one.seconds, one.name))
        return list(map(finish, order[:limit]))

    def grouped(field: str, cost_of: Callable[[str, list[_StageTotals]], Cost]) -> list[Cost]:
        groups = defaultdict(list)
        for one in totals:
            groups[getattr(one.place, field)].append(one)
        return ranked(cost_of(name, group) for name, group in groups.items())

    tests, flaky = _tests(connection, repository, totals, limit, test)
    purposes, stages = grouped("purpose", _sum), grouped("stage", _stage)
    misses = find_misses(connection, repository=repository, **({"stage": stage} if stage else {}))
    return Costs(
        repository=repository,
        since=day * DAY,
        ranked_by="gpu_hours" if total.gpu_hours else "seconds",
        simulated=any(is_simulated(one.place.hardware) for one in totals),
        total=finish(total),
        purposes=[structs.replace(one, runs=counts.get(one.name, 0)) for one in purposes],
        pools=grouped("pool", _sum),
        stages=[structs.replace(one, sharing_gpu_hours=savings.get(one.name)) for one in stages],
        tests=ranked(tests),
        fixtures=ranked(_fixtures(totals), limit),
        flaky=list(map(finish, flaky)),
        misses=[one for one in misses if one.found >= day * DAY or not one.cleared],
    )


def stage_names(connection: Connection, repository: str) -> list[str]:
    """Of all that have ever cost anything."""
    query = select(cost_totals.c.stage).filter_by(repository=repository, days=WEEK)
    return sorted(connection.scalars(query.distinct()))


def latest_run_times(connection: Connection) -> dict[str, float]:
    """By repository."""
    query = select(runs.c.repository, func.max(runs.c.created)).group_by(runs.c.repository)
    return dict(connection.execute(query).all())


def _totals_since(
    connection: Connection, repository: str, day: int, stage: str | None
) -> list[_StageTotals]:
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
        fixtures = [msgspec.msgpack.decode(row.fixtures) for row in rows]
        sums = Sums(*map(sum, zip(*(msgspec.msgpack.decode(r.sums) for r in rows), strict=True)))
        packed = np.frombuffer(b"".join(row.tests for row in rows), _TEST)
        last = max(rows, key=lambda row: row.first_day)
        found.append(_StageTotals(place, last.budget, last.first_day, sums, fixtures, packed))
    return sorted(found, key=lambda one: one.last_day)


def _runs_by_purpose(
    connection: Connection, repository: str, day: int, stage: str | None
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


def _saved_by_sharing(
    connection: Connection, repository: str, totals: Sequence[_StageTotals]
) -> dict[str, float]:
    """GPU hours by stage. Its latest whole run has said what part of its time it would save."""
    kinds = {one.place.hardware for one in totals if one.place.gpus}
    known = {kind: load_history(connection, repository, kind, ["savings"]) for kind in kinds}
    hours: dict[str, float] = defaultdict(float)
    for one in totals:
        place = one.place
        is_counted = place.gpus and place.purpose != Purpose.BISECTION  # whose samples run alone
        if part := is_counted and known[place.hardware].savings.get(place.stage):
            hours[place.stage] += part * one.sums.seconds * place.gpus / _HOUR
    return hours


def _ratio(part: float, whole: float | None) -> float | None:
    return part / whole if whole else None


def _sum(name: str, totals: Sequence[_StageTotals]) -> Cost:
    sums = np.array([one.sums for one in totals]).reshape(-1, len(Sums._fields))
    time = Sums(*sums.sum(axis=0).tolist())
    hours = Sums(*(np.array([one.place.gpus for one in totals]) @ sums / _HOUR).tolist())
    return Cost(
        name=name,
        runs=round(time.runs),
        seconds=time.seconds,
        gpu_hours=hours.seconds,
        retry_seconds=time.retried + time.lost,
        retry_gpu_hours=hours.retried + hours.lost,
        queue_seconds=time.queued,
        reuse_seconds=time.reused,
        reuse_gpu_hours=hours.reused,
    )


def _stage(name: str, totals: Sequence[_StageTotals]) -> Cost:
    """A run of part of a stage says little of its budget, and an import lacks its start."""
    judged = [one for one in totals if one.place.purpose != Purpose.BISECTION]
    own = [one for one in judged if one.place.purpose != Purpose.IMPORTED and one.sums.whole_runs]
    sums = [one.sums for one in own or judged]
    mean = _ratio(sum(one.whole_longest for one in sums), sum(one.whole_runs for one in sums))
    mean = mean or _ratio(sum(one.longest for one in sums), sum(one.runs for one in sums))
    return structs.replace(_sum(name, totals), mean_seconds=mean)


def _fixtures(totals: Sequence[_StageTotals]) -> Iterable[Cost]:
    found: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0, 0])
    for one in totals:
        for name, (setups, seconds) in (item for some in one.fixtures for item in some.items()):
            sums = found[one.place.stage, name]
            sums[0] += setups
            sums[1] += seconds
            sums[2] += seconds * one.place.gpus / _HOUR
    for (stage, name), (setups, seconds, hours) in found.items():
        mean = seconds / setups
        yield Cost(
            name=name,
            stage=stage,
            runs=int(setups),
            seconds=seconds,
            gpu_hours=hours,
            mean_seconds=mean,
        )


def _tests(
    connection: Connection,
    repository: str,
    totals: Sequence[_StageTotals],
    limit: int | None,
    only: str | None,
) -> tuple[list[Cost], list[Cost]]:
    """The costliest and the flakiest. Only these become objects, as there may be a great many."""
    if not totals:
        return [], []
    ids = np.concatenate([one.tests["id"] for one in totals])
    runs, flakes, seconds, retried = np.concatenate([one.tests["sums"] for one in totals]).T
    sizes = [len(one.tests) for one in totals]
    hourly = np.repeat([one.place.gpus / _HOUR for one in totals], sizes)
    is_judged = np.repeat([one.place.purpose != Purpose.BISECTION for one in totals], sizes)
    columns = (runs, seconds, seconds * hourly, retried, retried * hourly)
    of_flakes = (runs * is_judged, flakes * is_judged)
    sums = np.array([np.bincount(ids, one) for one in (*columns, *of_flakes)])
    present = set(np.flatnonzero(sums[0]).tolist())
    # Each test has a number on each of its stages.
    numbers: dict[str, dict[int, str]] = defaultdict(dict)
    for number, stage, name in _named(connection, repository, totals, only):
        if number in present:
            numbers[name][number] = stage
    if not (names := list(numbers)):
        return [], []
    starts = np.cumsum([0, *map(len, numbers.values())])[:-1]
    in_order = [number for own in numbers.values() for number in own]
    by_test = np.add.reduceat(sums[:, in_order], starts, axis=1)
    _, took, hours, _, _, judged, flaked = by_test
    costliest = np.lexsort((-took, -hours))[:limit].tolist()
    flakiest = np.lexsort((judged, -flaked))[: np.count_nonzero(flaked)][:limit].tolist()

    def cost_of(at: int) -> Cost:
        own = numbers[name := names[at]]
        parts = [_test(name, stage, sums[:, number]) for number, stage in own.items()]
        whole = _test(name, None if parts[1:] else parts[0].stage, by_test[:, at])
        return structs.replace(whole, stages=parts)

    return list(map(cost_of, costliest)), list(map(cost_of, flakiest))


def _test(name: str, stage: str | None, sums: NDArray[Any]) -> Cost:
    runs, seconds, hours, retried, retried_hours, judged, flakes = sums.tolist()
    return Cost(
        name=name,
        stage=stage,
        runs=round(runs),
        seconds=seconds,
        gpu_hours=hours,
        mean_seconds=seconds / runs,
        retry_seconds=retried,
        retry_gpu_hours=retried_hours,
        flakes=round(flakes),
        flake_rate=_ratio(flakes, judged),
    )


def _named(
    connection: Connection, repository: str, totals: Sequence[_StageTotals], only: str | None
) -> Iterable[tuple[int, str, str]]:
    """The number, the stage and the name of at least the tests that have run."""
    query = select(tests.c.id, tests.c.stage, tests.c.name)
    if only is not None:  # Another repository's numbers are not in these totals.
        return connection.execute(query.filter_by(name=only))
    stages = tests.c.stage.in_({one.place.stage for one in totals})
    return connection.execute(query.filter_by(repository=repository).where(stages))
