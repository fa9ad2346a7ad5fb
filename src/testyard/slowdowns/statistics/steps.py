"""Lasting changes of level in a series of finite values. Sizes are differences of logarithms."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from testyard.slowdowns.statistics.scale import Floats, Integers, logs, noises
from testyard.slowdowns.statistics.segments import segments

LEAST_STEP = 0.125
LEAST_NOISE = 0.05  # quiet series drift by this much
PENALTY = 11.0  # three far points pay for one cut, at an end, and five or six for two
AT_AN_END, WITHIN = 3, 5  # the fewest points of a level
SETTLED = 7  # a level at an end with fewer points needs a larger step
NEAR = 10  # the points on each side that give a step's size
LEAST_JUMP = 0.35  # of a single point
BLIND_MARGIN = 0.5  # more for a baseline of one point, which says nothing of the noise

_BATCH = 1 << 16  # points, which then fit in the cache


class Step(Struct, frozen=True):
    index: int  # of the first point after it
    before: float
    after: float


def find_steps(values: Sequence[float]) -> list[Step]:
    return find_all_steps([values])[0]


def find_all_steps(series: Sequence[Sequence[float]]) -> list[list[Step]]:
    """`find_steps` of each, and many times as quick."""
    found: list[list[Step]] = [[] for _ in series]
    for numbers, values, lengths in _batches(series):
        moving = _moving(values)
        if not moving.any():
            continue
        points, lengths = _row_logs(values[moving], lengths[moving]), lengths[moving]
        scales = np.maximum(noises(points, lengths), LEAST_NOISE)
        pieces = segments(points / scales[:, None], lengths.tolist(), PENALTY)
        for row, (number, edges) in enumerate(zip(numbers[moving].tolist(), pieces, strict=True)):
            if len(edges) > 2:
                found[number] = _steps(series[number], points[row, : edges[-1]].tolist(), edges)
    return found


def jump(values: Sequence[float]) -> Step | None:
    """The last one or two points, if they are so far off that they should be measured again."""
    for index in (len(values) - 2, len(values) - 1):
        if index < AT_AN_END:
            continue
        before, after = values[max(index - NEAR, 0) : index], values[index:]
        sides = {_side(before, value) for value in after}
        if sides in ({1}, {-1}):
            return Step(index, float(median(before)), float(median(after)))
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


def _steps(values: Sequence[float], points: list[float], edges: list[int]) -> list[Step]:
    levels = [
        (start, end)
        for start, end in pairwise(edges)
        if end - start >= (WITHIN if start > 0 and end < len(points) else AT_AN_END)
    ]
    cuts = {_cut(points, *old, *new) for old, new in pairwise(levels)}
    edges = [0, *sorted(cut for cut in cuts if cut), len(points)]
    # Near the step, so that a drift or an older, smaller change does not count.
    return [
        Step(at, float(median(values[start:at][-NEAR:])), float(median(values[at:end][:NEAR])))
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
