"""Reads the flags of a selection, which are the fields of `Selection`."""

import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from msgspec import structs

from testyard.core.model.errors import UsageError, close_matches
from testyard.core.model.request import Selection
from testyard.core.report.markdown_text import inline_code

# Phones and editors turn two hyphens into a dash, and straight quotes into curly ones.
DASHES = "(?:--|-?[\u2012-\u2015\u2212]-?)"
QUOTES = ('"\u201c\u201d\u201e\u00ab\u00bb', "'\u2018\u2019", "`")

_ANY_QUOTE = "".join(QUOTES)
_QUOTED = "|".join(f"[{marks}][^{marks}]*[{marks}]" for marks in QUOTES)
_WORD = re.compile(rf"(?:{_QUOTED}|[^\s{_ANY_QUOTE}])+|(?P<unclosed>\S)")
_FLAG = re.compile(f"{DASHES}([^=]*)(?:=(.*))?", re.DOTALL)

_NAMES, _NUMBER = tuple[str, ...], int | None
_PLACEHOLDERS: dict[object, str] = {bool: "", _NAMES: ' "A, B"', _NUMBER: " RUN"}
_FIELDS = {f"--{field.name.replace('_', '-')}": field for field in structs.fields(Selection)}
USAGE = {flag: flag + _PLACEHOLDERS[field.type] for flag, field in _FIELDS.items()}


def parse_selection(text: str) -> Selection:
    """Raises `UsageError`, whose message and fix are Markdown that is safe to post."""
    words = _split(text)
    values: dict[str, Any] = {}
    while words:
        flag, value = _flag(words.popleft())
        if value is None and flag == "--reuse-test" and words and words[0].lstrip("#").isdecimal():
            value = words.popleft()
        if flag == "--reuse-test" and value is not None:
            flag = "--reuse-from"
        field = _FIELDS[flag]
        if field.type is bool:
            if value is not None:
                raise UsageError(f"`{flag}` takes no value.", f"Write `{flag}` alone.")
            values[field.name] = True
        elif field.type == _NUMBER:
            values[field.name] = _number(flag, _value(value, words))
        else:
            values[field.name] = values.get(field.name, ()) + _names(flag, _value(value, words))
    return Selection(**values)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The likeliest meaning of a misspelt or unfinished word."""
    by_stem = {name.lstrip("-"): name for name in known}
    stem = word[:80].lower().lstrip("-")
    begun = [name for name in by_stem if len(stem) > 2 and name.startswith(stem)]
    near = begun or close_matches(stem, by_stem)
    return by_stem[near[0]] if near else None


def _split(text: str) -> deque[str]:
    found = list(_WORD.finditer(text))
    if unclosed := next((word for word in found if word["unclosed"]), None):
        rest = inline_code(text[unclosed.start() :], 60)
        raise UsageError(f"The quote in {rest} is never closed.", "Close it on the same line.")
    return deque(word[0] for word in found)


def _flag(word: str) -> tuple[str, str | None]:
    found = _FLAG.fullmatch(word)
    flag = f"--{found[1].lower()}" if found else word
    if found and flag in _FIELDS:
        return flag, found[2]
    if near := nearest(flag, _FIELDS):
        fix = f"Did you mean `{USAGE[near]}`?"
    elif found:
        fix = "See `/bot --help`."
    else:
        fix = 'Name stages as in `--stage-list "A, B"`, and put remarks on a later line.'
    raise UsageError(f"{inline_code(word, 60) or 'That'} is no flag of `run`.", fix)


def _value(attached: str | None, words: deque[str]) -> str:
    parts = [attached] if attached else []
    # Without quotes, a list goes on for as long as its commas do.
    while words and not _FLAG.fullmatch(words[0]):
        if parts and not (parts[-1].endswith(",") or words[0].startswith(",")):
            break
        parts.append(words.popleft())
    return re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], "".join(parts))


def _names(flag: str, text: str) -> tuple[str, ...]:
    # People escape stars, since comments are Markdown.
    names = tuple(filter(None, (name.strip() for name in text.replace("\\", "").split(","))))
    if not names:  # rather than run everything
        raise UsageError(f"`{flag}` names nothing.", f"Write `{USAGE[flag]}`.")
    return names


def _number(flag: str, text: str) -> int:
    found = re.fullmatch("#?([0-9]{1,10})", text)
    if not found or not 0 < int(found[1]) < 2**31:
        raise UsageError(f"`{flag}` needs the number of a run.", f"Write it as in `{flag} 123`.")
    return int(found[1])
