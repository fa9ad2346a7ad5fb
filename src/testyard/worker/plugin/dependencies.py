"""Finds the tests that say they depend on others, for pytest-dependency, -depends and -order.

`selector` keeps such tests together, and `reporter` asks which test made another skip. Names are
resolved loosely, since a link too many only keeps two tests in one process.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from ..ids import file_of, scopes_of

_PLUGIN = "pytest_dependency"
_FOLDERS = re.compile(r"^[^:\[]*/")
_MARKS = {"dependency", "depends", "order"}


class Dependencies:
    def __init__(self, items: Mapping[str, pytest.Item], tests: Sequence[str]) -> None:
        """`items` holds all that pytest collected, and `tests` those that the stage runs."""
        self._items = items
        self.prerequisites: dict[str, list[str]] = defaultdict(list)  # each stands earlier
        # Where tests call `depends()` as they run: by file, the tests that such a call may name.
        self.nameable: dict[str, list[str]] = {}
        self.far_reaching: set[str] = set()  # those files whose calls may name any of `recorded`
        self.recorded: list[str] = []  # the tests whose results the plugin keeps
        self.groups: list[list[str]] = []
        marked = {test for test, item in items.items() if _is_marked(item)}
        config = next(iter(items.values())).config if items else None
        has_plugin = config and "ignore_unknown_dependency" in config.option
        marks_all = bool(config and has_plugin and config.getini("automark_dependency"))
        if marked or marks_all:
            self._link(tests, marked, marks_all)

    def _link(self, tests: Sequence[str], marked: set[str], marks_all: bool) -> None:
        position = {test: at for at, test in enumerate(tests)}
        links = [link for test in marked for link in self._links_of(test)]
        links = [link for link in links if link[0] in position and link[1] in position]
        for first, then in links:
            if position[first] < position[then]:
                self.prerequisites[then].append(first)
        by_file = defaultdict(list)
        for test in tests:
            by_file[file_of(test)].append(test)
        for file, own in by_file.items():
            if callers := _callers_of_depends([self._items[test] for test in own]):
                self.nameable[file] = [test for test in own if marks_all or test in marked]
                links += ((own[0], test) for test in own)
                self.far_reaching.update([file] if any(map(_reaches_out, callers)) else ())
        if ends := [by_file[file][-1] for file in sorted(self.far_reaching)]:
            earlier = tests[: max(map(position.__getitem__, ends))]
            self.recorded = [test for test in earlier if marks_all or test in marked]
            links += ((ends[0], test) for test in (*ends, *self.recorded))
        self.groups = joined(links)

    def _links_of(self, test: str) -> Iterator[tuple[str, str]]:
        """Each test that must come first, with the one that follows it."""
        for mark in self._items[test].iter_markers():
            keys = mark.kwargs if mark.name in _MARKS else {}
            is_local = mark.name == "dependency" and keys.get("scope") in (None, "module", "class")
            for name in _names(keys.get("depends"), keys.get("on"), keys.get("after")):
                yield from ((other, test) for other in self._named(name, test, is_local))
            for name in _names(keys.get("before")):
                yield from ((test, other) for other in self._named(name, test, is_local))

    def _named(self, name: str, asker: str, is_local: bool = False) -> list[str]:
        """With `is_local` only those in the asker's file, and else those if it has any."""
        found = self._by_name.get(name) or self._by_name.get(_FOLDERS.sub("", name), {})
        near = found.get(file_of(asker), [])
        if is_local or (near and name not in self._given_names and ".py" not in name):
            return near
        return [test for tests in found.values() for test in tests]

    @cached_property
    def _given_names(self) -> dict[str, list[str]]:
        given = defaultdict(list)
        for test, item in self._items.items():
            for mark in item.iter_markers():
                for name in _names(mark.kwargs.get("name") if mark.name in _MARKS else None):
                    given[name].append(test)
        return given

    @cached_property
    def _by_name(self) -> dict[str, dict[str, list[str]]]:
        """By name and file. A test goes by each end of its id, and of those that hold it."""
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, tests in self._given_names.items():
            for test in tests:
                found[name][file_of(test)].append(test)
        for test, item in self._items.items():
            file = file_of(item.nodeid)
            for scope in (one for one in scopes_of(item.nodeid) if one.startswith(file)):
                parts = [file.rpartition("/")[2], *scope[len(file) :].split("::")[1:]]
                for at in range(len(parts)):
                    found["::".join(parts[at:])][file_of(test)].append(test)
        return found

    def blocker(self, item: pytest.Item, reason: str, outcomes: Mapping[str, str]) -> str:
        """The test for want of which a plugin skipped this one, if under pytest it comes first.

        `outcomes` are those of this process.
        """
        who, found, names = reason.partition(" depends on ")
        if not found or who not in (item.name, item.nodeid):
            return ""
        test, position = self._ids[item], self._position
        for name in dict.fromkeys([names, *names.split(", ")]):
            for other in self._named(name, test):
                if position[other] < position[test] and outcomes.get(other) != "passed":
                    return other
        return ""

    def stranger(self, item: pytest.Item, reason: str) -> str:
        """The name for want of which a plugin skipped the test, if no collected test has it."""
        who, found, names = reason.partition(" depends on ")
        is_dependency = found and who in (item.name, item.nodeid)
        tests = (self._named(name, self._ids[item]) for name in (names, *names.split(", ")))
        return names if is_dependency and not any(tests) else ""

    @cached_property
    def _ids(self) -> dict[pytest.Item, str]:
        return {item: test for test, item in self._items.items()}

    @cached_property
    def _position(self) -> dict[str, int]:
        return {test: at for at, test in enumerate(self._items)}


def joined(ties: Iterable[Sequence[str]]) -> list[list[str]]:
    """The groups that arise when ties with a test in common are made one."""
    group_of: dict[str, list[str]] = {}
    for link in (pair for tie in ties for pair in zip(tie, tie[1:])):
        small, large = sorted((group_of.setdefault(test, [test]) for test in link), key=len)
        if small is not large:
            large += small
            group_of.update(dict.fromkeys(small, large))
    groups = {id(group): group for group in group_of.values() if len(group) > 1}
    return sorted(map(sorted, groups.values()))


def _is_marked(item: pytest.Item) -> bool:
    node: Any = item
    while node is not None:
        if node.own_markers and any(mark.name in _MARKS for mark in node.own_markers):
            return True
        node = node.parent
    return False


def _names(*values: object) -> Iterator[str]:
    for value in values:
        names = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
        yield from (name for name in names if isinstance(name, str))


def _callers_of_depends(items: list[pytest.Item]) -> list[str]:
    """Of the file of these tests and those of their fixtures, the ones that import the function."""
    functions: list[object] = []
    for item in items:
        fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
        functions += (one[-1].func for one in fixtures.values() if one)
    spaces = {id(one): one for one in (getattr(f, "__globals__", {}) for f in functions)}
    module = getattr(items[0], "module", None)
    return [
        space.get("__file__", "")
        for space in (*spaces.values(), vars(module) if isinstance(module, ModuleType) else {})
        if _PLUGIN in space or getattr(space.get("depends"), "__module__", "") == _PLUGIN
    ]


@cache
def _reaches_out(file: str) -> bool:
    """Whether a call in it gives a scope that may hold other files."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        scopes = [
            getattr(scope, "value", None)
            for call in ast.walk(ast.parse(Path(file).read_bytes()))
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("depends")
            for scope in (*call.args[2:], *(k.value for k in call.keywords if k.arg == "scope"))
        ]
        return any(scope not in ("module", "class") for scope in scopes)
    return True
