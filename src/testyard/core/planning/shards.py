"""Cuts a stage into shards, and writes down which of them owns what."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec import structs

from testyard.core.model.plan import Shard, Share
from testyard.core.model.stage import Stage
from testyard.core.planning.balance import balance
from testyard.core.planning.costs import Costs, Unit
from testyard.core.planning.loads import Load, common_setup
from testyard.core.planning.spares import with_spares
from testyard.core.planning.steps import Draft
from testyard.worker.ids import EVERYTHING, file_of, narrowest_of
from testyard.worker.job import PytestStep, ServingStep, Step

_MAX_SHARDS = 1000
_START_AND_WORK = 1.25


def cut(
    stage: Stage, drafts: list[Draft], costs: Costs, slots: int, spares: bool = False
) -> tuple[tuple[Step, ...], tuple[Shard, ...]]:
    """With `spares`, the shards take turns on the slots, and there may be more of them."""
    loads = _loads(stage, costs, slots) if drafts else []
    if spares and 1 < len(loads) <= slots and costs.knows_start and not stage.fixed_shards:
        loads = with_spares(loads, costs.prices, costs.measured)
    given = [load.units for load in loads]
    placed: list[list[tuple[Unit, int]]] = [[] for _ in drafts]  # by step, with the shard
    for index, units in enumerate(given):
        for unit in units:
            placed[unit.step].append((unit, index))
    shares: list[list[Share]] = [[] for _ in loads]
    for at, draft in enumerate(drafts):
        for (id, index), seconds in _shares(draft, placed[at]).items():
            shares[index].append(Share(id, round(seconds, 4), at))
    shards = []
    for index, name in enumerate(stage.names_of_shards(len(loads))):
        tests = [unit.is_open for unit in given[index]].count(False)
        seconds = round(loads[index].seconds, 3)
        shards.append(Shard(name, index, seconds, tests, tuple(shares[index])))
    steps = tuple(_owned(draft.step, placed[at], loads) for at, draft in enumerate(drafts))
    return steps, tuple(shards)


def _shares(draft: Draft, placed: list[tuple[Unit, int]]) -> dict[tuple[str, int], float]:
    """By id and shard, in the list's order. An entry that one shard has whole stands as it is."""
    by_entry: dict[str, list[tuple[Unit, int]]] = {entry: [] for entry in draft.entries}
    for pair in placed:
        by_entry[pair[0].entry].append(pair)
    shares: dict[tuple[str, int], float] = defaultdict(float)
    for entry, text in draft.entries.items():
        pairs = by_entry[entry]
        is_whole = pairs[0][1] == pairs[-1][1] and text != EVERYTHING
        for unit, index in pairs:
            shares[text if is_whole or unit.scope == entry else unit.scope, index] += unit.seconds
    return shares


def _loads(stage: Stage, costs: Costs, slots: int) -> list[Load]:
    def divide(count: int, fill: bool = False) -> list[Load]:
        return balance(_enough(costs.units, count), costs.prices, count, fill)

    if stage.fixed_shards:
        return divide(stage.fixed_shards, fill=True)
    loads = divide(slots)
    if not stage.budget or not costs.has_estimates:
        return loads
    if all(load.seconds <= stage.budget for load in loads):
        return loads
    # No budget is worth shards that spend nearly all their time on starting.
    start = sum(common_setup([group for load in loads for group in load.groups]).values())
    budget = max(stage.budget, _START_AND_WORK * start)
    work = sum(u.seconds if u.is_open else min(u.seconds, budget) for u in costs.units)
    count = max(slots, min(math.ceil(work / budget), _MAX_SHARDS) - 1)
    while not _fit(loads, budget) and count < _MAX_SHARDS:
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
    if len(units) >= shards:
        return units
    open_units = sorted((unit for unit in units if unit.is_open), key=lambda unit: -unit.seconds)
    extra = Counter(itertools.islice(itertools.cycle(open_units), shards - len(units)))
    return [
        structs.replace(unit, seconds=unit.seconds / parts) if parts > 1 else unit
        for unit in units
        for parts in [1 + extra[unit]]
        for _ in range(parts)
    ]


def _owned(step: Step, placed: list[tuple[Unit, int]], loads: list[Load]) -> Step:
    """Own by file where that says the same, so that a new test joins the tests beside it."""
    if not isinstance(step, PytestStep):
        return step
    members = sorted({index for _, index in placed})
    owners: dict[str, tuple[int, ...]] = {
        EVERYTHING: (min(members, key=lambda index: loads[index].seconds),)
    }
    if len(members) > 1:
        wanted: dict[str, tuple[int, ...]] = {}
        votes: dict[str, dict[int, int]] = defaultdict(dict)
        for unit, index in placed:
            if index not in (before := wanted.get(unit.scope, ())):
                wanted[unit.scope] = (*before, index)
            count = votes[file_of(unit.scope)]
            count[index] = count.get(index, 0) + 1
        owners |= {file: (max(count, key=count.__getitem__),) for file, count in votes.items()}
        for scope in sorted(wanted, key=lambda scope: (scope != EVERYTHING, len(scope))):
            if owners[narrowest_of(scope, owners) or EVERYTHING] != wanted[scope]:
                owners[scope] = wanted[scope]
    return dataclasses.replace(step, suite=dataclasses.replace(step.suite, owners=owners))


def cut_with_cases(
    stage: Stage,
    drafts: list[Draft],
    costs_of: Callable[[list[Draft]], Costs],
    slots: int,
    spares: bool,
) -> tuple[tuple[Step, ...], tuple[Shard, ...], bool]:
    """Also says whether the estimates rest on measurements."""
    cases = [draft for draft in drafts if isinstance(draft.step, ServingStep)]
    others = [draft for draft in drafts if not isinstance(draft.step, ServingStep)]
    if not cases or (stage.fixed_shards and not others):
        costs = costs_of(drafts)
        return *cut(stage, drafts, costs, slots, spares=spares), costs.measured
    of_others, of_cases = costs_of(others), costs_of(cases)
    steps, shards = cut(stage, others, of_others, slots, spares=spares)
    unnamed = structs.replace(stage, shard_names=())
    names = unnamed.names_of_shards(len(shards) + len(cases))
    for unit in of_cases.units:
        share, index = Share(unit.scope, round(unit.seconds, 4), len(steps)), len(shards)
        name = f"{stage.name}-case-{unit.step + 1}" if stage.shard_names else names[index]
        steps += (cases[unit.step].step,)
        shards += (Shard(name, index, round(unit.seconds, 3), 1, (share,)),)
    return steps, shards, of_cases.measured and (of_others.measured or not others)
