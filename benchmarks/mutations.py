"""Draws seeded mutants from the lines that a suite runs and the data that it opens."""

import ast
import copy
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

Users = dict[str, dict[str, list[str]]]  # as plugins/lines_used.py writes them
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class Mutant(NamedTuple):
    kind: str  # body, module or data
    how: str
    path: str
    start: int  # The bytes from here to `end` become `text`. If that is None, the file is deleted.
    end: int
    text: str | None
    users: list[str]  # the test files that use what it changes

    def applied_to(self, old: bytes) -> bytes:
        return old[: self.start] + self.text.encode() + old[self.end :]


def draw(folder: Path, users: Users, data: list[str], counts: dict[str, int]) -> list[Mutant]:
    """Each way to mutate is as likely as the others of its kind, and so is each place for it."""
    chance = random.Random(21)
    found = [mutant for path in data for mutant in _of_data(folder, path, users, chance)]
    for path in sorted(users):
        if path.endswith(".py") and "tests/" not in path and not path.endswith("conftest.py"):
            found += _Module(folder, path, users[path]).mutants()
    drawn = []
    for kind, count in counts.items():
        ways = defaultdict(list)
        for mutant in found:
            if mutant.kind == kind:
                ways[mutant.how].append(mutant)
        for _ in range(count):
            places = chance.choice([places for places in ways.values() if places])
            drawn.append(places.pop(chance.randrange(len(places))))
    chance.shuffle(drawn)
    return drawn


def _of_data(folder: Path, path: str, users: Users, chance: random.Random) -> Iterator[Mutant]:
    size, readers = (folder / path).stat().st_size, users.get(path, {}).get("0", [])
    yield Mutant("data", "deleted", path, 0, 0, None, readers)
    for at in chance.sample(range(size), 5):
        yield Mutant("data", "cut short", path, at, size, "", readers)
        yield Mutant("data", "a byte changed", path, at, at + 1, "\x01", readers)


class _Module:
    def __init__(self, folder: Path, path: str, lines: dict[str, list[str]]) -> None:
        self._path, self._lines = path, lines
        self._source = (folder / path).read_bytes()
        self._starts = [0]
        for line in self._source.splitlines(keepends=True):
            self._starts.append(self._starts[-1] + len(line))
        self._names: dict[str, set[str]] = defaultdict(set)  # who runs a line with that name in it

    def mutants(self) -> Iterator[Mutant]:
        outside = list(_outside_bodies(ast.parse(self._source)))
        for function in (node for node in outside if isinstance(node, FUNCTIONS)):
            inside = [node for statement in function.body for node in ast.walk(statement)]
            for node in inside:
                if name := getattr(node, "id", "") or getattr(node, "attr", ""):
                    self._names[name] |= self._users(node)
                if users := self._users(node):
                    yield from self._in_body(node, users)
            if users := set().union(*map(self._users, inside)):
                yield from self._in_signature(function, users)
        for node in outside:
            yield from self._at_module_level(node)

    def _users(self, node: ast.AST) -> set[str]:
        return set(self._lines.get(str(getattr(node, "lineno", -1)), ()))

    def _in_body(self, node: ast.AST, users: set[str]) -> Iterator[Mutant]:
        if isinstance(node, ast.If):
            negated = f"(not ({ast.unparse(node.test)}))"
            yield self._put("body", "a condition negated", node.test, negated, users)
        elif isinstance(node, ast.Return | ast.Assign) and node.value:
            if ast.unparse(node.value) != "None":
                how = "None returned" if isinstance(node, ast.Return) else "None assigned"
                yield self._put("body", how, node.value, "None", users)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult):
            other = copy.copy(node)
            other.op = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
            yield self._put("body", "another operator", node, f"({ast.unparse(other)})", users)

    def _in_signature(self, function: FUNCTIONS, users: set[str]) -> Iterator[Mutant]:
        for default in [*function.args.defaults, *function.args.kw_defaults]:
            if other := _other_constant(default):
                yield self._put("module", "another default", default, other, users)
        for decorator in function.decorator_list:
            yield self._put("module", "a decorator dropped", decorator, "(lambda f: f)", users)

    def _at_module_level(self, node: ast.AST) -> Iterator[Mutant]:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.asname or alias.name for alias in node.names]
            if users := set().union(*(self._names[name] for name in names)):
                yield self._put("module", "an import deleted", node, "pass", users)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if users := self._names[ast.unparse(target)]:
                other = _other_constant(node.value) or "None"
                yield self._put("module", "another value", node.value, other, users)

    def _put(self, kind: str, how: str, node: ast.AST, text: str, users: set[str]) -> Mutant:
        start = self._starts[node.lineno - 1] + node.col_offset
        end = self._starts[node.end_lineno - 1] + node.end_col_offset
        return Mutant(kind, how, self._path, start, end, text, sorted(users))


def _outside_bodies(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, FUNCTIONS):
        for child in ast.iter_child_nodes(node):
            yield from _outside_bodies(child)


def _other_constant(node: ast.AST | None) -> str:
    match node:
        case ast.Constant(value=bool() | None as value):
            return repr(not value)
        case ast.Constant(value=int() | float() as value):
            return repr(value + 1)
        case ast.Constant(value=str() as value):
            return repr(value + "X")
    return ""
