"""Errors that the user can fix, and where they are."""

import difflib
from collections.abc import Iterable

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


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence with the nearest of the known names."""
    names = {name.lower(): name for name in known}
    near = [names[name] for name in difflib.get_close_matches(word.lower(), names, cutoff=0.6)]
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if otherwise or not names:
        return otherwise
    listed = sorted(names.values())
    return f"Choose from: {', '.join(listed[:12])}{', ...' if len(listed) > 12 else '.'}"
