"""Ranks what the runs of a window spent their time on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct, structs
from sqlalchemy import Connection

from testyard.core.model.run import Purpose
from testyard.core.store.cost_totals import DAY, Sums
from testyard.costs import queries as stored
from testyard.costs.queries import StageTotals

_HOUR = 3600


class Cost(Struct, frozen=True, kw_only=True):
    """One line of a ranking. What does not apply to its kind is None."""

    name: str
    stage: str | None = None  # of a test or a fixture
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


def costs_since(
    connection: Connection,
    repository: str,
    since: float,
    limit: int | None = None,
    stage: str | None = None,
) -> Costs:
    """From the start of the day of `since`. `limit` bounds the tests, fixtures and flaky tests."""
    day = int(since // DAY)
    totals = stored.totals_since(connection, repository, day, stage)
    counts = stored.runs_by_purpose(connection, repository, day, stage)
    budgets = {one.place.stage: one.budget for one in totals}
    total = structs.replace(_sum("total", totals), runs=sum(counts.values()))

    def finish(cost: Cost) -> Cost:
        share = _ratio(cost.gpu_hours, total.gpu_hours)
        share = _ratio(cost.seconds, total.seconds) if share is None else share
        budget = budgets.get(cost.stage or cost.name) if cost.mean_seconds is not None else None
        used = _ratio(cost.mean_seconds or 0, budget)
        return structs.replace(cost, share=share or 0, budget_seconds=budget, budget_share=used)

    def ranked(costs: Iterable[Cost], limit: int | None = None) -> list[Cost]:
        order = sorted(costs, key=lambda one: (-one.gpu_hours, -one.seconds, one.name))
        return list(map(finish, order[:limit]))

    def grouped(field: str, cost_of: Callable[[str, list[StageTotals]], Cost]) -> list[Cost]:
        groups = defaultdict(list)
        for one in totals:
            groups[getattr(one.place, field)].append(one)
        return ranked(cost_of(name, group) for name, group in groups.items())

    tests, flaky = _tests(connection, repository, totals, limit)
    purposes = grouped("purpose", _sum)
    return Costs(
        repository=repository,
        since=day * DAY,
        ranked_by="gpu_hours" if total.gpu_hours else "seconds",
        simulated=any(one.place.hardware.startswith("simulated ") for one in totals),
        total=finish(total),
        purposes=[structs.replace(one, runs=counts.get(one.name, 0)) for one in purposes],
        pools=grouped("pool", _sum),
        stages=grouped("stage", _stage),
        tests=ranked(tests),
        fixtures=ranked(_fixtures(totals), limit),
        flaky=list(map(finish, flaky)),
    )


def _ratio(part: float, whole: float | None) -> float | None:
    return part / whole if whole else None


def _sum(name: str, totals: Sequence[StageTotals]) -> Cost:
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


def _stage(name: str, totals: Sequence[StageTotals]) -> Cost:
    """A run of part of a stage says little of its budget, and an import lacks its start."""
    judged = [one for one in totals if one.place.purpose != Purpose.BISECTION]
    own = [
        one.sums for one in judged if one.place.purpose != Purpose.IMPORTED and one.sums.whole_runs
    ]
    sums = own or [one.sums for one in judged]
    mean = _ratio(sum(one.whole_longest for one in sums), sum(one.whole_runs for one in sums))
    mean = mean or _ratio(sum(one.longest for one in sums), sum(one.runs for one in sums))
    return structs.replace(_sum(name, totals), mean_seconds=mean)


def _fixtures(totals: Sequence[StageTotals]) -> Iterable[Cost]:
    found: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0, 0])
    for one in totals:
        for name, (setups, seconds) in one.fixtures.items():
            sums = found[one.place.stage, name]
            sums[0] += setups
            sums[1] += seconds
            sums[2] += seconds * one.place.gpus / _HOUR
    for (stage, name), (runs, seconds, hours) in found.items():
        mean = seconds / runs
        yield Cost(
            name=name,
            stage=stage,
            runs=int(runs),
            seconds=seconds,
            gpu_hours=hours,
            mean_seconds=mean,
        )


def _tests(
    connection: Connection, repository: str, totals: Sequence[StageTotals], limit: int | None
) -> tuple[list[Cost], list[Cost]]:
    """The costliest and the flakiest. Only these become objects, as there may be a great many."""
    if not totals:
        return [], []
    ids = np.concatenate([one.test_ids for one in totals])
    runs, flakes, seconds, retried = np.concatenate([one.test_sums for one in totals]).T
    sizes = [len(one.test_ids) for one in totals]
    hourly = np.repeat([one.place.gpus / _HOUR for one in totals], sizes)
    is_judged = np.repeat([one.place.purpose != Purpose.BISECTION for one in totals], sizes)
    columns = (runs, seconds, seconds * hourly, retried, retried * hourly)
    sums = np.array(
        [np.bincount(ids, one) for one in (*columns, runs * is_judged, flakes * is_judged)]
    )
    ran, took, hours, _, _, judged, flaked = sums
    present, flaky = np.flatnonzero(ran), np.flatnonzero(flaked)
    costliest = present[np.lexsort((-took[present], -hours[present]))][:limit].tolist()
    flakiest = flaky[np.lexsort((judged[flaky], -flaked[flaky]))][:limit].tolist()
    names = stored.names_of(connection, repository, {*costliest, *flakiest})

    def cost_of(test: int) -> Cost:
        runs, seconds, hours, retried, retried_hours, judged, flakes = sums[:, test].tolist()
        return Cost(
            name=names[test][1],
            stage=names[test][0],
            runs=round(runs),
            seconds=seconds,
            gpu_hours=hours,
            mean_seconds=seconds / runs,
            retry_seconds=retried,
            retry_gpu_hours=retried_hours,
            flakes=round(flakes),
            flake_rate=_ratio(flakes, judged),
        )

    return list(map(cost_of, costliest)), list(map(cost_of, flakiest))
