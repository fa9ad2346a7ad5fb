"""Keeps secrets out of logs, events and test ids. Their values are only in the environment.

`events` and `output` pass prose through a `Mask`, which knows the common encodings of each secret.
The plugin and the JUnit importer use `Aliases` for ids, which must stay the same between runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from binascii import b2a_base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from io import FileIO
from itertools import compress, count
from pathlib import Path
from typing import NamedTuple

NAMES_VARIABLE = "TESTYARD_SECRETS"
REPLACED_VARIABLE = "TESTYARD_REPLACED_SECRETS"  # pytest's plugin takes it away from the tests
_MASK = b"***"
_PIECE = 8  # the shortest piece that is masked, which is also the size of a machine word
_SHORTEST = 4  # a line such as "}" in a key file would blank out everything
_DOTS, _BESIDE_DOTS = b"...", range(3, _PIECE)  # pytest shortens a value to 'hf_Qz...BnMq'
_REACH = 32  # bytes: more than seven characters of four, with the dots
_BLOCK = 1024
_MOST_HELD = 64 << 10
_UNRESERVED = b"-._~"
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_LONG = 16
_LEAST_DISTINCT = 8
_INSTALLED = ("/site-packages/", "/dist-packages/")
_PYTESTS_OWN = b"-[]:"  # what it puts around the names and parameters of an id
_LEAST_CORE = 4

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
        self._public = _as_bytes(public)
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
        for encoding in _encodings_of(secret):
            if _SHORTEST <= len(encoding) < _PIECE:
                self._short.add(encoding)
            elif len(encoding) >= _PIECE:
                for at in range(_PIECE):
                    self._pieces.update(_pieces(encoding[at:]))
                    self._halves.update(_halves(encoding[at:]))
        for size in _BESIDE_DOTS:
            ends = _as_bytes(lines[0][:size]), _as_bytes(lines[-1][-size:])
            self._shortened.update([ends[0] + _DOTS] if len(lines[0]) > size else ())
            self._shortened.update([_DOTS + ends[1]] if len(lines[-1]) > size else ())

    @classmethod
    def of_job(cls) -> Mask:
        return cls(value for _, value in job_secrets())

    def __bool__(self) -> bool:
        return bool(self._pieces or self._short)

    def text(self, text: str, keep: int = 0) -> str:
        """The first `keep` bytes stay as they are."""
        data = _as_bytes(text)
        spans = [(max(start, keep), end) for start, end in self.spans(data) if end > keep]
        return _as_text(_blanked(data, spans))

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


def holds_secret(mask: Mask, name: str) -> bool:
    """For a name that a project or a package gives, which may share a word with a secret."""
    data = _as_bytes(name)
    pieces = (_as_text(data[start:end]) for start, end in mask.spans(data))
    return any(is_distinct(piece) or not piece.islower() for piece in pieces)


def is_installed(path: str) -> bool:
    return any(folder in path for folder in _INSTALLED)


def prefixes(*folders: str) -> tuple[str, ...]:
    """With which a path below one of these begins, whether or not its links are resolved."""
    return tuple(os.path.join(one, "") for f in folders for one in (f, os.path.realpath(f)))


class SecretMatch(NamedTuple):
    """A secret or a piece of one. These sort by where they come from, not by what they hold."""

    is_part: bool
    name: str
    encoding: int
    offset: int
    length: int
    start: int  # in the text, in bytes


class Aliases:
    """Puts a secret's name in its place, where the text must stay the same from run to run.

    An alias is made of names alone. So it outlasts a new value, and confirms no guess at the old.
    """

    def __init__(self, secrets: Secrets) -> None:
        self.mask = Mask(value for _, value in secrets)
        self._encodings = [
            (name, at, encoding)
            for name, value in secrets
            for at, encoding in enumerate(_encodings_of(value))
            if encoding
        ]
        lines = (line for _, value in secrets for line in lines_of(value))
        self._distinct = [_as_bytes(line) for line in lines if is_distinct(line)]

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

    def find(self, text: str, public: Callable[[], bytes]) -> list[SecretMatch]:
        """A word that a secret merely shares with the source is left, and lists still match."""
        data, found = _as_bytes(text), []
        for start, end in self.mask.spans(data):
            piece = data[start:end]
            core = piece.strip(_PYTESTS_OWN)
            if (core if len(core) >= _LEAST_CORE else piece) not in public():
                found.append(self._origin(piece, start))
        return found

    def _origin(self, piece: bytes, start: int) -> SecretMatch:
        if whole := [one for one in self._encodings if one[2] in piece]:
            name, at, _ = max(whole, key=lambda one: len(one[2]))
            return SecretMatch(False, name, at, 0, len(piece), start)
        # It may be made of two pieces that overlap, or have been widened to whole characters.
        sizes = (len(piece), 8, 3)
        parts = (piece[at : at + size] for size in sizes for at in range(len(piece) - size + 1))
        return next(
            SecretMatch(True, name, at, encoding.find(part), len(piece), start)
            for part in parts
            for name, at, encoding in self._encodings
            if part in encoding
        )


def conftests_above(path: Path, root: str | Path) -> list[Path]:
    """Where a conftest of that test file may lie. Its text is as public as the test's own."""
    return [folder / "conftest.py" for folder in path.parents if folder.is_relative_to(root)]


