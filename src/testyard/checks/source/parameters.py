"""The ids of `parametrize`, where literals fix them for every version of pytest."""

import ast
import re
from collections.abc import Sequence
from itertools import product
from math import prod

from testyard.checks.source.modules import Decorator, Modules
from testyard.checks.source.outline import Scope, Value, dotted

MAX_CASES = 20_000
# Versions and settings of pytest differ in how they escape and shorten other text.
_PLAIN_TEXT = re.compile(r"[ -\[\]-~]{1,100}")
_CONTAINERS = (ast.List, ast.Tuple, ast.Dict, ast.Set)


class _Inexact(Exception):
    pass


def parametrized(marks: Sequence[Decorator], modules: Modules) -> tuple[set[str], list[str]] | None:
    """The arguments that the marks fill, and the text between the brackets of each case."""
    try:
        axes = [_Axis(mark, modules) for mark in marks]
    except _Inexact:
        return None
    if prod(len(axis.ids) for axis in axes) > MAX_CASES:
        return None
    cases = ["-".join(parts) for parts in product(*(axis.ids for axis in axes))] if axes else []
    return {name for axis in axes for name in axis.names}, cases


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
                small = [end for end in ends if isinstance(end, int) and end < MAX_CASES]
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
