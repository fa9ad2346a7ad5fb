"""Keeps secrets out of logs and events. Their values are only ever in the environment."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, count
from pathlib import Path

from .spellings import as_bytes, as_text, lines_of, spellings_of

NAMES_VARIABLE = "TESTYARD_SECRETS"
REPLACED_VARIABLE = "TESTYARD_REPLACED_SECRETS"  # pytest's plugin takes it away from the tests
_MASK = b"***"
_PIECE = 8  # the shortest piece that is masked, which is also the size of a machine word
_SHORTEST = 4  # a line such as "}" in a key file would blank out everything
_DOTS, _BESIDE_DOTS = b"...", range(3, _PIECE)  # pytest shortens a value to 'hf_Qz...BnMq'
_REACH = 32  # bytes: more than seven characters of four, with the dots
_BLOCK = 1024
_MOST_HELD = 64 << 10

Span = tuple[int, int]
Secrets = list[tuple[str, str]]  # names and values


def job_secrets() -> Secrets:
    names = os.environ.get(NAMES_VARIABLE, "").split()
    replaced = json.loads(os.environ.get(REPLACED_VARIABLE, "{}"))
    return sorted([*replaced.items(), *((name, os.environ.get(name, "")) for name in names)])


def replaced_in(env: Mapping[str, str]) -> dict[str, str]:
    """For a pytest with this environment. `setup` may have copied a secret, and then unset it."""
    replaced = {name: value for name, value in job_secrets() if env.get(name, "") != value}
    return {REPLACED_VARIABLE: json.dumps(replaced)} if replaced else {}


class Mask:
    def __init__(self, secrets: Iterable[str], public: str = "") -> None:
        """What stands in `public` too is left as it is."""
        self._public = as_bytes(public)
        self._short: set[bytes] = set()
        self._shortened: set[bytes] = set()
        self._pieces: set[int] = set()
        self._halves: set[int] = set()
        self._held = b""
        for secret in secrets:
            self._add(secret)

    def _add(self, secret: str) -> None:
        lines = lines_of(secret)
        if len(secret.strip()) < _SHORTEST:
            return
        for spelling in spellings_of(secret):
            if _SHORTEST <= len(spelling) < _PIECE:
                self._short.add(spelling)
            elif len(spelling) >= _PIECE:
                for at in range(_PIECE):
                    self._pieces.update(_pieces(spelling[at:]))
                    self._halves.update(_halves(spelling[at:]))
        for size in _BESIDE_DOTS:
            ends = as_bytes(lines[0][:size]), as_bytes(lines[-1][-size:])
            self._shortened.update([ends[0] + _DOTS] if len(lines[0]) > size else ())
            self._shortened.update([_DOTS + ends[1]] if len(lines[-1]) > size else ())

    @classmethod
    def of_job(cls) -> Mask:
        return cls(value for _, value in job_secrets())

    def __bool__(self) -> bool:
        return bool(self._pieces or self._short)

    def text(self, text: str, keep: int = 0) -> str:
        """The first `keep` bytes stay as they are."""
        data = as_bytes(text)
        spans = [(max(start, keep), end) for start, end in self.spans(data) if end > keep]
        return as_text(_blanked(data, spans))

    def feed(self, chunk: bytes) -> bytes:
        """Holds back an end that may be a secret's start. An empty chunk lets it go."""
        if not self:
            return chunk
        data = self._held + chunk
        spans, cut = self.spans(data), len(data)
        if chunk:  # no piece reaches over the end of a line
            cut = max(len(data) - _REACH, data.rfind(b"\n") + 1, data.rfind(b"\r") + 1)
        start, end = next((span for span in spans if span[0] < cut < span[1]), (cut, cut))
        if cut - start > _MOST_HELD:  # a secret that repeats without end
            self._held = data[cut - _REACH :]
            return _blanked(data[:end], [span for span in spans if span[0] < cut])
        self._held = data[start:]
        return _blanked(data[:start], [span for span in spans if span[0] < start])

    def file(self, path: Path) -> None:
        """For a log that other programs write. It stays the same file, which they hold open."""
        with contextlib.suppress(OSError):
            data = path.read_bytes() if self else b""
            if spans := self.spans(data):
                path.write_bytes(_blanked(data, spans))

    def spans(self, data: bytes) -> list[Span]:
        """Where secrets or their pieces stand: in order, apart, and of whole characters."""
        literals = self._short | self._shortened if _DOTS in data else self._short
        found = [span for literal in literals for span in _occurrences(literal, data)]
        found += self._runs(data) if self._pieces else ()
        spans: list[Span] = []
        for start, end in sorted(_widened(span, data) for span in found):
            if spans and start < spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return [(start, end) for start, end in spans if data[start:end] not in self._public]

    def _runs(self, data: bytes) -> Iterator[Span]:
        """Looks words up in sets, so the time does not grow with the secrets' length."""
        for offset in range(0, len(data), _BLOCK):
            block = data[offset : offset + _BLOCK + _PIECE - 1]
            # Every piece holds four bytes that start at a multiple of four.
            if self._halves.isdisjoint(_halves(block)):
                continue
            starts: list[int] = []
            for at in range(_PIECE):
                hits = map(self._pieces.__contains__, _pieces(block[at:]))
                starts += compress(count(offset + at, _PIECE), hits)
            first = end = 0
            for start in sorted(starts):
                if start >= end:
                    yield from [(first, end)] if end else ()
                    first = start
                end = start + _PIECE
            yield from [(first, end)] if end else ()


def _pieces(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) // 8 * 8].cast("Q")


def _halves(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) // 4 * 4].cast("I")


def _occurrences(literal: bytes, data: bytes) -> Iterator[Span]:
    start = -1
    while (start := data.find(literal, start + 1)) >= 0:
        yield start, start + len(literal)


def _widened(span: Span, data: bytes) -> Span:
    """A character of UTF-8 has up to three bytes after its first, which start with the bits 10."""
    start, end = span
    for _ in range(3):
        start -= start > 0 and data[start] >> 6 == 0b10
        end += end < len(data) and data[end] >> 6 == 0b10
    return start, end


def _blanked(data: bytes, spans: list[Span]) -> bytes:
    edges = [0, *(edge for span in spans for edge in span), len(data)]
    return _MASK.join(data[start:end] for start, end in zip(edges[::2], edges[1::2]))