def alias_of(text: str, found: list[SecretMatch], is_taken: Callable[[str], bool]) -> str:
    """`<NAME>` or `<NAME:part>` stands for each, with a number if another text has that alias."""
    data = _as_bytes(text)

    def numbered(number: int) -> str:
        parts, at = [], 0
        for one in found:
            marks = [one.name, *["part"] * one.is_part, *[str(number)] * (number > 1)]
            parts += [_as_text(data[at : one.start]), f"<{':'.join(marks)}>"]
            at = one.start + one.length
        return "".join(parts) + _as_text(data[at:])

    return next(one for one in map(numbered, count(1)) if not (found and is_taken(one)))


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _as_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def lines_of(secret: str) -> list[str]:
    """Tools indent and re-wrap a secret that has several."""
    return [line.strip() for line in secret.splitlines() if line.strip()]


def is_distinct(text: str) -> bool:
    """Whether it is more than a word such as "postgres", which any text may hold by chance."""
    has_digit = any(map(str.isdigit, text))
    return len(text) >= (_LEAST_DISTINCT if has_digit else _LONG)


def _encodings_of(secret: str) -> list[bytes]:
    """The ways in which programs write a secret out, always in one order and each on one line."""
    found = [write(line) for line in lines_of(secret) for write in (_as_bytes, os.fsencode)]
    text = secret.strip()
    found += _unindented(_escapes(text))
    if len(text) >= _LEAST_DISTINCT:
        data = os.fsencode(text)
        quoted = _quoted(data, _UNRESERVED)
        found += (quoted, quoted.replace(b"%20", b"+"), _quoted(data, _UNRESERVED + b"/"))
        found.append(_as_bytes(re.sub(r"\W", "_", text)))  # as in a generated test's name
        for encoded in _base64(data):
            found += (encoded, encoded.translate(_URL_SAFE))
    quoted_lines = dict.fromkeys(one for line in lines_of(secret) for one in _quotings(line))
    found += map(_as_bytes, quoted_lines)
    # An id or a traceback escapes once more what a test has escaped.
    for once in dict.fromkeys((*_escapes(text), *quoted_lines)):
        found += _unindented(_escapes(once))
    return list(dict.fromkeys(found))


def _unindented(escapes: Iterable[str]) -> list[bytes]:
    """Indentation is no secret."""
    return [_as_bytes(part) for one in escapes for part in re.split(r"(?<=\\n) +", one)]


def _quotings(line: str) -> Iterator[str]:
    """Those of HTML and XML, of `shlex.quote`, and of bash's `set -x` and `printf %q`."""
    markup = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    yield markup
    for apostrophe in ("'", "&#x27;", "&#39;", "&apos;"):
        yield markup.replace('"', "&quot;").replace("'", apostrophe)
    yield from (line.replace("'", quote) for quote in ("'\\''", "'\"'\"'"))
    yield re.sub(r"""[][ !"$&'()*,;<>?\\^`{|}]""", r"\\\g<0>", line)
    escaped = os.fsencode(re.sub(r"['\\]", r"\\\g<0>", line))
    yield re.sub(rb"[^ -~]", lambda found: b"\\%03o" % found[0][0], escaped).decode()


def _escapes(text: str) -> Iterator[str]:
    """Those of pytest's ids, of `repr` with either quote, and of JSON."""
    yield text.encode("unicode_escape").decode()
    for one in (repr(text)[1:-1], repr(os.fsencode(text))[2:-1]):
        yield from (one, one.replace("\\'", "'").replace("'", "\\'"))
    yield from (json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))


def _quoted(data: bytes, safe: bytes) -> bytes:
    """As `urllib.parse.quote`, which every process of every job would have to import."""
    unsafe = b"[^A-Za-z0-9%s]" % re.escape(safe)
    return re.sub(unsafe, lambda found: b"%%%02X" % found[0][0], data)


def _base64(data: bytes) -> Iterator[bytes]:
    """What stands before it, such as a user's name, shifts it in one of three ways."""
    for shift, mixed in enumerate((0, 2, 3)):
        encoded = b2a_base64(bytes(shift) + data, newline=False)
        yield encoded[mixed:]
        yield encoded[mixed : (shift + len(data)) * 4 // 3]  # where more follows it
