"""What a set of units costs when one shard runs it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from testyard.core.planning.costs import Unit

Prices = Mapping[str, float]


class Group:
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

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        self.groups: list[Group] = []
        self.seconds = 0.0
        self._paid: set[str] = set()
        for group in groups:
            self.add(group)

    @property
    def units(self) -> list[Unit]:
        return [unit for group in self.groups for unit in group.units]

    def seconds_with(self, group: Group) -> float:
        seconds = self.seconds + group.seconds
        for key, price in group.shared.items():
            if key not in self._paid:
                seconds += price
        return seconds

    def add(self, group: Group) -> None:
        self.seconds = self.seconds_with(group)
        self._paid.update(group.shared)
        self.groups.append(group)


def grouped(units: Iterable[Unit], prices: Prices, key: Callable[[Unit], Hashable]) -> list[Group]:
    groups = defaultdict(list)
    for unit in units:
        groups[key(unit)].append(unit)
    return [Group(members, prices) for members in groups.values()]


def common_setup(groups: Sequence[Group]) -> dict[str, float]:
    """What each of the groups needs, and so any shard that runs some of them."""
    first, *others = (group.shared for group in groups)
    return {key: price for key, price in first.items() if all(key in one for one in others)}
