"""The ways in which programs commonly write a secret out."""

from __future__ import annotations

import json
import os
import re
from binascii import b2a_base64
from collections.abc import Iterable, Iterator

_UNRESERVED = b"-._~"
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_LONG = 16
_LEAST_DISTINCT = 8


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def lines_of(secret: str) -> list[str]:
    """Tools indent and re-wrap a secret that has several."""
    return [line.strip() for line in secret.splitlines() if line.strip()]


def is_distinct(text: str) -> bool:
    """Whether it is more than a word such as "postgres", which any text may hold by chance."""
    has_digit = any(map(str.isdigit, text))
    return len(text) >= (_LEAST_DISTINCT if has_digit else _LONG)


def spellings_of(secret: str) -> list[bytes]:
    """Each once, and always in the same order. None holds the end of a line."""
    found = [write(line) for line in lines_of(secret) for write in (as_bytes, os.fsencode)]
    text = secret.strip()
    found += _unindented(_escapes(text))
    if len(text) >= _LEAST_DISTINCT:
        data = os.fsencode(text)
        quoted = _quoted(data, _UNRESERVED)
        found += (quoted, quoted.replace(b"%20", b"+"), _quoted(data, _UNRESERVED + b"/"))
        found.append(as_bytes(re.sub(r"\W", "_", text)))  # as in a generated test's name
        for encoded in _base64(data):
            found += (encoded, encoded.translate(_URL_SAFE))
    quoted_lines = dict.fromkeys(one for line in lines_of(secret) for one in _quotings(line))
    found += map(as_bytes, quoted_lines)
    # An id or a traceback escapes once more what a test has escaped.
    for once in dict.fromkeys((*_escapes(text), *quoted_lines)):
        found += _unindented(_escapes(once))
    return list(dict.fromkeys(found))


def _unindented(escapes: Iterable[str]) -> list[bytes]:
    """Indentation is no secret."""
    return [as_bytes(part) for one in escapes for part in re.split(r"(?<=\\n) +", one)]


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
