"""Lasting changes of level in a series of finite values."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from testyard.investigate.statistics.scale import Floats, logs, middle, noise

LEAST_STEP = np.log(1.12)
LEAST_POINTS = 3
LEAST_NOISE = 0.03
PENALTY = 12.0


class Step(Struct, frozen=True):
    index: int  # of the first point after it
    before: float
    after: float


def find_steps(values: Sequence[float]) -> list[Step]:
    if len(values) < 2 * LEAST_POINTS:
        return []
    raw = np.asarray(values, dtype=np.float64)
    points = logs(raw)
    edges = _lasting(points, _segment(points, max(float(noise(points)), LEAST_NOISE)))
    levels = [float(middle(raw[start:end])) for start, end in pairwise(edges)]
    return [Step(at, *pair) for at, pair in zip(edges[1:-1], pairwise(levels), strict=True)]


def find_all_steps(series: Sequence[Sequence[float]]) -> list[list[Step]]:
    """`find_steps` of each."""
    return [find_steps(values) for values in series]


def jump(values: Sequence[float]) -> Step | None:
    """The last one or two points, if they are so far off that they should be measured again."""
    for index in (len(values) - 2, len(values) - 1):
        before, after = values[max(index - 20, 0) : index], values[index:]
        if index > 0 and all(differs(before, value) for value in after):
            return Step(index, float(np.median(before)), float(np.median(after)))
    return None


def differs(baseline: Sequence[float], value: float) -> bool:
    """Whether one new sample is clearly outside what the baseline allows."""
    if not len(baseline):
        return False
    points = logs([*baseline, value])
    return bool(max(points[-1] - points[:-1].max(), points[:-1].min() - points[-1]) > np.log(2))


def _segment(points: Floats, scale: float) -> list[int]:
    levels = np.unique(np.round(points / scale))
    costs = 2 * np.log1p((points[:, None] / scale - levels) ** 2 / 3)
    totals, starts, begun = np.zeros(len(levels)), np.zeros(len(levels), dtype=int), []
    for index, cost in enumerate(costs):
        totals += cost
        best = totals.argmin()
        begun.append(int(starts[best]))
        limit = totals[best] + PENALTY
        starts[totals > limit] = index + 1
        np.minimum(totals, limit, out=totals)
    edges = [len(points)]
    while edges[-1]:
        edges.append(begun[edges[-1] - 1])
    return edges[::-1]


def _lasting(points: Floats, edges: list[int]) -> list[int]:
    parts = [(start, end) for start, end in pairwise(edges) if end - start >= LEAST_POINTS]
    found = [
        after[0]
        for before, after in pairwise(parts)
        if abs(middle(points[slice(*after)]) - middle(points[slice(*before)])) >= LEAST_STEP
    ]
    return [0, *found, len(points)]
