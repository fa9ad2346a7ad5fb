"""Errors that the user can fix, where they are, and what a misspelt name may mean.

Any package raises `UsageError`. The command line prints it, and the bot replies with it.
"""

import difflib
import heapq
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

from msgspec import Struct


class Source(Struct, frozen=True, order=True):
    path: str
    line: int = 0  # 0: the file as a whole

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path


class UsageError(Exception):
    """Wrong use or configuration. Commands print it without a traceback and exit with 2."""

    def __init__(self, message: str, fix: str = "", source: Source | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.source = source

    def __str__(self) -> str:
        where = f"{self.source}: " if self.source else ""
        return f"{where}{self.message}" + (f"\n{self.fix}" if self.fix else "")

    def replace(self, old: str, new: str) -> None:
        """Change that text wherever the error has it."""
        self.message, self.fix = self.message.replace(old, new), self.fix.replace(old, new)
        self.source = self.source and Source(self.source.path.replace(old, new), self.source.line)


class MalformedLine(UsageError):
    """A line of a list or of the waivers cannot be read, though its file can."""

    def __init__(
        self, why: str, fix: str, source: Source | None = None, is_unclosed: bool = False
    ) -> None:
        super().__init__(f"malformed line: {why}", fix, source)
        self.is_unclosed = is_unclosed  # a quote, a bracket or a scope


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence with the nearest of the known names."""
    names = {name.lower(): name for name in known}
    near = [names[name] for name in close_matches(word.lower(), names, count=3)]
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if otherwise or not names:
        return otherwise
    listed = sorted(names.values())
    return f"Choose from: {', '.join(listed[:12])}{', ...' if len(listed) > 12 else '.'}"


def did_you_mean(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A clause to end a message with, or nothing. It is quick among thousands of test ids."""
    # difflib is too slow for so many long names, so it sees only those with most pairs in common.
    pairs = _pairs(word)
    likely = heapq.nsmallest(3, known, key=lambda name: (len(pairs ^ _pairs(name)), name))
    near = close_matches(word, likely, likeness=likeness)
    return f"; did you mean {near[0]}?" if near else ""


def close_matches(
    word: str, known: Iterable[str], count: int = 1, likeness: float = 0.6
) -> list[str]:
    """The names that a misspelt word may mean, the likeliest first."""
    return difflib.get_close_matches(word, known, count, likeness)


@lru_cache(maxsize=20_000)
def _pairs(text: str) -> frozenset[str]:
    return frozenset(map("".join, pairwise(text)))
