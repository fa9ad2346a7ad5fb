"""Reads what is said about single tests: a list's line, a script's header, and known durations.

A line is `[full:PLATFORM/]ID [MARKER [(text)]]... [# comment]`, in lists and waivers alike.
`lists.py` and the project's config call this, and the planner takes the `Entry` that it makes.
"""

import contextlib
import json
import math
import posixpath
import re
import shlex
import unicodedata
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

from testyard.core.config.files import odd_character, read_text
from testyard.core.model.errors import MalformedLine, Source, UsageError, suggest
from testyard.core.model.stage import Entry

MAX_LINE = 16_384
MARKERS = ("SKIP", "XFAIL", "UNSTABLE", "TIMEOUT", "ISOLATION")

_SHAPE = "A line is ID, then any of SKIP (reason), XFAIL, UNSTABLE, TIMEOUT (minutes), ISOLATION."
_MARKER = re.compile(rf"(?<![\s,])[\s,]++({'|'.join(MARKERS)})(?![^\s(,#])\s*")
_LAST_BRACKET = re.compile(rf"\](?=\s*$|\s*#|{_MARKER.pattern})")
_PLAIN = re.compile(r"""[^\s\[\]()"'#,]+""")
# One word in a shell's quotes, which is a test's name to the letter.
_QUOTED_ID = re.compile(rf"""(?:'[^']*+'|"(?:[^"\\]|\\.)*+")++(?=\s*$|\s+#|{_MARKER.pattern})""")
# Most lines: a file, or a test in it, that needs neither splitting nor normalising.
_PLAIN_ID = re.compile(
    r"(?:\w[\w-]*+/)*+\w[\w-]*+\.py(?:(?:::\w++)++(?:\[[\w=.+-]*+\])?)?", re.ASCII
)
_FLAGS = re.compile(r"-[vqsx]+|--[^=]+=.*|-[kmpoW].+")  # options that take no further word

_HEADER = re.compile(r"\s*#\s*(CI_TIMEOUT|GPU_COUNT)\s*=(.*)")
_HEADER_VALUES = {
    "CI_TIMEOUT": (r"([1-9][0-9]{0,5})", "a number of minutes, as in # CI_TIMEOUT=50"),
    "GPU_COUNT": (r"[xX]?([0-9]{1,4})", "a number of GPUs, as in # GPU_COUNT=4"),
}

# TensorRT-LLM runs a broad entry as one outer test, and records it under that test's id.
_WRAPPED = re.compile(r"test_unittests\.py::test_unittests_v2\[(.*)\]")


def parse_lines(text: str, name: str) -> Iterator[Entry | UsageError]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if entry := parse_line(line, Source(name, number)):
                yield entry
        except UsageError as error:
            yield error


def parse_line(line: str, source: Source) -> Entry | None:
    """None for a blank line or a comment."""
    line = line.strip()
    if not line or line.startswith("#"):
        return None
    try:
        return _parse(line, source)
    except MalformedLine as error:
        error.source = source
        raise


def _parse(line: str, source: Source) -> Entry:
    """Plain lines skip the full grammar, which would add a tenth to the time of a large plan."""
    if len(line) <= MAX_LINE and (plain := _PLAIN_ID.match(line)):
        id, rest = plain[0], line[plain.end() :]
        if not rest:
            return Entry(id=id, source=source, paths=(id,))
        if _MARKER.match(rest) and rest.isascii() and not re.search("[]\0]", rest):
            return Entry(id=id, source=source, paths=(id,), **_markers(rest))
    return _parse_in_full(line, source)


