"""Lasting changes of level in a series of finite values. Sizes are differences of logarithms."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from testyard.investigate.statistics.scale import Floats, logs, middle, noise
from testyard.investigate.statistics.segments import segments

LEAST_STEP = 0.125
LEAST_NOISE = 0.05  # quiet series drift by this much
PENALTY = 11.0  # three far points pay for one cut, at an end, and five or six for two
AT_AN_END, WITHIN = 3, 5  # the fewest points of a level
SETTLED = 7  # a level at an end with fewer points needs a larger step
NEAR = 10  # the points on each side that give a step's size
LEAST_JUMP = 0.35  # of a single point
BLIND_MARGIN = 0.5  # more for a baseline of one point, which says nothing of the noise

_BATCH = 256  # series, which then fit in the cache


class Step(Struct, frozen=True):
    index: int  # of the first point after it
    before: float
    after: float


def find_steps(values: Sequence[float]) -> list[Step]:
    return find_all_steps([values])[0]


def find_all_steps(series: Sequence[Sequence[float]]) -> list[list[Step]]:
    """`find_steps` of each, and much quicker where most are quiet."""
    found: list[list[Step]] = [[] for _ in series]
    long = [number for number, values in enumerate(series) if len(values) >= 2 * AT_AN_END]
    for start in range(0, len(long), _BATCH):
        numbers = long[start : start + _BATCH]
        rows = [np.asarray(series[number], dtype=np.float64) for number in numbers]
        for moving in _moving(rows):
            found[numbers[moving]] = _steps(rows[moving])
    return found


def jump(values: Sequence[float]) -> Step | None:
    """The last one or two points, if they are so far off that they should be measured again."""
    for index in (len(values) - 2, len(values) - 1):
        if index < AT_AN_END:
            continue
        before, after = values[max(index - NEAR, 0) : index], values[index:]
        sides = {_side(before, value) for value in after}
        if sides in ({1}, {-1}):
            return Step(index, float(middle(np.array(before))), float(middle(np.array(after))))
    return None


def differs(baseline: Sequence[float], value: float) -> bool:
    """Whether one new sample is clearly outside what the baseline, oldest first, allows."""
    return len(baseline) > 0 and _side(baseline[-NEAR:], value) != 0


def _side(baseline: Sequence[float], value: float) -> int:
    """1 or -1 for a value beyond twice the baseline's reach, and a margin. Otherwise 0."""
    points = logs([*baseline, value])
    offsets = points - middle(points[:-1])
    margin = LEAST_JUMP + BLIND_MARGIN / len(baseline)
    if offsets[-1] > 2 * offsets[:-1].max() + margin:
        return 1
    return -1 if offsets[-1] < 2 * offsets[:-1].min() - margin else 0


def _moving(rows: list[Floats]) -> list[int]:
    """The rows whose running median of five moves by a step's size. No other can have one."""
    flat = np.concatenate(rows)
    a, b, c, d, e = (flat[shift : len(flat) - 4 + shift] for shift in range(5))
    low = np.maximum(np.minimum(a, b), np.minimum(c, d))
    high = np.minimum(np.maximum(a, b), np.maximum(c, d))
    medians = np.maximum(np.minimum(low, high), np.minimum(np.maximum(low, high), e))
    ends = np.cumsum([len(row) for row in rows])
    # Every second span holds the windows that straddle two rows.
    spans = np.stack([np.r_[0, ends[:-1]], ends - 4], axis=1).ravel()[:-1]
    least, most = (pick.reduceat(medians, spans)[::2] for pick in (np.minimum, np.maximum))
    return np.flatnonzero((least < most * np.exp(-LEAST_STEP)) | (least < 0)).tolist()


def _steps(values: Floats) -> list[Step]:
    points = logs(values)
    edges = segments(points / max(float(noise(points)), LEAST_NOISE), PENALTY)
    levels = [
        range(start, end)
        for start, end in pairwise(edges)
        if end - start >= (WITHIN if start > 0 and end < len(points) else AT_AN_END)
    ]
    cuts = {_cut(points, old, new) for old, new in pairwise(levels)}
    edges = [0, *sorted(cut for cut in cuts if cut), len(points)]
    if len(edges) == 2:
        return []
    # Near the step, so that a drift or an older, smaller change does not count.
    return [
        Step(
            at,
            float(middle(values[max(start, at - NEAR) : at])),
            float(middle(values[at : min(end, at + NEAR)])),
        )
        for start, at, end in zip(edges, edges[1:], edges[2:], strict=False)
    ]


def _cut(points: Floats, old: range, new: range) -> int | None:
    """Where the new level begins, if it is far enough from the old one."""
    before, after = points[old[-NEAR:]], points[new[:NEAR]]
    low, high = middle(before), middle(after)
    sign, settled = np.sign(high - low), min(SETTLED, len(points) // 2)
    count, foot, top = settled, sign * low, sign * high
    # While a level has few points, each of them must bear it out.
    if old.start == 0 and len(old) < settled:
        count, foot = len(old), (sign * before).max()
    if new.stop == len(points) and len(new) < settled:
        count, top = min(count, len(new)), (sign * after).min()
    if top - foot < LEAST_STEP * (settled / count) ** 2:
        return None
    # A change may come in parts, or leave strays. The cut is where it is about half done.
    start, end = max(old.start + 1, old.stop - 3), min(new.stop - 1, new.start + 3)
    done = np.clip((points[start:end] - low) / (high - low), 0, 1)
    return start + int(np.r_[0, (done - 0.45).cumsum()].argmin())
