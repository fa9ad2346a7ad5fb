"""Cuts a stage into shards, and writes down which of them owns what."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict

from msgspec import structs

from testyard.model.plan import Shard, Share
from testyard.model.stage import Stage
from testyard.planning.balance import Load, balance
from testyard.planning.costs import Costs, Unit
from testyard.planning.steps import Draft
from testyard.worker.ids import EVERYTHING, file_of, scopes_of
from testyard.worker.job import Step

_MAX_SHARDS = 1000


def cut(
    stage: Stage, drafts: list[Draft], costs: Costs, slots: int
) -> tuple[tuple[Step, ...], tuple[Shard, ...]]:
    loads = _loads(stage, costs, slots) if drafts else []
    given = [load.units for load in loads]
    steps = tuple(_owned(draft.step, at, given, loads) for at, draft in enumerate(drafts))
    holders = defaultdict(set)
    for index, units in enumerate(given):
        for unit in units:
            holders[unit.step, unit.entry].add(index)
    order = {(at, scope): n for at, d in enumerate(drafts) for n, scope in enumerate(d.entries)}
    shards = []
    for index, name in enumerate(stage.names_of_shards(len(loads))):
        shares: dict[tuple[int, str], float] = defaultdict(float)
        for unit in sorted(
            given[index], key=lambda unit: (unit.step, order[unit.step, unit.entry])
        ):
            text = drafts[unit.step].entries[unit.entry]
            is_whole = len(holders[unit.step, unit.entry]) == 1 and text != EVERYTHING
            shares[unit.step, text if is_whole or unit.scope == unit.entry else unit.scope] += (
                unit.seconds
            )
        entries = tuple(Share(id, round(seconds, 4), at) for (at, id), seconds in shares.items())
        tests = sum(not unit.is_open for unit in given[index])
        shards.append(Shard(name, index, round(loads[index].seconds, 3), tests, entries))
    return steps, tuple(shards)


def _loads(stage: Stage, costs: Costs, slots: int) -> list[Load]:
    def divide(count: int, fill: bool = False) -> list[Load]:
        return balance(_enough(costs.units, count), costs.prices, count, fill)

    if stage.fixed_shards:
        return divide(stage.fixed_shards, fill=True)
    loads = divide(slots)
    if not stage.budget or not costs.measured:
        return loads
    work = sum(u.seconds if u.is_open else min(u.seconds, stage.budget) for u in costs.units)
    count = max(slots, min(math.ceil(work / stage.budget), _MAX_SHARDS) - 1)
    while not _fit(loads, stage.budget) and count < _MAX_SHARDS:
        count += 1 + count // 20
        loads = divide(count, fill=True)
        if len(loads) < count:
            break
    return loads


def _fit(loads: list[Load], budget: float) -> bool:
    """More shards cannot help one whose setup and longest test overrun the budget alone."""

    def least(load: Load) -> float:
        divisible = sum(unit.seconds for unit in load.units)
        longest = max((unit.seconds for unit in load.units if not unit.is_open), default=0)
        return load.seconds - divisible + longest if len(load.groups) == 1 else 0

    return all(load.seconds <= budget or least(load) > budget for load in loads)


def _enough(units: list[Unit], shards: int) -> list[Unit]:
    """With fewer units than shards, several shards share an entry of unknown content."""
    open_units = sorted((unit for unit in units if unit.is_open), key=lambda unit: -unit.seconds)
    extra = Counter(itertools.islice(itertools.cycle(open_units), max(0, shards - len(units))))
    return [
        structs.replace(unit, seconds=unit.seconds / parts) if parts > 1 else unit
        for unit in units
        for parts in [1 + (extra[unit] if extra else 0)]
        for _ in range(parts)
    ]


def _owned(step: Step, at: int, given: list[list[Unit]], loads: list[Load]) -> Step:
    """Own by file where that says the same, so that a new test joins the tests beside it."""
    if step.suite is None:
        return step
    wanted: dict[str, set[int]] = defaultdict(set)
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for index, units in enumerate(given):
        for unit in units:
            if unit.step == at:
                wanted[unit.scope].add(index)
                votes[file_of(unit.scope)][index] += 1
    members = sorted(set().union(*wanted.values()))
    owners: dict[str, tuple[int, ...]] = {
        EVERYTHING: (min(members, key=lambda index: loads[index].seconds),)
    }
    if len(members) > 1:
        owners |= {file: (count.most_common(1)[0][0],) for file, count in votes.items()}
        for scope in sorted(wanted, key=lambda scope: (scope != EVERYTHING, len(scope))):
            shards = tuple(sorted(wanted[scope]))
            if next(owners[outer] for outer in scopes_of(scope) if outer in owners) != shards:
                owners[scope] = shards
    return dataclasses.replace(step, suite=dataclasses.replace(step.suite, owners=owners))
