"""The scale on which values are compared, and their noise on it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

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


def middle(rows: Floats) -> Floats:
    """The median along the last axis. On short rows `np.median` takes ten times as long."""
    ordered, count = np.sort(rows), rows.shape[-1]
    return ordered[..., (count - 1) // 2] / 2 + ordered[..., count // 2] / 2


def noise(rows: Floats) -> Floats:
    """The standard deviation along the last axis, from neighbours, so that steps do not count."""
    return middle(np.abs(np.diff(rows))) / _MEDIAN_DISTANCE
