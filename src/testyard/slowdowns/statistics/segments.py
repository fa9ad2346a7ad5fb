"""The cheapest way to cut series into flat pieces, where an outlier costs little.

This is Viterbi's algorithm over a grid of levels, so its time is linear in the length. All series
take each step together, in whole numbers.
"""

from collections.abc import Sequence

import numpy as np

from testyard.slowdowns.statistics.scale import Floats, Integers

_TICKS = 16  # to one unit of noise
_MOST_LEVELS = 512
# A path is one number: its cost, and below that where its last piece starts. A minimum picks both.
_START_BITS = 26
_START = (1 << _START_BITS) - 1


def _packed(costs: Floats) -> Integers:
    return np.rint(costs * 64).astype(np.int64) << _START_BITS


# By distance in ticks: its square, all but capped beyond two units.
_SQUARES = (np.arange(512 * _TICKS) / _TICKS) ** 2
_COSTS = _packed(np.minimum(_SQUARES, 3 + np.log1p(_SQUARES) / 2))


def segments(points: Floats, lengths: Sequence[int], penalty: float) -> list[list[int]]:
    """Each row's edges, from 0 to its length. Its noise is 1, and a cut costs `penalty`."""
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
