"""The name that was probably meant."""

import difflib
import heapq
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

_COMPARED = 3


def did_you_mean(wanted: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A clause to end a message with, or nothing."""
    # difflib is too slow for thousands of long names, so it sees only the likeliest.
    pairs = _pairs(wanted)
    likely = heapq.nsmallest(_COMPARED, known, key=lambda name: (len(pairs ^ _pairs(name)), name))
    near = difflib.get_close_matches(wanted, likely, 1, likeness)
    return f"; did you mean {near[0]}?" if near else ""


@lru_cache(maxsize=20_000)
def _pairs(text: str) -> frozenset[str]:
    return frozenset(map("".join, pairwise(text)))
