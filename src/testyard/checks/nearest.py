"""The name that was probably meant."""

import difflib
import heapq
from collections.abc import Iterable
from itertools import pairwise

_COMPARED = 12


def did_you_mean(wanted: str, known: Iterable[str], at_any_distance: bool = False) -> str:
    """A clause to end a message with, or nothing."""
    # difflib is too slow for thousands of long names, so it sees only the likeliest.
    pairs = _pairs(wanted)
    likely = heapq.nsmallest(_COMPARED, known, key=lambda name: (len(pairs ^ _pairs(name)), name))
    near = difflib.get_close_matches(wanted, likely, 1, 0 if at_any_distance else 0.6)
    return f"; did you mean {near[0]}?" if near else ""


def _pairs(text: str) -> set[tuple[str, str]]:
    return set(pairwise(text))
