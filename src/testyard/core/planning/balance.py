"""Shares units out between shards, keeping together those with costly setup in common."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from testyard.core.planning.costs import Unit
from testyard.core.planning.loads import Group, Load, Prices, grouped

# A split must lower the score by this much: tests of one file may lean on each other.
_WORTHWHILE = 0.97
# Weight of the mean shard beside the longest one. Repeated setup costs GPU hours too.
_THRIFT = 0.5
_SPLITS_PER_SHARD = 10
_EVEN = 0.98  # no estimate is good enough to chase a smaller difference between shards
_MAX_PAIRS = 20_000  # with more groups than this allows, they are small and greed does well


def balance(units: Sequence[Unit], prices: Prices, shards: int, fill: bool = False) -> list[Load]:
    """At most `shards` loads, none empty. With `fill`, as many as the units allow."""
    files = grouped(units, prices, lambda unit: unit.file)
    if shards == 1:
        return [Load(files)]
    users = Counter(key for unit in units for key in unit.shared)

    def costliest_setup(unit: Unit) -> Hashable:
        # What all units need is paid by every shard, and so groups nothing.
        keys = [key for key in unit.shared if prices[key] and users[key] < len(units)]
        return max(keys, key=prices.__getitem__, default=unit.file)

    by_file = _refine(files, prices, shards, fill)
    if any(prices[key] and count < len(units) for key, count in users.items()):
        by_setup = _refine(grouped(units, prices, costliest_setup), prices, shards, fill)
        if _score(by_setup) < _WORTHWHILE * _score(by_file):
            return [load for load in by_setup if load.groups]
    return [load for load in by_file if load.groups]


def _refine(groups: list[Group], prices: Prices, shards: int, fill: bool) -> list[Load]:
    """Split one group after another, and keep the best assignment met on the way."""
    while fill and len(groups) < shards and (largest := _largest_divisible(groups)):
        groups = _with_split(groups, largest, prices)
    best = trial = _exchanged(_assign(groups, shards))
    floor = _floor(groups, shards)
    for _ in range(_SPLITS_PER_SHARD * shards):
        longest = max(trial, key=lambda load: load.seconds)
        largest = _largest_divisible(longest.groups)
        if not largest and len(longest.groups) > 1:
            largest = _largest_divisible(groups)
        if not largest or _score(best) * _WORTHWHILE <= floor:
            break
        groups = _with_split(groups, largest, prices)
        trial = _assign(groups, shards)
        if _score(trial) < _WORTHWHILE * _score(best):
            best = trial = _exchanged(trial)
    return best


def _assign(groups: list[Group], shards: int) -> list[Load]:
    """Longest first, each to the shard that would finish it soonest."""
    loads = [Load() for _ in range(shards)]
    for group in sorted(groups, key=lambda group: group.alone, reverse=True):
        ends = [(round(load.seconds_with(group), 9), len(load.groups)) for load in loads]
        loads[ends.index(min(ends))].add(group)
    return loads


def _exchanged(loads: list[Load]) -> list[Load]:
    """Relieves the longest shard by one move or swap after another, for as long as that helps."""
    loads = list(loads)
    for _ in range(2 * len(loads)):
        *others, longest = sorted(loads, key=lambda load: load.seconds)
        lighter = (one for one in others if one.seconds < _EVEN * longest.seconds)
        found = ((one, pair) for one in lighter if (pair := _exchange(longest, one)))
        if not (first := next(found, None)):
            break
        other, pair = first
        loads[loads.index(longest)], loads[loads.index(other)] = pair
    return loads


def _exchange(longer: Load, shorter: Load) -> tuple[Load, Load] | None:
    """Tries the one that promises to even the two out best."""
    if len(longer.groups) < 2 or len(longer.groups) * len(shorter.groups) > _MAX_PAIRS:
        return None
    gives = [shorter.seconds_with(group) - shorter.seconds for group in longer.groups]
    takes = [*(longer.seconds_with(group) - longer.seconds for group in shorter.groups), 0]
    half = (longer.seconds - shorter.seconds) / 2
    misses = [abs(give - take - half) for give in gives for take in takes]
    out, back = divmod(misses.index(min(misses)), len(takes))
    ours, theirs = longer.groups, shorter.groups
    one = Load([*ours[:out], *ours[out + 1 :], *theirs[back : back + 1]])
    other = Load([*theirs[:back], *theirs[back + 1 :], ours[out]])
    is_sooner = max(one.seconds, other.seconds) < longer.seconds - 1e-9
    return (one, other) if is_sooner and _score([one, other]) < _score([longer, shorter]) else None


def _score(loads: list[Load]) -> float:
    seconds = [load.seconds for load in loads]
    return max(seconds) + _THRIFT * sum(seconds) / len(seconds)


def _floor(groups: list[Group], shards: int) -> float:
    """No assignment scores lower than an even one that pays for each setup once."""
    return (1 + _THRIFT) * Load(groups).seconds / shards


def _largest_divisible(groups: list[Group]) -> Group | None:
    divisible = (group for group in groups if len(group.units) > 1)
    return max(divisible, key=lambda group: group.alone, default=None)


def _with_split(groups: list[Group], group: Group, prices: Prices) -> list[Group]:
    return [other for other in groups if other is not group] + _split(group, prices)


def _split(group: Group, prices: Prices) -> list[Group]:
    """Along the costliest setup that only some of its units need, or else into halves by time."""
    units = group.units
    users = Counter(key for unit in units for key in unit.shared)
    partial = [key for key in group.shared if users[key] < len(units)]
    costliest = max(partial, key=prices.__getitem__, default=None)
    if costliest and prices[costliest] > 0.05 * group.alone:
        return grouped(units, prices, lambda unit: costliest in unit.shared)
    sums = list(itertools.accumulate(unit.seconds for unit in units))
    cuts = range(1, len(units))
    cut = min(cuts, key=lambda at: (abs(2 * sums[at - 1] - sums[-1]), abs(2 * at - len(units))))
    return [Group(units[:cut], prices), Group(units[cut:], prices)]
