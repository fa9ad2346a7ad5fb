"""Forms the groups of a queue: tests that share their setup, longest first.

`selector` calls it in the first process that has collected. It goes by the engine's estimates, and
for a test that has never run, by the fixtures that it declares.
"""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..ids import file_of, narrowest_of
from ..masking import is_installed
from ..queue import Group
from .dependencies import joined
from .usage import must_run_alone

_COSTLY = 0.2  # seconds of setup, for which it pays to take a test out of its file
_LEAST_PIECE = 1.0
# An untimed fixture may load a model. Guess that it costs twice its tests, up to this many.
_MAX_FIXTURE_GUESS = 16


class Grouping:
    def __init__(self, estimates: Path, items: Mapping[str, pytest.Item]) -> None:
        """`items` holds the tests that are to run."""
        known = json.loads(estimates.read_bytes())
        self._prices: dict[str, float] = known["fixtures"]
        self._widths: dict[str, int] = known["widths"]
        self._usual_width: int = known["width"]
        self._items = items
        timed = {test: known["tests"][test] for test in items if test in known["tests"]}
        self._seconds = {test: seconds for test, (seconds, _) in timed.items()}
        self._seconds.update(_spread(known["entries"], items.keys() - timed.keys()))
        self._mean = sum(self._seconds.values()) / len(self._seconds) if self._seconds else 0
        self._fixtures = {test: fixtures for test, (_, fixtures) in timed.items()}
        self._declared = {t: _declared(item) for t, item in items.items() if t not in timed}

    def groups(
        self,
        units: Iterable[list[str]],
        processes: int,
        is_isolated: Callable[[str], object],
        first: set[str],
    ) -> list[Group]:
        """Those with a test that must go `first` lead."""
        setup_of = self._costliest_setups()
        found: dict[object, Group] = {}
        for unit in units:
            running = [test for test in unit if test in self._items]
            width, isolated = min(map(self._width, running)), any(map(is_isolated, running))
            is_apart = isolated or not first.isdisjoint(unit)
            key = unit[0] if is_apart else (setup_of[running[0]], width)
            if not (group := found.get(key)):
                group = found[key] = Group([], [], {}, width, isolated)
            group.units.append(unit)
            group.seconds.append(sum(self._seconds.get(test, self._mean) for test in running))
            for test in running:
                group.setups.update((k, self._prices[k]) for k in self._fixtures.get(test, ()))
        fair = sum(sum(g.seconds) + sum(g.setups.values()) for g in found.values()) / processes
        pieces = [piece for group in found.values() for piece in self._cut(group, fair)]
        return sorted(pieces, key=lambda g: (first.isdisjoint(g.units[0]), -self._length(g)))

    def _width(self, test: str) -> int:
        width = self._widths.get(test, self._usual_width)
        return 1 if width > 1 and must_run_alone(self._items[test]) else width

    def _costliest_setups(self) -> dict[str, object]:
        """For each test, what it is grouped by: a fixture that outlives its file, or the file."""
        files = defaultdict(set)
        for test, fixtures in (*self._fixtures.items(), *self._declared.items()):
            for fixture in fixtures:
                files[fixture].add(file_of(test))
        users = Counter(key for keys in self._fixtures.values() for key in keys)
        setups: dict[str, object] = {}
        for test, fixtures in self._fixtures.items():
            # What all tests need is set up by every process, and so sets none apart.
            partial = (key for key in fixtures if users[key] < len(self._fixtures))
            key = max(partial, key=self._prices.__getitem__, default="")
            is_wide = key and (len(files[key]) > 1 or key.endswith("]"))
            setups[test] = key if is_wide and self._prices[key] > _COSTLY else file_of(test)
        # An untimed fixture may cost nothing, so it keeps files together but parts none.
        count = len(set(map(file_of, self._items)))
        wide: dict[str, Counter[object]] = defaultdict(Counter)
        for test, declared in self._declared.items():
            wide[file_of(test)].update(one for one in declared if 1 < len(files[one]) < count)
        of_file = {file: max(some, key=some.__getitem__) for file, some in wide.items() if some}
        for test, declared in self._declared.items():
            # pytest itself takes such tests out of their files.
            case = next((one for one in declared if one[1] is None and one[2] is not None), None)
            setups[test] = case or of_file.get(file_of(test), file_of(test))
        return setups

    def _cut(self, group: Group, fair: float) -> list[Group]:
        """A group that would outlast the others is better begun by several processes at once."""
        work, setup = sum(group.seconds), max(group.setups.values(), default=0)
        count = min(
            math.ceil((work + setup) / fair) if fair else 1, work // max(setup, _LEAST_PIECE)
        )
        if count < 2:
            return [group]
        pieces: dict[float, Group] = {}
        before = 0.0
        for unit, seconds in zip(group.units, group.seconds):
            at = min(count - 1, (before + seconds / 2) * count // work)
            piece = pieces.setdefault(at, Group([], [], {}, group.width, group.isolated))
            piece.units.append(unit)
            piece.seconds.append(seconds)
            for test in unit:
                piece.setups.update((k, self._prices[k]) for k in self._fixtures.get(test, ()))
            before += seconds
        return list(pieces.values())

    def _length(self, group: Group) -> float:
        """In seconds, or in tests if none has been timed."""
        tests = [test for unit in group.units for test in unit]
        users = Counter(one for test in tests for one in self._declared.get(test, ()))
        # The wider a fixture's scope, the more it is likely to cost.
        guessed = sum(
            min(2 * count, _MAX_FIXTURE_GUESS) * (1 if node else 2)
            for (_, node, _), count in users.items()
        )
        if not self._mean:
            # One that can be parted for nothing need not start early, and keeps pytest's order.
            return len(tests) + guessed if guessed or len(tests) > len(group.units) else 0
        return sum(group.seconds) + sum(group.setups.values()) + guessed * self._mean


def units_of(tests: Sequence[str], ties: Iterable[Sequence[str]]) -> list[list[str]]:
    """The tests in their order, with those of each tie drawn together at its first."""
    position = {test: at for at, test in enumerate(tests)}
    present = ([test for test in tie if test in position] for tie in ties)
    tied = [sorted(unit, key=position.__getitem__) for unit in joined(present)]
    led, inside = {unit[0]: unit for unit in tied}, {test for unit in tied for test in unit}
    return [led.get(test) or [test] for test in tests if test in led or test not in inside]


def _spread(entries: Mapping[str, float], tests: Iterable[str]) -> Iterable[tuple[str, float]]:
    """Divides the plan's estimate for an entry among its tests."""
    members = defaultdict(list)
    for test in tests if entries else ():
        members[narrowest_of(test, entries)].append(test)
    return ((t, entries[e] / len(some)) for e, some in members.items() if e for t in some)


def _declared(item: pytest.Item) -> list[tuple[str, Any, int | None]]:
    """A shared fixture's name, class or module, and parameter, which tell its instances apart."""
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    indices = item.callspec.indices if hasattr(item, "callspec") else {}
    found = []
    for name, (*_, fixture) in definitions.items():
        if fixture.scope == "function" or _is_empty_class_setup(name, item):
            continue
        kind: Any = {"class": pytest.Class, "module": pytest.Module}.get(fixture.scope)
        node = item.getparent(kind) if kind else None
        file = getattr(getattr(fixture.func, "__code__", None), "co_filename", "")
        # A plugin's own session fixtures, such as `tmp_path_factory`, are cheap.
        if node or name in indices or not is_installed(file):
            found.append((name, node, indices.get(name)))
    return found


def _is_empty_class_setup(fixture: str, item: pytest.Item) -> bool:
    """pytest gives each class of unittest's a fixture, whether it has a `setUpClass` or not."""
    if not fixture.lstrip("_").startswith("unittest_setUpClass_fixture"):
        return False
    setup = getattr(getattr(item, "cls", None), "setUpClass", None)
    return getattr(setup, "__module__", "") == "unittest.case"
