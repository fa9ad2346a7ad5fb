"""The cases of a test function, if nothing but its `parametrize` marks can make any.

An id is given only where literals fix it for every version of pytest.
"""

import ast
import re
import sys
from functools import cache
from itertools import product
from math import prod

from msgspec import Struct

from testyard.checks.source.modules import Decorator, Modules
from testyard.checks.source.outline import (
    STAR_IMPORT,
    UNPARSED,
    Function,
    Import,
    Scope,
    Value,
    dotted,
)

_MAX_CASES = 20_000

_MAKES_IDS = re.compile(r"pytest_generate_tests|pytest_make_parametrize_id|pytest_plugins|_nodeid")
_OWN_MARKS = ("parametrize", "skip", "skipif", "xfail", "filterwarnings", "usefixtures", "timeout")
_OWN_FIXTURES = re.compile(
    r"self|cls|request|cache|cap(fd|sys)(binary)?|caplog|capteesys|monkeypatch|pytestconfig"
    r"|doctest_namespace|record_property|recwarn|subtests|tmp(_path|dir)(_factory)?"
)
# Versions and settings of pytest differ in how they escape and shorten other text.
_PLAIN_TEXT = re.compile(r"[ -\[\]-~]{1,100}")
_CONTAINERS = (ast.List, ast.Tuple, ast.Dict, ast.Set)


class Cases(Struct, frozen=True):
    ids: list[str]  # none: the function is not parametrised
    may_grow: bool  # an installed plugin could act on its marks, and add a part to each id


class _Fixtures(Struct):
    """Those of one class or file."""

    is_open: bool = False  # a hook, or a fixture that is not in sight, may add parameters
    needs: dict[str, list[str]] = {}
    varied: set[str] = set()
    automatic: set[str] = set()


class CaseFinder:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._fixtures_of = cache(self._read_fixtures)

    def cases(self, function: Function, around: list[Scope]) -> Cases | None:
        """`around` holds its classes, innermost first, and then the file that pytest collects."""
        modules = self._modules
        inheritances = [modules.inheritance(scope) for scope in around]
        own = modules.decorators(function)
        own += [mark for scope in around for mark in modules.decorators(scope)]
        bases = [base for inheritance in inheritances for base in inheritance.scopes[1:]]
        inherited = [mark for base in bases for mark in modules.decorators(base)]
        marks = [*own, *inherited]
        if (
            any(inheritance.doubt or inheritance.is_unittest for inheritance in inheritances)
            or not all(mark.is_plain for mark in marks)
            or any(mark.mark == "parametrize" for mark in inherited)
        ):
            return None
        try:
            axes = [_Axis(mark, modules) for mark in own if mark.mark == "parametrize"]
        except _Inexact:
            return None
        if prod(len(axis.ids) for axis in axes) > _MAX_CASES:
            return None
        filled = {name for axis in axes for name in axis.names}
        wanted = {*function.arguments, *(name for mark in marks for name in _used_fixtures(mark))}
        scopes = [*around, *bases, *modules.conftests(around[-1].path.parent)]
        if self._may_vary(wanted, filled, list(map(self._fixtures_of, scopes))):
            return None
        ids = ["-".join(parts) for parts in product(*(axis.ids for axis in axes))] if axes else []
        foreign = any(mark.mark and mark.mark not in _OWN_MARKS for mark in marks)
        return Cases(ids, foreign or function.is_async)

    def _may_vary(self, wanted: set[str], filled: set[str], known: list[_Fixtures]) -> bool:
        if any(one.is_open for one in known):
            return True
        pending, seen = [*wanted, *(name for one in known for name in one.automatic)], set(filled)
        for name in pending:
            if name not in seen:
                seen.add(name)
                owners = [one for one in known if name in one.needs]
                is_known = owners or _OWN_FIXTURES.fullmatch(name)
                if not is_known or any(name in one.varied for one in owners):
                    return True
                pending += [need for one in owners for need in one.needs[name]]
        return False

    def _read_fixtures(self, scope: Scope) -> _Fixtures:
        found = _Fixtures(_is_open(scope))
        functions = {name: one for name, one in scope.members.items() if isinstance(one, Function)}
        for name, function in functions.items():
            for one in self._modules.decorators(function):
                keywords = {word.arg for word in one.call.keywords} if one.call else set()
                if not one.is_fixture:
                    found.is_open |= "autouse" in keywords
                    continue
                found.is_open |= bool(keywords & {"name", None})
                found.needs[name] = function.arguments
                if "params" in keywords:
                    found.varied.add(name)
                if "autouse" in keywords:
                    found.automatic.add(name)
        return found


