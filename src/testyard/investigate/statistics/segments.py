"""The cheapest way to cut a series into flat pieces, where an outlier costs little."""

import numpy as np

from testyard.investigate.statistics.scale import Floats

_LEVELS = 512
_ROWS = 2048  # whose costs are held at once


def segments(points: Floats, penalty: float) -> list[int]:
    """The pieces' edges, from 0 to the length. The points' noise is 1, and a cut costs `penalty`.

    This is Viterbi's algorithm over a grid of levels, so its time is linear in the length.
    """
    levels = np.unique(np.round(points * 2)) / 2
    levels = levels[:: len(levels) // _LEVELS + 1]
    # By level: the cost of the best path that ends on it, and where its last piece starts.
    totals, starts = np.zeros(len(levels)), np.zeros(len(levels), dtype=int)
    last_starts = []
    for first in range(0, len(points), _ROWS):
        costs = _costs(points[first : first + _ROWS, None] - levels)
        if len(costs) == len(points) and _flat(costs, penalty):
            return [0, len(points)]
        for following, cost in enumerate(costs, first + 1):
            totals += cost
            best = totals.argmin()
            last_starts.append(starts[best])
            anew = totals[best] + penalty
            starts[totals > anew] = following
            np.minimum(totals, anew, out=totals)
    edges = [len(points)]
    while edges[-1]:
        edges.append(int(last_starts[edges[-1] - 1]))
    return edges[::-1]


def _costs(distances: Floats) -> Floats:
    """Squares, all but capped beyond a distance of two."""
    squares = distances**2
    return np.asarray(np.minimum(squares, 3 + np.log1p(squares) / 2))


def _flat(costs: Floats, penalty: float) -> bool:
    """A quick proof that one piece is best: no other would pay for its half of each cut."""
    sums = costs.cumsum(axis=0)
    gains = sums[:, sums[-1].argmin(), None] - sums
    at_an_end = max(gains.max(), (gains[-1] - gains).max())
    within = (gains - np.minimum.accumulate(gains)).max()
    return bool(at_an_end <= penalty / 2 and within <= penalty)
