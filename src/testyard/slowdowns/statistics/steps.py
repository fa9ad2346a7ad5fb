"""Lasting changes of level in a series of finite values. Sizes are differences of logarithms."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from testyard.slowdowns.statistics.scale import Floats, Integers, logs, noises

LEAST_STEP = 0.125
LEAST_NOISE = 0.05  # quiet series drift by this much
PENALTY = 11.0  # three far points pay for one cut, at an end, and five or six for two
AT_AN_END, WITHIN = 3, 5  # the fewest points of a level
SETTLED = 7  # a level at an end with fewer points needs a larger step
NEAR = 10  # the points on each side that give a step's size
LEAST_JUMP = 0.35  # of a single point
BLIND_MARGIN = 0.5  # more for a baseline of one point, which says nothing of the noise
_BATCH = 1 << 16  # points, which then fit in the cache
_TICKS = 16  # to one unit of noise
_MOST_LEVELS = 512
# A path is one number: its cost, and below that where its last piece starts. A minimum picks both.
_START_BITS = 26
_START = (1 << _START_BITS) - 1
# By distance in ticks: its square, all but capped beyond two units.
_SQUARES = (np.arange(512 * _TICKS) / _TICKS) ** 2


class ChangePoint(Struct, frozen=True):
    index: int  # of the first point after it
    before: float
    after: float


def find_steps(values: Sequence[float]) -> list[ChangePoint]:
    return find_all_steps([values])[0]


def find_all_steps(series: Sequence[Sequence[float]]) -> list[list[ChangePoint]]:
    """`find_steps` of each, and many times as quick."""
    found: list[list[ChangePoint]] = [[] for _ in series]
    for numbers, values, lengths in _batches(series):
        moving = _moving(values)
        if not moving.any():
            continue
        points, lengths = _row_logs(values[moving], lengths[moving]), lengths[moving]
        scales = np.maximum(noises(points, lengths), LEAST_NOISE)
        pieces = _segments(points / scales[:, None], lengths.tolist(), PENALTY)
        for row, (number, edges) in enumerate(zip(numbers[moving].tolist(), pieces, strict=True)):
            if len(edges) > 2:
                found[number] = _steps(series[number], points[row, : edges[-1]].tolist(), edges)
    return found


def jump(values: Sequence[float]) -> ChangePoint | None:
    """The last one or two points, if they are so far off that they should be measured again."""
    for index in (len(values) - 2, len(values) - 1):
        if index < AT_AN_END:
            continue
        before, after = values[max(index - NEAR, 0) : index], values[index:]
        sides = {_side(before, value) for value in after}
        if sides in ({1}, {-1}):
            return ChangePoint(index, float(median(before)), float(median(after)))
    return None


def differs(baseline: Sequence[float], value: float) -> bool:
    """Whether one new sample is clearly outside what the baseline, oldest first, allows."""
    return len(baseline) > 0 and _side(baseline[-NEAR:], value) != 0


def _side(baseline: Sequence[float], value: float) -> int:
    """1 or -1 for a value beyond twice the baseline's reach, and a margin. Otherwise 0."""
    points = logs([*baseline, value])
    offsets = points - median(points[:-1].tolist())
    margin = LEAST_JUMP + BLIND_MARGIN / len(baseline)
    if offsets[-1] > 2 * offsets[:-1].max() + margin:
        return 1
    return -1 if offsets[-1] < 2 * offsets[:-1].min() - margin else 0


