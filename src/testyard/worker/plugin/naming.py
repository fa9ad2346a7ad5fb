"""Makes test ids: pytest's node ids, relative to the stage's root and free of secrets.

`session` makes one namer, which the other plugins share. `masking` finds the secrets.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Union

import pytest

from ..ids import nodes_of
from ..job import Suite
from ..masking import Aliases, SecretMatch, Secrets, alias_of, conftests_above
from ..task import Task

Node = Union[pytest.Item, pytest.Collector]


class ItemNamer:
    def __init__(self, task: Task, suite: Suite, secrets: Secrets) -> None:
        self.root = os.path.realpath(os.path.join(task.job.tree, suite.root))
        # A parameter may hold the path of the private copy, which each attempt has elsewhere.
        self._copy = os.path.realpath(task.attempt.copy), task.job.original or "."
        self._files: dict[os.PathLike[str], str] = {}
        self._aliases = Aliases(secrets)
        self.mask = self._aliases.mask
        # Lists and waivers have made these public, and must go on matching them.
        written = (*suite.scopes, *(mark.scope for mark in suite.marks)) if self.mask else ()
        self._ids = {one: one for one in written}  # by the id that pytest gave
        self._taken: set[str] = set()
        self._patterns = [pattern.encode() for pattern in suite.unfit]
        self._sources: dict[tuple[Path, Path], bytes] = {}

    def file(self, path: os.PathLike[str]) -> str:
        if path not in self._files:
            self._files[path] = _as_text(os.path.relpath(path, self.root))
        return self._files[path]

    def node(self, node: Node) -> str:
        test = self._unmasked(node)
        if self.mask and test not in self._ids:
            self.meet([node])
        return self._ids.get(test, test)

    def _unmasked(self, node: Node) -> str:
        _, separator, names = node.nodeid.partition("::")
        return self.file(node.path) + separator + _as_text(names.replace(*self._copy))

    def meet(self, siblings: Iterable[Node]) -> None:
        """Names them before any plugin shuffles or deselects, so that each process does alike."""
        new = []
        for node in siblings if self.mask else ():
            if (test := self._unmasked(node)) in self._ids:
                self._taken.add(self._ids[test])
                continue
            parents = (one for one in nodes_of(test)[1:] if test.startswith("::", len(one)))
            parent = next((one for one in parents if one in self._ids or "::" not in one), test)
            own = test[len(parent) :]
            new.append((self._find(own, node), test, self._ids.get(parent, parent), own))
        for found, test, parent, own in sorted(new, key=lambda one: one[0]):
            if test not in self._ids:
                self._ids[test] = self._claim(parent, own, found)

    def _claim(self, parent: str, own: str, found: list[SecretMatch]) -> str:
        test = parent + alias_of(own, found, lambda alias: parent + alias in self._taken)
        self._taken.add(test)
        return test

    def properties(self, item: pytest.Item) -> list[tuple[str, object]]:
        """What a test has recorded, under names that hold no secret, and without one as a value."""
        recorded = item.user_properties
        given = [(str(name), to) for name, to in recorded if not self._aliases.is_secret_number(to)]
        found = {name: self._find(name, item) for name in dict(given) if self.mask}
        names: dict[str, str] = {}
        for name in sorted(found, key=found.__getitem__):
            names[name] = alias_of(name, found[name], lambda alias: alias in names.values())
        return [(names.get(name, name), value) for name, value in given]

    def holds_secret(self, text: str, node: Node) -> bool:
        return bool(self.mask and self._find(text, node))

    def _find(self, text: str, node: Node) -> list[SecretMatch]:
        return self._aliases.find(text, lambda: self._source_of(node))

    def _source_of(self, node: Node) -> bytes:
        """Its file, the one that it inherits its function from, and the conftests above it."""
        code = getattr(getattr(node, "function", None), "__code__", None)
        files = node.path, Path(code.co_filename) if code else node.path
        if files not in self._sources:
            texts = (*self._patterns, self.file(node.path).encode())
            read = (*files, *conftests_above(node.path, self.root))
            self._sources[files] = self._aliases.public(texts, read)
        return self._sources[files]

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
