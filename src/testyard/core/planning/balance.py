"""Shares units of work out between shards, keeping together those with costly setup in common.

This is arithmetic alone. `shards.py` estimates the units and their prices, calls `balance`, and
turns the loads into shards.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from msgspec import Struct

from testyard.worker.ids import file_of

Prices = Mapping[str, float]

# A split must lower the score by this much: tests of one file may lean on each other.
_WORTHWHILE = 0.97
# Weight of the mean shard beside the longest one. Repeated setup costs GPU hours too.
_THRIFT = 0.5
_SPLITS_PER_SHARD = 10
_EVEN = 0.98  # no estimate is good enough to chase a smaller difference between shards
_MAX_PAIRS = 20_000  # with more bundles than this allows, they are small and greed does well


class Unit(Struct, frozen=True, gc=False):
    """The least that a shard can be given: a known test, or an entry of unknown content."""

    step: int
    scope: str
    entry: str  # the scope of the entry that it belongs to
    seconds: float
    shared: tuple[str, ...]  # costs that a shard pays once
    is_open: bool = False  # it stands for any number of tests
    parts: "tuple[Unit, ...]" = ()  # if it stands for several that one process must run

    @property
    def file(self) -> tuple[int, str]:
        return self.step, file_of(self.scope)


class Bundle:
    """Units that go to a shard together."""

    __slots__ = ("alone", "seconds", "shared", "units")

    def __init__(self, units: Sequence[Unit], prices: Prices) -> None:
        self.units = units
        self.seconds = 0.0
        self.shared: dict[str, float] = {}
        for unit in units:
            self.seconds += unit.seconds
            for key in unit.shared:
                if price := prices[key]:
                    self.shared[key] = price
        self.alone = self.seconds + sum(self.shared.values())


class Load:
    """What one shard has been given."""

    def __init__(self, bundles: Iterable[Bundle] = ()) -> None:
        self.bundles: list[Bundle] = []
        self.seconds = 0.0
        self._paid: set[str] = set()
        for bundle in bundles:
            self.add(bundle)

    @property
    def units(self) -> list[Unit]:
        return [unit for bundle in self.bundles for unit in bundle.units]

    def seconds_with(self, bundle: Bundle) -> float:
        seconds = self.seconds + bundle.seconds
        for key, price in bundle.shared.items():
            if key not in self._paid:
                seconds += price
        return seconds

    def add(self, bundle: Bundle) -> None:
        self.seconds = self.seconds_with(bundle)
        self._paid.update(bundle.shared)
        self.bundles.append(bundle)


def _bundled(
    units: Iterable[Unit], prices: Prices, key: Callable[[Unit], Hashable]
) -> list[Bundle]:
    bundles = defaultdict(list)
    for unit in units:
        bundles[key(unit)].append(unit)
    return [Bundle(members, prices) for members in bundles.values()]


def common_setup(bundles: Sequence[Bundle]) -> dict[str, float]:
    """What each of the bundles needs, and so any shard that runs some of them."""
    first, *others = (bundle.shared for bundle in bundles)
    return {key: price for key, price in first.items() if all(key in one for one in others)}


def balance(units: Sequence[Unit], prices: Prices, shards: int, fill: bool = False) -> list[Load]:
    """At most `shards` loads, none empty. With `fill`, as many as the units allow."""
    files = _bundled(units, prices, lambda unit: unit.file)
    if shards == 1:
        return [Load(files)]
    users = Counter(key for unit in units for key in unit.shared)

    def costliest_setup(unit: Unit) -> Hashable:
        # What all units need is paid by every shard, and so sets none apart.
        keys = [key for key in unit.shared if prices[key] and users[key] < len(units)]
        return max(keys, key=prices.__getitem__, default=unit.file)

    by_file = _refine(files, prices, shards, fill)
    if any(prices[key] and count < len(units) for key, count in users.items()):
        by_setup = _refine(_bundled(units, prices, costliest_setup), prices, shards, fill)
        if _score(by_setup) < _WORTHWHILE * _score(by_file):
            return [load for load in by_setup if load.bundles]
    return [load for load in by_file if load.bundles]


def _refine(bundles: list[Bundle], prices: Prices, shards: int, fill: bool) -> list[Load]:
    """Split one bundle after another, and keep the best assignment met on the way."""
    while fill and len(bundles) < shards and (largest := _largest_divisible(bundles)):
        bundles = _with_split(bundles, largest, prices)
    best = trial = _exchanged(_assign(bundles, shards))
    # No assignment scores lower than an even one that pays for each setup once.
    floor = (1 + _THRIFT) * Load(bundles).seconds / shards
    for _ in range(_SPLITS_PER_SHARD * shards):
        longest = max(trial, key=lambda load: load.seconds)
        largest = _largest_divisible(longest.bundles)
        if not largest and len(longest.bundles) > 1:
            largest = _largest_divisible(bundles)
        if not largest or _score(best) * _WORTHWHILE <= floor:
            break
        bundles = _with_split(bundles, largest, prices)
        trial = _assign(bundles, shards)
        if _score(trial) < _WORTHWHILE * _score(best):
            best = trial = _exchanged(trial)
    return best


def _assign(bundles: list[Bundle], shards: int) -> list[Load]:
    """Longest first, each to the shard that would finish it soonest."""
    loads = [Load() for _ in range(shards)]
    for bundle in sorted(bundles, key=lambda bundle: bundle.alone, reverse=True):
        ends = [(round(load.seconds_with(bundle), 9), len(load.bundles)) for load in loads]
        loads[ends.index(min(ends))].add(bundle)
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
    if len(longer.bundles) < 2 or len(longer.bundles) * len(shorter.bundles) > _MAX_PAIRS:
        return None
    gives = [shorter.seconds_with(bundle) - shorter.seconds for bundle in longer.bundles]
    takes = [*(longer.seconds_with(bundle) - longer.seconds for bundle in shorter.bundles), 0]
    half = (longer.seconds - shorter.seconds) / 2
    misses = [abs(give - take - half) for give in gives for take in takes]
    out, back = divmod(misses.index(min(misses)), len(takes))
    ours, theirs = longer.bundles, shorter.bundles
    one = Load([*ours[:out], *ours[out + 1 :], *theirs[back : back + 1]])
    other = Load([*theirs[:back], *theirs[back + 1 :], ours[out]])
    is_sooner = max(one.seconds, other.seconds) < longer.seconds - 1e-9
    return (one, other) if is_sooner and _score([one, other]) < _score([longer, shorter]) else None


def _score(loads: list[Load]) -> float:
    seconds = [load.seconds for load in loads]
    return max(seconds) + _THRIFT * sum(seconds) / len(seconds)


def _largest_divisible(bundles: list[Bundle]) -> Bundle | None:
    divisible = (bundle for bundle in bundles if len(bundle.units) > 1)
    return max(divisible, key=lambda bundle: bundle.alone, default=None)


def _with_split(bundles: list[Bundle], bundle: Bundle, prices: Prices) -> list[Bundle]:
    return [other for other in bundles if other is not bundle] + _split(bundle, prices)


def _split(bundle: Bundle, prices: Prices) -> list[Bundle]:
    """Along the costliest setup that only some of its units need, or else into halves by time."""
    units = bundle.units
    users = Counter(key for unit in units for key in unit.shared)
    partial = [key for key in bundle.shared if users[key] < len(units)]
    costliest = max(partial, key=prices.__getitem__, default=None)
    if costliest and prices[costliest] > 0.05 * bundle.alone:
        return _bundled(units, prices, lambda unit: costliest in unit.shared)
    sums = list(itertools.accumulate(unit.seconds for unit in units))
    cuts = range(1, len(units))
    cut = min(cuts, key=lambda at: (abs(2 * sums[at - 1] - sums[-1]), abs(2 * at - len(units))))
    return [Bundle(units[:cut], prices), Bundle(units[cut:], prices)]