def _parse_in_full(line: str, source: Source) -> Entry:
    if len(line) > MAX_LINE:
        fix = "Put each entry on its own line."
        raise MalformedLine(f"it has more than {MAX_LINE:,} characters", fix)
    if strange := re.search("[\0\ufeff\u200b]", line):
        why = f"it holds the invisible character U+{ord(strange[0]):04X}"
        raise MalformedLine(why, "Remove it.")
    platform = None
    if line.startswith("full:"):
        if not (scope := re.match(r"full:([^/\s:]+)/(?=\S)", line)):
            fix = "Write full:PLATFORM/ before the id."
            raise MalformedLine("its scope is not closed", fix, is_unclosed=True)
        platform, line = scope[1], line[scope.end() :]
    if (quoted := _QUOTED_ID.match(line)) and (name := shlex.split(quoted[0])[0]):
        fields = _markers(line[quoted.end() :])
        return Entry(id=name, source=source, platform=platform, paths=(name,), **fields)
    words, end = _words(line)
    text = line[:end].strip()
    if not words or words[0] in MARKERS:
        raise MalformedLine("it names no test", _SHAPE)
    paths, args = _paths_and_args(text, words)
    fields = _markers(line[end:])
    return Entry(id=text, source=source, platform=platform, paths=paths, args=args, **fields)


def _words(line: str) -> tuple[list[str], int]:
    """Split the id or the arguments into words, up to the first marker or comment."""
    words, start, at = [], 0, 0
    while at < len(line) and line[at] != "#" and not _MARKER.match(line, at):
        char = line[at]
        if plain := _PLAIN.match(line, at):
            at = plain.end()
        elif char.isspace():
            words.append(line[start:at])
            start = at = len(line) - len(line[at:].lstrip())
        elif char == "[" and "::" in line[start:at]:
            at = _end_of_parameters(line, at) + 1
        elif char in "[(":
            at = _closing(line, at) + 1
        elif char in "\"'" and (at == start or line[start] == "-"):
            if (at := line.find(char, at + 1) + 1) == 0:
                fix = f"Add the closing {char}."
                raise MalformedLine(f"a {char} is not closed", fix, is_unclosed=True)
        elif char in ")]":
            raise MalformedLine(f"a {char} closes nothing", "Remove it, or add the opening one.")
        else:
            at += 1
    return [word for word in (*words, line[start:at]) if word], at


def _end_of_parameters(line: str, start: int) -> int:
    """Their brackets need not be balanced, as in `test[\\x1b[0m]`. Then what follows decides."""
    with contextlib.suppress(MalformedLine):
        end = _closing(line, start)
        if _LAST_BRACKET.match(line, end) or re.match(r"\]\s+(-|\S+\.py)", line[end:]):
            return end
    last = _LAST_BRACKET.search(line, start)
    return last.start() if last else _closing(line, start)


def _closing(line: str, start: int) -> int:
    """Inside brackets only brackets of the same kind count: parameters hold anything."""
    opener = line[start]
    closer = "]" if opener == "[" else ")"
    depth = 0
    for bracket in re.compile(f"[\\{opener}\\{closer}]").finditer(line, start):
        depth += 1 if bracket[0] == opener else -1
        if not depth:
            return bracket.start()
    raise MalformedLine(f"a {opener} is not closed", f"Add the closing {closer}.", is_unclosed=True)


