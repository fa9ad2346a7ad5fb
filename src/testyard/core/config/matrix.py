"""Reads a stage's `matrix`, and fills a cell's values in for `{matrix.NAME}`.

`stages` makes one stage of each cell. Everything after the config sees ordinary stages, which only
remember their values.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, structs

from testyard.core.config.files import Setting, convert
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.worker.job import PYTHON_VERSION

Cell = dict[str, str]  # a value for each axis

MAX_CELLS = 1000
_EXCLUDE = "exclude"
_PLACEHOLDER = re.compile(r"\{matrix\.([^{}\s]*)\}")
_FOREIGN = re.compile(r"(?:\$\{+|\{\{)\s*matrix\.([\w-]+)\s*\}+")
_LIKE_PYTHON = re.compile(r"py(thon)?[-_]?(ver(sion)?)?s?", re.IGNORECASE)
_NOT_FILLED = ("name", "shard_names", "lists", "extends", "todo")


class Matrix(Struct, frozen=True):
    """No dict, so that a later layer replaces it whole, together with its exclusions."""

    cells: tuple[Cell, ...] = ({},)


def read_matrix(setting: Setting) -> Matrix:
    source = setting.source
    axes = {
        name: _axis(name, values, source)
        for name, values in setting.value.items()
        if name != _EXCLUDE
    }
    if (size := math.prod(map(len, axes.values()))) > MAX_CELLS:
        message = f"the matrix has {size:,} cells"
        raise UsageError(message, f"Keep it to {MAX_CELLS:,}, or make it several stages.", source)
    cells = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    exclusions = list(_exclusions(setting.value.get(_EXCLUDE, []), axes, source))
    kept = [cell for cell in cells if not any(one.items() <= cell.items() for one in exclusions)]
    if not kept:
        raise UsageError("exclude leaves no cell of the matrix", "Exclude less.", source)
    return Matrix(tuple(kept))


def _axis(name: str, values: Any, source: Source) -> list[str]:
    if name == "include":
        fix = "Add a second [[stage]] of the same name, with a matrix of the further cells."
        raise UsageError("a matrix has no include", fix, source)
    if not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name an axis", "Use letters, digits, _ and -.", source)
    if not isinstance(values, list) or not values:
        fix = f'Write {name} = ["a", "b"].'
        raise UsageError(f"the axis {name} must be a list of one value or more", fix, source)
    texts: dict[str, None] = {}
    for text in (_text(name, value, source) for value in values):
        if text in texts:
            raise UsageError(f"the axis {name} has {text!r} twice", "Remove one.", source)
        if name == "python" and not PYTHON_VERSION.fullmatch(text):
            fix = 'The axis python picks the interpreter. Write "3.12", "3.13t" or "pypy3.11".'
            raise UsageError(f"{text!r} is no version of Python", fix, source)
        texts[text] = None
    return list(texts)


def _text(axis: str, value: Any, source: Source) -> str:
    if isinstance(value, float):
        fix = 'Put it in quotes, as in "3.10", which TOML would otherwise read as 3.1.'
        raise UsageError(f"the axis {axis} has the number {value}", fix, source)
    if not isinstance(value, str | int):
        fix = "Give text, a whole number, true or false."
        raise UsageError(f"the axis {axis} has a value that cannot be part of a name", fix, source)
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    if not text.strip() or not text.isprintable() or _PLACEHOLDER.search(text):
        fix = "A value is part of its stage's name, so write it out, on one line."
        raise UsageError(f"the axis {axis} cannot have the value {text!r}", fix, source)
    return text


def _exclusions(tables: Any, axes: dict[str, list[str]], source: Source) -> Iterator[Cell]:
    if not isinstance(tables, list) or not all(isinstance(one, dict) and one for one in tables):
        fix = 'Write exclude = [{ python = "3.11", torch = "2.9.0" }].'
        raise UsageError("exclude must be a list of tables that name values", fix, source)
    for table in tables:
        exclusion = {axis: _text(axis, value, source) for axis, value in table.items()}
        for axis, value in exclusion.items():
            if axis not in axes:
                raise UsageError(f"exclude names no axis {axis!r}", suggest(axis, axes), source)
            if value not in axes[axis]:
                fix = f"Its values are: {', '.join(axes[axis])}."
                raise UsageError(f"exclude matches nothing: {axis} is never {value!r}", fix, source)
        yield exclusion


def check_axes_have_effect(settings: dict[str, Setting]) -> None:
    """Cells that are named for two versions must not both test the same one."""
    matrix = settings["matrix"]
    named = set(_PLACEHOLDER.findall(repr([one.value for one in settings.values()])))
    for axis in (one for one in matrix.value.cells[0] if one not in {*named, "python"}):
        message = f"the axis {axis} changes nothing, so its cells would all test the same"
        if _LIKE_PYTHON.fullmatch(axis) and "python" not in matrix.value.cells[0]:
            raise UsageError(message, "Name it python, to pick the interpreter.", matrix.source)
        values = {cell[axis] for cell in matrix.value.cells}
        are_versions = len(values) > 1 and any(re.search(r"\d\.\d", one) for one in values)
        if are_versions and not settings.keys() & {"list", "needs"}:  # which may go by the axis
            fix = f'Use it in a key, as in packages = ["{axis}=={{matrix.{axis}}}"].'
            raise UsageError(message, fix, matrix.source)


def awaits_cell(setting: Setting, kind: Any) -> bool:
    """Whether its type can be checked only once it is filled in, as that of a number."""
    is_table = getattr(kind, "__origin__", None) is dict
    return not is_table and isinstance(setting.value, str) and "{matrix." in setting.value


def filled(key: str, setting: Setting, kind: Any, cell: Cell) -> Setting:
    """The setting as it is in that cell."""

    def value_of(found: re.Match[str]) -> str:
        if key in _NOT_FILLED:
            fix = "Remove it. A cell's name gets the values by itself."
            raise UsageError(f"{key} cannot hold {found[0]}", fix, setting.source)
        if found[1] not in cell:
            fix = suggest(found[1], cell, f'Add matrix = {{ {found[1]} = ["a", "b"] }}.')
            message = f"{key} holds {found[0]}, but the stage has no such axis"
            raise UsageError(message, fix, setting.source)
        return cell[found[1]]

    def fill(value: Any) -> Any:
        if isinstance(value, dict):
            return {fill(name): fill(one) for name, one in value.items()}
        if isinstance(value, tuple):
            return tuple(map(fill, value))
        if not isinstance(value, str) or "matrix." not in value:
            return value
        if (foreign := _FOREIGN.search(value)) and foreign[1] in cell:
            fix = f"Write {{matrix.{foreign[1]}}}."
            raise UsageError(f"{key} holds {foreign[0]}", fix, setting.source)
        return _PLACEHOLDER.sub(value_of, value)

    value = fill(setting.value)
    if awaits_cell(setting, kind):
        value = _typed(key, value, kind, setting.source)
    return structs.replace(setting, value=value)


def _typed(key: str, text: str, kind: Any, source: Source) -> Any:
    if re.fullmatch(r"0|[1-9][0-9]{0,9}|true|false", text):
        with contextlib.suppress(UsageError):
            return convert(key, text, kind, source)
        return convert(key, msgspec.json.decode(text), kind, source)
    return convert(key, text, kind, source)
