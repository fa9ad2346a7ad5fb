"""The one reader of Dockerfiles: it splits the text into instructions and their heredocs.

The worker asks it which files a build can read, and `stack` builds its stages upon it. It gives
positions rather than strings, so that `stack` can tell on which line each character stood.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Span = tuple[int, int]

_ESCAPE = re.compile(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*([`\\])", re.I)
# Quotes and arithmetic come first, so that a `<<` within them opens nothing.
_HEREDOC = re.compile(
    r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|\(\([^()]*\)\)|<<<"""
    r"""|<<(?P<strip>-?)\s*(?P<quote>["']?)(?P<name>[A-Za-z_][\w./-]*)(?P=quote)"""
)


class HeredocSpans(NamedTuple):
    name: str
    body: list[Span] | None  # None if it is never closed
    expands: bool


def split_instructions(text: str) -> Iterator[tuple[list[Span], list[HeredocSpans]]]:
    """Each instruction without its comments and line continuations, and then its heredocs."""
    escape = found[1] if (found := _ESCAPE.match(text)) else "\\"
    lines = re.finditer(r"[^\n]*\n|[^\n]+", text)
    while spans := _continued(lines, escape):
        line = text_at(text, spans)
        if not line.strip():
            continue
        may_open = line.split()[0].upper() in ("RUN", "COPY", "ADD")
        openers = [one for one in _HEREDOC.finditer(line) if one["name"]] if may_open else []
        heredocs = [HeredocSpans(o["name"], _body(lines, o), not o["quote"]) for o in openers]
        yield spans, heredocs


def text_at(text: str, spans: Iterable[Span]) -> str:
    return "".join(text[start:end] for start, end in spans)


def _continued(lines: Iterator[re.Match[str]], escape: str) -> list[Span]:
    spans = []
    for line in lines:
        content = line[0].rstrip()
        if not content or content.lstrip().startswith("#"):
            continue  # also in the middle of an instruction
        if not content.endswith(escape):
            spans.append(line.span())
            break
        spans.append((line.start(), line.start() + len(content) - 1))
    return spans


def _body(lines: Iterator[re.Match[str]], opener: re.Match[str]) -> list[Span] | None:
    spans: list[Span] = []
    for line in lines:
        content = line[0].lstrip("\t") if opener["strip"] else line[0]
        if content.rstrip("\n") == opener["name"]:
            return spans
        spans.append((line.end() - len(content), line.end()))
    return None