def _batches(series: Sequence[Sequence[float]]) -> Iterator[tuple[Integers, Floats, Integers]]:
    """The numbers, values and lengths of series of like length. A row repeats its last value."""
    lengths = np.array([len(values) for values in series], dtype=np.int64)
    left = np.argsort(-lengths)[: (lengths >= 2 * AT_AN_END).sum()]
    while len(left):
        longest = lengths[left[0]]
        numbers = left[: _BATCH // longest + 1]
        numbers = numbers[lengths[numbers] > 0.7 * longest]
        rows = np.empty((len(numbers), longest))
        for row, number in zip(rows, numbers.tolist(), strict=True):
            row[: len(series[number])] = series[number]
        last = rows[np.arange(len(rows)), lengths[numbers] - 1, None]
        beyond = np.arange(longest) >= lengths[numbers, None]
        yield numbers, np.where(beyond, last, rows), lengths[numbers]
        left = left[len(numbers) :]


def _moving(rows: Floats) -> NDArray[np.bool_]:
    """Whether a row's running median of five moves by a step's size. Most do not."""
    a, b, c, d, e = (rows[:, shift : rows.shape[1] - 4 + shift] for shift in range(5))
    low = np.maximum(np.minimum(a, b), np.minimum(c, d))
    high = np.minimum(np.maximum(a, b), np.maximum(c, d))
    medians = np.maximum(np.minimum(low, high), np.minimum(np.maximum(low, high), e))
    least, most = medians.min(axis=1), medians.max(axis=1)
    return np.asarray((least < most * np.exp(-LEAST_STEP)) | (least < 0))


def _row_logs(rows: Floats, lengths: Integers) -> Floats:
    points = np.log(rows, out=np.zeros_like(rows), where=rows > 0)
    for row in np.flatnonzero(rows.min(axis=1) <= 0):
        points[row, : lengths[row]] = logs(rows[row, : lengths[row]])
    return points


def _steps(values: Sequence[float], points: list[float], edges: list[int]) -> list[ChangePoint]:
    levels = [
        (start, end)
        for start, end in pairwise(edges)
        if end - start >= (WITHIN if start > 0 and end < len(points) else AT_AN_END)
    ]
    cuts = {_cut(points, *old, *new) for old, new in pairwise(levels)}
    edges = [0, *sorted(cut for cut in cuts if cut), len(points)]
    # Near the step, so that a drift or an older, smaller change does not count.
    return [
        ChangePoint(
            at, float(median(values[start:at][-NEAR:])), float(median(values[at:end][:NEAR]))
        )
        for start, at, end in zip(edges, edges[1:], edges[2:], strict=False)
    ]


def _cut(points: list[float], old: int, old_end: int, new: int, new_end: int) -> int | None:
    """Where the new level begins, if it is far enough from the old one."""
    before, after = points[old:old_end][-NEAR:], points[new:new_end][:NEAR]
    origin = median(before)
    size = median(after) - origin
    if abs(size) < LEAST_STEP:
        return None

    def done(point: float) -> float:
        return (point - origin) / size

    # While a level at an end has few points, each of them must bear it out.
    settled = min(SETTLED, len(points) // 2)
    count, foot, top = settled, 0.0, 1.0
    if old == 0 and len(before) < settled:
        count, foot = len(before), max(map(done, before))
    if new_end == len(points) and len(after) < settled:
        count, top = min(count, len(after)), min(map(done, after))
    if (top - foot) * abs(size) < LEAST_STEP * (settled / count) ** 2:
        return None
    start, end = max(old + 1, old_end - 3), min(new_end - 1, new + 3)
    return start + _halfway([done(point) for point in points[start - 1 : end + 1]])


def _halfway(done: list[float]) -> int:
    """The last point before a change, which may come in parts: where it is steep and half done."""
    shares = [0 if share < 0 else 1 if share > 1 else share for share in done]
    scores, total = [], 0.0
    for share, following in pairwise(shares):
        total += share - 0.45
        scores.append(total - 0.4 * (following - share))
    return scores.index(min(scores))


def _packed(costs: Floats) -> Integers:
    return np.rint(costs * 64).astype(np.int64) << _START_BITS


_COSTS = _packed(np.minimum(_SQUARES, 3 + np.log1p(_SQUARES) / 2))


def _segments(points: Floats, lengths: Sequence[int], penalty: float) -> list[list[int]]:
    """The cheapest way to cut each row into flat pieces, as edges from 0 to its length.

    A row's noise is 1, a cut costs `penalty`, and an outlier costs little. This is Viterbi's
    algorithm over a grid of levels, so its time is linear in the length. All rows take each step
    together, in whole numbers.
    """
    ticks = np.rint(points * _TICKS).astype(np.int64)
    levels, counts = _levels(ticks)
    firsts, cut = counts.cumsum() - counts, int(_packed(np.array(penalty)))
    paths = np.zeros_like(levels)  # the best that ends on each level
    best = np.empty(ticks.shape[::-1], dtype=np.int64)
    for at, column in enumerate(ticks.T):
        paths += _COSTS.take(np.abs(column.repeat(counts) - levels), mode="clip")
        np.minimum.reduceat(paths, firsts, out=best[at])
        anew = (best[at] & ~_START) + (cut + at + 1)
        np.minimum(paths, anew.repeat(counts), out=paths)
    found = []
    for row, length in enumerate(lengths):
        edges = [length]
        while edges[-1]:
            edges.append(best.item(edges[-1] - 1, row) & _START)
        found.append(edges[::-1])
    return found


def _levels(ticks: Integers) -> tuple[Integers, Integers]:
    """The levels near each row's points, half a unit apart, row after row, and their counts."""
    spacing = _TICKS // 2
    near = np.sort((ticks + spacing // 2) // spacing * spacing)
    kept = np.ones(near.shape, dtype=bool)
    kept[:, 1:] = near[:, 1:] != near[:, :-1]
    if (strides := kept.sum(axis=1, keepdims=True) // _MOST_LEVELS + 1).max() > 1:
        kept &= kept.cumsum(axis=1) % strides == 0
    return near[kept], kept.sum(axis=1)