def _paths_and_args(text: str, words: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    has_options = any(re.match(r"--?\w", word) for word in words)
    if not has_options:
        for word in words[1:]:
            if word.startswith("(") or word.upper().partition("(")[0] in MARKERS:
                raise MalformedLine(f"{word!r} follows the id", _SHAPE)
        first, *others = words
        ends_a_path = first.endswith((".py", "/")) or ".py::" in first
        same_top = all(word.partition("/")[0] == first.partition("/")[0] for word in others)
        if not others or not (ends_a_path or same_top):
            return (_normal(text),), ()  # spaces may be part of a folder's name
        if stray := next((word for word in others if not re.search(r"/|\.py", word)), None):
            raise MalformedLine(f"{stray!r} follows the id", suggest(stray, MARKERS, _SHAPE))
    try:
        args = tuple(word if _is_bare(word) else "".join(shlex.split(word)) for word in words)
    except ValueError as error:
        raise MalformedLine(str(error).lower(), _SHAPE) from None
    if curly := re.search("(?<!\\S)[\u201c\u2018]", text):
        raise MalformedLine(f"{curly[0]} is not a quote to pytest", 'Use straight quotes: ".')
    is_value = [False, *(arg.startswith("-") and not _FLAGS.fullmatch(arg) for arg in args)]
    paths = [arg for at, arg in enumerate(args) if not arg.startswith("-") and not is_value[at]]
    return tuple(map(_normal, paths)), args


def _is_bare(word: str) -> bool:
    return word[0] not in "\"'-"


def _normal(test: str) -> str:
    file, separator, rest = test.partition("::")
    if not rest.isascii():  # as Python does with names, in whichever form their accents were typed
        names, bracket, parameters = rest.partition("[")
        rest = unicodedata.normalize("NFC", names) + bracket + parameters
    return posixpath.normpath(file) + separator + rest


def _markers(rest: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    while marker := _MARKER.match(rest):
        name, text, after = marker[1], None, rest[marker.end() :]
        if after.startswith("("):
            end = _closing(after, 0)
            text, after = after[1:end].strip(), after[end + 1 :]
        fields |= _marker_fields(name, text)
        rest = f" {after}"
    if rest.strip() and not rest.strip().startswith("#"):
        fix = "Put a reason in parentheses, or a comment after #."
        raise MalformedLine(f"{rest.strip()!r} follows the marker", fix)
    return fields


def _marker_fields(name: str, text: str | None) -> dict[str, Any]:
    if name == "ISOLATION":
        return {"isolate": True}
    if name == "TIMEOUT":
        minutes = float(text) if text and re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) else 0
        if not 0 < minutes < math.inf:
            raise MalformedLine("TIMEOUT needs a number of minutes", "Write it as in TIMEOUT (90).")
        return {"timeout": minutes * 60}
    fields: dict[str, Any] = {name.lower(): text or ""}
    if until := re.search(r"\buntil:?\s+(\d+[-/.]\d+[-/.]\d+)\b", text or "", re.IGNORECASE):
        try:
            fields["until"] = date.fromisoformat(until[1])
        except ValueError:
            fix = "Write it as in until 2027-01-31."
            raise MalformedLine(f"{until[1]!r} is not a date", fix) from None
    return fields


def read_script(path: Path, name: str) -> Entry:
    """A script is one test, and its header may ask for time and GPUs."""
    headers: dict[str, int] = {}
    for number, line in enumerate(read_text(path, name).split("\n"), 1):
        if header := _HEADER.match(line):
            pattern, meaning = _HEADER_VALUES[header[1]]
            if not (value := re.fullmatch(pattern, header[2].partition("#")[0].strip(" \t\"'"))):
                message = f"{header[1]} cannot be {header[2].strip()!r}"
                raise UsageError(message, f"Give {meaning}.", Source(name, number))
            headers.setdefault(header[1], int(value[1]))
    timeout = headers["CI_TIMEOUT"] * 60.0 if "CI_TIMEOUT" in headers else None
    gpus = headers.get("GPU_COUNT")
    return Entry(id=name, source=Source(name), paths=(name,), timeout=timeout, gpus=gpus)


def read_durations(path: Path, name: str) -> dict[str, float]:
    """pytest-split's `.test_durations`, which gives first estimates until there is history."""
    fix = 'It should hold one object, as in {"tests/test_a.py::test_b": 1.5}.'
    try:
        values = json.loads(read_text(path, name))
    except json.JSONDecodeError as error:
        fix = odd_character(error.doc[error.pos : error.pos + 1]) or fix
        raise UsageError(f"not valid JSON: {error.msg}", fix, Source(name, error.lineno)) from None
    except (RecursionError, ValueError):
        raise UsageError("a value is too large or too deep", fix, Source(name)) from None
    if not isinstance(values, dict):
        raise UsageError("not a file of durations", fix, Source(name))
    durations = {}
    for test, seconds in values.items():
        if type(seconds) not in (int, float) or not 0 <= seconds < 1e9:
            raise UsageError(f"{test!r} takes {seconds!r}, not seconds", fix, Source(name))
        wrapped = _WRAPPED.fullmatch(test)
        durations[wrapped[1] if wrapped else test] = float(seconds)
    return durations
