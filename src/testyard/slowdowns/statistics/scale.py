"""The scale on which values are compared, and their noise on it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# The median distance between two draws of a standard normal distribution.
_MEDIAN_DISTANCE = 0.954


def logs(values: ArrayLike) -> Floats:
    """Logarithms, since noise grows with the level. With a zero or a negative value, the like."""
    found = np.asarray(values, dtype=np.float64)
    if (found > 0).all():
        return np.log(found)
    sizes = np.abs(found[found != 0])
    if not sizes.size:
        return found
    # Straight near zero, and logarithmic at the usual size.
    bend = np.log(np.quantile(sizes, 0.5, method="lower")) - np.log(4)
    with np.errstate(divide="ignore"):
        return np.asarray(np.sign(found) * np.logaddexp(0, np.log(np.abs(found)) - bend))


def noises(rows: Floats, lengths: Integers) -> Floats:
    """Each row's standard deviation, from neighbours, so that a step does not count."""
    distances, counts = np.abs(np.diff(rows)), lengths - 1
    distances[np.arange(distances.shape[1]) >= counts[:, None]] = np.inf
    distances.sort()
    middle = np.take_along_axis(distances, np.stack([(counts - 1) // 2, counts // 2], axis=1), 1)
    return np.asarray(middle.mean(axis=1) / _MEDIAN_DISTANCE)
