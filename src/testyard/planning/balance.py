"""Shares units out between shards, keeping together those with costly setup in common."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from testyard.planning.costs import Unit

Prices = Mapping[str, float]

# A split must lower the score by this much: tests of one file may lean on each other.
_WORTHWHILE = 0.97
# Weight of the mean shard beside the longest one. Repeated setup costs GPU hours too.
_THRIFT = 0.5
_SPLITS_PER_SHARD = 10


class _Group:
    def __init__(self, units: Sequence[Unit], prices: Prices) -> None:
        self.units = units
        self.seconds = sum(unit.seconds for unit in units)
        self.shared = {key: prices[key] for unit in units for key in unit.shared if prices[key]}
        self.alone = self.seconds + sum(self.shared.values())


class Load:
    """What one shard has been given."""

    def __init__(self) -> None:
        self.groups: list[_Group] = []
        self.seconds = 0.0
        self._paid: set[str] = set()

    @property
    def units(self) -> list[Unit]:
        return [unit for group in self.groups for unit in group.units]

    def seconds_with(self, group: _Group) -> float:
        unpaid = sum(price for key, price in group.shared.items() if key not in self._paid)
        return self.seconds + group.seconds + unpaid

    def add(self, group: _Group) -> None:
        self.seconds = self.seconds_with(group)
        self._paid.update(group.shared)
        self.groups.append(group)


def balance(units: Sequence[Unit], prices: Prices, shards: int, fill: bool = False) -> list[Load]:
    """At most `shards` loads, none empty. With `fill`, as many as the units allow."""
    users = Counter(key for unit in units for key in unit.shared)

    def costliest_setup(unit: Unit) -> Hashable:
        # What all units need is paid by every shard, and so groups nothing.
        keys = [key for key in unit.shared if prices[key] and users[key] < len(units)]
        return max(keys, key=prices.__getitem__, default=unit.file)

    by_file = _refine(_grouped(units, prices, lambda unit: unit.file), prices, shards, fill)
    if shards > 1 and any(prices[key] and count < len(units) for key, count in users.items()):
        by_setup = _refine(_grouped(units, prices, costliest_setup), prices, shards, fill)
        if _score(by_setup) < _WORTHWHILE * _score(by_file):
            return [load for load in by_setup if load.groups]
    return [load for load in by_file if load.groups]


def _grouped(
    units: Iterable[Unit], prices: Prices, key: Callable[[Unit], Hashable]
) -> list[_Group]:
    groups = defaultdict(list)
    for unit in units:
        groups[key(unit)].append(unit)
    return [_Group(members, prices) for members in groups.values()]


def _refine(groups: list[_Group], prices: Prices, shards: int, fill: bool) -> list[Load]:
    """Split one group after another, and keep the best assignment met on the way."""
    while fill and len(groups) < shards and (largest := _largest_divisible(groups)):
        groups = _with_split(groups, largest, prices)
    best = trial = _assign(groups, shards)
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
            best = trial
    return best


def _assign(groups: list[_Group], shards: int) -> list[Load]:
    """Longest first, each to the shard that would finish it soonest."""
    loads = [Load() for _ in range(shards)]
    for group in sorted(groups, key=lambda group: group.alone, reverse=True):
        min(loads, key=lambda load: (round(load.seconds_with(group), 9), len(load.groups))).add(
            group
        )
    return loads


def _score(loads: list[Load]) -> float:
    seconds = [load.seconds for load in loads]
    return max(seconds) + _THRIFT * sum(seconds) / len(seconds)


def _floor(groups: list[_Group], shards: int) -> float:
    """No assignment scores lower than an even one that pays for each setup once."""
    (whole,) = _assign(groups, 1)
    return (1 + _THRIFT) * whole.seconds / shards


def _largest_divisible(groups: list[_Group]) -> _Group | None:
    divisible = (group for group in groups if len(group.units) > 1)
    return max(divisible, key=lambda group: group.alone, default=None)


def _with_split(groups: list[_Group], group: _Group, prices: Prices) -> list[_Group]:
    return [other for other in groups if other is not group] + _split(group, prices)


def _split(group: _Group, prices: Prices) -> list[_Group]:
    """Along the costliest setup that only some of its units need, or else into halves by time."""
    units = group.units
    users = Counter(key for unit in units for key in unit.shared)
    partial = [key for key in group.shared if users[key] < len(units)]
    costliest = max(partial, key=prices.__getitem__, default=None)
    if costliest and prices[costliest] > 0.05 * group.alone:
        return _grouped(units, prices, lambda unit: costliest in unit.shared)
    sums = list(itertools.accumulate(unit.seconds for unit in units))
    cuts = range(1, len(units))
    cut = min(cuts, key=lambda at: (abs(2 * sums[at - 1] - sums[-1]), abs(2 * at - len(units))))
    return [_Group(units[:cut], prices), _Group(units[cut:], prices)]