def _is_open(scope: Scope) -> bool:
    if scope.doubt in (STAR_IMPORT, UNPARSED):
        return True
    if "pytest_generate_tests" in scope.members or _MAKES_IDS.search(scope.text):
        return True
    # What is imported and never used is there for pytest to find.
    return any(
        scope.module.text.count(name) == 1 + member.module.count(name)
        for name, member in scope.members.items()
        if isinstance(member, Import) and member.name
        if member.module.partition(".")[0] not in sys.stdlib_module_names
    )


def _used_fixtures(mark: Decorator) -> list[str]:
    args = mark.call.args if mark.call and mark.mark == "usefixtures" else []
    return [str(arg.value) if isinstance(arg, ast.Constant) else "" for arg in args]


class _Inexact(Exception):
    """The source does not fix the ids."""


class _Axis:
    """One `parametrize` mark."""

    def __init__(self, mark: Decorator, modules: Modules) -> None:
        self._modules = modules
        self._scope = mark.scope
        if not mark.call:
            raise _Inexact
        given: dict[str | None, ast.expr] = {one.arg: one.value for one in mark.call.keywords}
        given.update(zip(("argnames", "argvalues", "indirect"), mark.call.args, strict=False))
        if given.keys() - {"ids"} != {"argnames", "argvalues"}:
            raise _Inexact
        names = given["argnames"]
        if isinstance(names, ast.Constant):
            self.names = [name.strip() for name in _text(names).split(",")]
        else:
            self.names = list(map(_text, self._items(names)))
        self._is_bare = isinstance(names, ast.Constant) and len(self.names) == 1
        rows = self._items(given["argvalues"])
        labels = self._items(given["ids"]) if "ids" in given else [ast.Constant(None)] * len(rows)
        if not rows or len(labels) != len(rows) or not all(self.names):
            raise _Inexact
        self.ids = [self._id(row, labels[at], at) for at, row in enumerate(rows)]
        if len(set(self.ids)) < len(self.ids):  # versions number equal ids differently
            raise _Inexact

    def _items(self, expression: ast.expr) -> list[ast.expr]:
        match self._constant(expression):
            case ast.List(elts=items) | ast.Tuple(elts=items):
                if not any(isinstance(item, ast.Starred) for item in items):
                    return items
            case ast.Call(ast.Name(id="range"), [_] | [_, _] as args):
                ends = [arg.value if isinstance(arg, ast.Constant) else None for arg in args]
                small = [end for end in ends if isinstance(end, int) and end < _MAX_CASES]
                if small == ends:
                    return [ast.Constant(number) for number in range(*small)]
        raise _Inexact

    def _constant(self, expression: ast.expr) -> ast.expr:
        """A name of this file that is bound once and left alone stands for its value."""
        module = self._scope.module
        if not isinstance(expression, ast.Name) or expression.id in module.touched or module.doubt:
            return expression
        scope: Scope = self._scope if expression.id in self._scope.members else module
        member = scope.members.get(expression.id)
        return (member.expression if isinstance(member, Value) else None) or expression

    def _id(self, row: ast.expr, label: ast.expr, at: int) -> str:
        values = None
        if isinstance(row, ast.Call):
            if self._modules.resolve(dotted(row.func), self._scope) != "pytest.param":
                raise _Inexact
            keywords = {one.arg: one.value for one in row.keywords}
            if None in keywords:
                raise _Inexact
            values, label = row.args, keywords.get("id", label)
        elif not isinstance(row, (ast.Constant, ast.UnaryOp, ast.Attribute, *_CONTAINERS)):
            raise _Inexact  # it may be a pytest.param with an id of its own
        if not (isinstance(label, ast.Constant) and label.value is None):
            return _text(label)
        if values is None:
            values = [row] if self._is_bare else self._items(row)
        if len(values) != len(self.names):
            raise _Inexact
        return "-".join(
            f"{name}{at}" if isinstance(value, _CONTAINERS) else _text(value)
            for name, value in zip(self.names, values, strict=True)
        )


def _text(expression: ast.expr) -> str:
    match expression:
        case ast.Constant(value=str() | float() | None as value):
            text = str(value)
        case ast.Constant(value=int(number)) if number.bit_length() < 256:
            text = str(number)
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)):
            text = _text(ast.Constant(-number))
        case _:
            raise _Inexact
    if not _PLAIN_TEXT.fullmatch(text):
        raise _Inexact
    return text
