"""Puts a secret's name in its place, where the text must stay the same from run to run.

An alias is made of names alone. So it outlasts a new value, and confirms no guess at the old one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from io import FileIO
from itertools import count
from pathlib import Path
from typing import NamedTuple

from .masking import Mask, Secrets
from .spellings import as_bytes, as_text, is_distinct, lines_of, spellings_of

_PYTESTS_OWN = b"-[]:"  # what it puts around the names and parameters of an id
_LEAST_CORE = 4


class Found(NamedTuple):
    """A secret or a piece of one. These sort by where they come from, not by what they hold."""

    is_part: bool
    name: str
    spelling: int
    offset: int
    length: int
    start: int  # in the text, in bytes


class Aliases:
    def __init__(self, secrets: Secrets) -> None:
        self.mask = Mask(value for _, value in secrets)
        self._spellings = [
            (name, at, spelling)
            for name, value in secrets
            for at, spelling in enumerate(spellings_of(value))
            if spelling
        ]
        lines = (line for _, value in secrets for line in lines_of(value))
        self._distinct = [as_bytes(line) for line in lines if is_distinct(line)]

    def public(self, texts: Iterable[bytes], files: Iterable[Path]) -> bytes:
        """What these hold, also as pytest escapes it, without a secret that `setup` put there."""
        sources = list(texts)
        for file in files:
            with contextlib.suppress(OSError), FileIO(file) as opened:
                sources.append(opened.readall())
        text = b"\0".join(sources)
        for secret in self._distinct:
            text = text.replace(secret, b"\0")
        return text + text.decode(errors="replace").encode("unicode_escape")

    def is_secret_number(self, value: object) -> bool:
        """Only a whole and long one counts, or a measurement could vanish by chance."""
        if not (isinstance(value, (int, float)) and 0 < value < 1e300):
            return False
        return not value % 1 and b"%d" % value in self._distinct

    def find(self, text: str, public: Callable[[], bytes]) -> list[Found]:
        """A word that a secret merely shares with the source is left, and lists still match."""
        data, found = as_bytes(text), []
        for start, end in self.mask.spans(data):
            piece = data[start:end]
            core = piece.strip(_PYTESTS_OWN)
            if (core if len(core) >= _LEAST_CORE else piece) not in public():
                found.append(self._origin(piece, start))
        return found

    def _origin(self, piece: bytes, start: int) -> Found:
        if whole := [one for one in self._spellings if one[2] in piece]:
            name, at, _ = max(whole, key=lambda one: len(one[2]))
            return Found(False, name, at, 0, len(piece), start)
        # It may be made of two pieces that overlap, or have been widened to whole characters.
        sizes = (len(piece), 8, 3)
        parts = (piece[at : at + size] for size in sizes for at in range(len(piece) - size + 1))
        return next(
            Found(True, name, at, spelling.find(part), len(piece), start)
            for part in parts
            for name, at, spelling in self._spellings
            if part in spelling
        )


def conftests_above(path: Path, root: str | Path) -> list[Path]:
    """Where a conftest of that test file may lie. Its text is as public as the test's own."""
    return [folder / "conftest.py" for folder in path.parents if folder.is_relative_to(root)]


def alias_of(text: str, found: list[Found], is_taken: Callable[[str], bool]) -> str:
    """`<NAME>` or `<NAME:part>` stands for each, with a number if another text has that alias."""
    data = as_bytes(text)

    def numbered(number: int) -> str:
        parts, at = [], 0
        for one in found:
            marks = [one.name, *["part"] * one.is_part, *[str(number)] * (number > 1)]
            parts += [as_text(data[at : one.start]), f"<{':'.join(marks)}>"]
            at = one.start + one.length
        return "".join(parts) + as_text(data[at:])

    return next(one for one in map(numbered, count(1)) if not (found and is_taken(one)))
