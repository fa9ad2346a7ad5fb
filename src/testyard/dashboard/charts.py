"""The geometry of a chart over commits. Positions are percentages, so that any width will do."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from testyard.dashboard.rendering import quantity

_DURATIONS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600)
_LABELS = 5


class Dot(Struct, frozen=True):
    slot: int  # its place among the commits
    value: float | None  # None for a result that measured nothing
    state: str
    text: str
    href: str | None


class Mark(Struct, frozen=True):
    """Something that happened between two slots."""

    after: int
    until: int
    text: str
    href: str | None = None


class Chart(Struct, frozen=True):
    dots: list[tuple[float, float, Dot]]
    line: str  # in a square of 100
    levels: list[tuple[float, str]]
    labels: list[tuple[float, str]]
    marks: list[tuple[float, float, Mark]]  # with their left edges and widths


def round_step(least: float, unit: str) -> float:
    """The smallest round number of the unit that is at least so large."""
    if unit == "s" and 1 <= least <= _DURATIONS[-1]:
        return next(one for one in _DURATIONS if one >= least)
    if unit == "B":
        return float(2 ** math.ceil(math.log2(least)))
    power = 10.0 ** math.floor(math.log10(least))
    return next(one * power for one in (1, 2, 5, 10, 20) if one * power >= least)


def chart(
    dots: Sequence[Dot], slots: Sequence[str], unit: str, marks: Iterable[Mark] = ()
) -> Chart:
    """The scale takes in zero, so that noise does not look like a step."""
    values = [0, *(dot.value for dot in dots if dot.value is not None)]
    step = round_step(max(max(values) / 3 - min(values) / 3, 1e-9 if any(values) else 1), unit)
    low = math.floor(min(values) / step)
    high = max(math.ceil(max(values) / step), low + 1)

    def x(slot: int) -> float:
        return round(100 * (slot + 0.5) / len(slots), 2)

    def y(value: float) -> float:
        return round(100 * (high - value / step) / (high - low), 2)

    placed = [(x(dot.slot), y(dot.value or 0), dot) for dot in dots]
    every = math.ceil(len(slots) / _LABELS)
    return Chart(
        dots=placed,
        line=" ".join(f"{a},{b}" for a, b, dot in placed if dot.state in ("passed", "flaky")),
        levels=[(y(n * step), tick(n * step, unit)) for n in range(low, high + 1)],
        labels=[(x(at), slots[at]) for at in range(every // 2, len(slots), every)],
        marks=[(x(one.after), round(x(one.until) - x(one.after), 2), one) for one in marks],
    )


def tick(value: float, unit: str) -> str:
    return quantity(value, unit if unit in ("s", "B") and value else "").replace(".0s", "s")
