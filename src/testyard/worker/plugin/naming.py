"""Test ids: pytest's node ids, relative to the stage's root wherever pytest puts its own."""

from __future__ import annotations

import os
from collections.abc import Iterable

import pytest

from ..task import Task


class Namer:
    def __init__(self, task: Task, root: str) -> None:
        self.root = os.path.realpath(os.path.join(task.tree, root))
        # A parameter may hold the path of the private copy, which each attempt has elsewhere.
        self._copy = os.path.realpath(task.attempt.copy), task.original or "."
        self._files: dict[os.PathLike[str], str] = {}

    def file(self, path: os.PathLike[str]) -> str:
        if path not in self._files:
            self._files[path] = _as_text(os.path.relpath(path, self.root))
        return self._files[path]

    def node(self, node: pytest.Item | pytest.Collector) -> str:
        _, separator, names = node.nodeid.partition("::")
        return self.file(node.path) + separator + _as_text(names.replace(*self._copy))

    def items(self, items: Iterable[pytest.Item]) -> dict[str, pytest.Item]:
        """Each test once, under an id of its own: pytest can give two tests the same one."""
        named: dict[str, pytest.Item] = {}
        for item in items:
            test = base = self.node(item)
            copies = 1
            while test in named and not _is_same_test(named[test], item):
                copies += 1
                test = f"{base}[#{copies}]"
            named.setdefault(test, item)
        return named


def _is_same_test(one: pytest.Item, other: pytest.Item) -> bool:
    """Overlapping paths make pytest collect a function twice."""
    if not (isinstance(one, pytest.Function) and isinstance(other, pytest.Function)):
        return one is other
    indices = [item.callspec.indices if hasattr(item, "callspec") else {} for item in (one, other)]
    return one.function is other.function and indices[0] == indices[1]


def _as_text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
