"""Follows names from file to file, within the repository."""

import ast
import sys
from functools import cache
from pathlib import Path

from msgspec import Struct

from testyard.checks.source.outline import (
    GENERATED,
    Function,
    Import,
    Member,
    Scope,
    Value,
    dotted,
    read_outline,
)

_FOREIGN_BASE = "the class inherits from one whose source was not found"
_MAX_HOPS = 16  # aliases and imports can form a cycle
_PLAIN_BASES = ("object", "abc.ABC", "typing.Generic", "typing.Protocol")
_PLAIN_DECORATORS = ("staticmethod", "classmethod", "abc.", "unittest.skip", "unittest.expected")

Target = Function | Value | Scope | str  # text: the dotted name of something from elsewhere


class Decorator(Struct, frozen=True):
    name: str  # in full, as in pytest.mark.skip; empty if unknown
    call: ast.Call | None
    scope: Scope  # where the call's arguments are looked up

    @property
    def mark(self) -> str:
        return self.name.removeprefix("pytest.mark.") if "pytest.mark." in self.name else ""

    @property
    def is_fixture(self) -> bool:
        return self.name.endswith(".fixture")

    @property
    def is_plain(self) -> bool:
        """Whether it is known to add no test and to rename none."""
        return bool(self.mark) or self.is_fixture or self.name.startswith(_PLAIN_DECORATORS)


class Inheritance(Struct):
    """A class with its bases, or a module alone."""

    scopes: list[Scope]
    doubt: str = ""
    is_unittest: bool = False
    members: dict[str, Member] = {}
    owners: dict[str, Scope] = {}


class Modules:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.outline = cache(read_outline)
        self.conftests = cache(self._conftests)
        self._find = cache(self._file_of)
        self._inheritances: dict[Scope, Inheritance] = {}

    def folders_above(self, folder: Path) -> list[Path]:
        return [one for one in (folder, *folder.parents) if one.is_relative_to(self.top)]

    def _conftests(self, folder: Path) -> list[Scope]:
        paths = (one / "conftest.py" for one in self.folders_above(folder))
        return [self.outline(path) for path in paths if path.is_file()]

    def resolve(self, names: list[str], scope: Scope, hops: int = 0) -> Target:
        """What a dotted name stands for in a scope."""
        if not names or hops > _MAX_HOPS:
            return ""
        head, *rest = names
        owner = scope if head in scope.members else scope.module
        member = owner.members.get(head)
        if member is None:
            return ".".join(names)
        if isinstance(member, Import):
            return self._imported(member, rest, owner, hops + 1)
        if isinstance(member, Value) and member.expression and (alias := dotted(member.expression)):
            return self.resolve([*alias, *rest], owner, hops + 1)
        if rest and isinstance(member, Scope) and rest[0] in member.members:
            return self.resolve(rest, member, hops + 1)
        return "" if rest else member

    def _imported(self, member: Import, rest: list[str], scope: Scope, hops: int) -> Target:
        module = member.module.lstrip(".")
        dots = member.module.removesuffix(module)
        names = [*filter(None, (*module.split("."), member.name)), *rest]
        if dots or names[0] not in (*sys.stdlib_module_names, "pytest"):
            for end in reversed(range(len(names))):
                path = self._find(scope.path.parent, dots + ".".join(names[:end]))
                if path and names[end] in self.outline(path).members:
                    return self.resolve(names[end:], self.outline(path), hops)
        return dots + ".".join(names)

    def _file_of(self, folder: Path, module: str) -> Path | None:
        name = module.lstrip(".")
        above = self.folders_above(folder)
        if level := len(module) - len(name):
            starts = above[level - 1 : level]
        else:  # no package is on the import path itself
            starts = [one for one in above if name and not (one / "__init__.py").exists()]
        stem = name.replace(".", "/") or "."
        files = (s / file for s in starts for file in (f"{stem}/__init__.py", f"{stem}.py"))
        return next(filter(Path.is_file, files), None)

    def decorator(self, expression: ast.expr, scope: Scope, hops: int = 0) -> Decorator:
        call = expression if isinstance(expression, ast.Call) else None
        target = self.resolve(dotted(call.func if call else expression), scope)
        if isinstance(target, Value) and target.expression and not call and hops < _MAX_HOPS:
            return self.decorator(target.expression, target.scope, hops + 1)
        return Decorator(target if isinstance(target, str) else "", call, scope)

    def decorators(self, member: Function | Scope) -> list[Decorator]:
        """In the order in which pytest applies them, with those of `pytestmark`."""
        if isinstance(member, Function):
            return [self.decorator(one, member.scope) for one in reversed(member.decorators)]
        found = []
        if marks := member.members.get("pytestmark"):
            value = (marks.expression if isinstance(marks, Value) else None) or ast.Constant(None)
            each = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
            found = [self.decorator(one, member) for one in each]
        outer = member.parent or member
        return found + [self.decorator(one, outer) for one in reversed(member.decorators)]

    def inheritance(self, scope: Scope) -> Inheritance:
        if scope in self._inheritances:
            return self._inheritances[scope]
        found = self._inheritances[scope] = Inheritance([scope], scope.doubt or scope.module.doubt)
        if outer := scope.parent:
            names = {name for name, member in outer.members.items() if member is scope}
            decorators = (self.decorator(one, outer) for one in scope.decorators)
            if names & scope.module.touched or not all(one.is_plain for one in decorators):
                found.doubt = found.doubt or GENERATED
            for base in scope.bases:
                name = dotted(base.value if isinstance(base, ast.Subscript) else base)
                self._inherit(found, self.resolve(name, outer))
        for one in reversed(found.scopes):
            found.members |= one.members
            found.owners |= dict.fromkeys(one.members, one)
        return found

    def _inherit(self, heir: Inheritance, base: Target) -> None:
        if isinstance(base, Scope):
            inherited = self.inheritance(base)
            # A shared base comes after all its heirs.
            heir.scopes = [s for s in heir.scopes if s not in inherited.scopes] + inherited.scopes
            heir.doubt = heir.doubt or inherited.doubt
            heir.is_unittest |= inherited.is_unittest
        elif isinstance(base, str) and base.startswith("unittest.") and base.endswith("TestCase"):
            heir.is_unittest = True
        elif base not in _PLAIN_BASES:
            heir.doubt = heir.doubt or _FOREIGN_BASE
