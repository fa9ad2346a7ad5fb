"""Turns the numbers that a test gives to `record_property` into metrics.

The plugin's reporter and the JUnit importer call it, and get `Measured` events.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from .events import Event, Measured, Problem

_MOST = 1000
_LONGEST_NAME = 200
_DIRECTION = re.compile(r"(?:^|, *)(higher|lower)(?: is better)?$", re.IGNORECASE)
_TIMES = ("ns", "us", "\u00b5s", "ms", "s", "min", "h")


def metrics_of(test: str, properties: Iterable[tuple[object, object]]) -> Iterator[Event]:
    given: dict[str, Any] = {
        str(label): value
        for label, value in properties
        if isinstance(value, numbers.Real) and not isinstance(value, bool)
    }
    if len(given) > _MOST:
        yield Problem("note", f"{test} recorded over {_MOST:,} metrics, and the rest are not kept")
    for label, value in list(given.items())[:_MOST]:
        if not abs(value) < 1e300:  # nor is NaN
            yield Problem("note", f"{test}: the metric {label} is not finite, and is not kept")
        elif not (0 < len(label) <= _LONGEST_NAME and label.isprintable()):
            message = f"{test}: a metric's name must be one line of 1 to {_LONGEST_NAME} characters"
            yield Problem("note", message)
        else:
            name, unit, better = _parse(label)
            yield Measured(test, name, float(value), unit, better)


def _parse(label: str) -> tuple[str, str, Literal["higher", "lower"] | None]:
    """`NAME`, `NAME (UNIT)`, `NAME (UNIT, higher is better)` or `NAME (lower is better)`."""
    found = re.fullmatch(r"(.+?) +\(([^()]*)\)", label)
    name, unit = (found[1], found[2].strip()) if found else (label, "")
    if stated := _DIRECTION.search(unit):
        return name, unit[: stated.start()], "higher" if stated[1].lower() == "higher" else "lower"
    return name, unit, "higher" if unit.endswith("/s") else "lower" if unit in _TIMES else None
