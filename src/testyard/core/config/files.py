"""Reads the files that users write: text of a bounded size, and TOML that knows its lines.

Every reader of a config, in the core or in a feature, starts here. A `Table` converts its keys to
typed values, and an error gives the file, the line and the fix.
"""

import io
import os
import re
import tomllib
import typing
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.units import Bytes, Seconds, format_size, parse_duration, parse_size

MAX_BYTES = 64 << 20
MAX_LINES = 2_000_000

Key = tuple[str | int, ...]

_MAX_TOML_BYTES = 4 << 20
MAX_DOTS = 100  # tomllib's time and memory grow with the square of a key's parts
_LOOKED_AHEAD = 200  # lines, for an element that escapes may have made unrecognisable

_NAME = r"""[\w-]+|"[^"]*"|'[^']*'"""
_DOTTED = rf"(?:{_NAME})(?:\s*\.\s*(?:{_NAME}))*"
_HEADER = re.compile(rf"\s*(\[\[?)\s*({_DOTTED})\s*\]\]?\s*(#.*)?$")
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED})\s*=")
_DEEP_KEY = re.compile(rf"""(?<![\w"'-])(?:(?>{_NAME})[ \t]*+\.[ \t]*+){{{MAX_DOTS}}}""")
_WORDS = {"str": "text", "int": "a whole number", "float": "a number", "bool": "true or false"}
_WORDS |= {"array": "a list", "object": "a table"}


def shown(path: Path, root: Path) -> str:
    """A path as messages give it."""
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def stays_inside(path: Path, root: Path) -> bool:
    """Wherever its links lead. git's own files are outside."""
    real, top = Path(os.path.realpath(path)), Path(os.path.realpath(root))
    return real.is_relative_to(top) and ".git" not in real.relative_to(top).parts


def read_text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            is_small = 0 < os.fstat(file.fileno()).st_size <= MAX_BYTES  # a pipe tells no size
            data = file.read() if is_small else file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"the file is larger than {MAX_BYTES >> 20} MiB", source=Source(name))
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fix = "Save it with the UTF-8 encoding."
        raise UsageError("the file is not UTF-8 text", fix, Source(name, line)) from None
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}", source=Source(name)) from None
    if text.count("\n") > MAX_LINES:
        raise UsageError(f"the file has more than {MAX_LINES:,} lines", "Split it.", Source(name))
    return text


def write_config(path: Path, text: str, fix: str, replace: bool = False) -> None:
    """`fix` says what to do about a file that is there already."""
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with path.open("w" if replace else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists already", fix) from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def decode(data: bytes) -> str:
    """For a file that cannot be corrected, such as one of a commit: bad bytes are replaced."""
    return without_bom(data.decode(errors="replace"))


def without_bom(text: str) -> str:
    """Some editors begin a file with a byte order mark, which is no part of its text."""
    return text.removeprefix("\ufeff")


def odd_character(line: str) -> str:
    """A fix for what comes along with pasted text, and looks like what it is not."""
    found = re.search("[\xa0\u2000-\u200f\u2018-\u201f\u202f\u2060\u3000\ufeff]", line)
    if not found:
        return ""
    return f"It holds a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}). Retype it."


def is_usable_glob(pattern: str) -> bool:
    """It is relative, and `**` stands only for whole folder names."""
    return bool(pattern.strip("./")) and not re.search(r"^/|[^/]\*\*|\*\*[^/]", pattern)


def expand(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The files that match, each once: in the patterns' order, then by name."""
    found = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return list(dict.fromkeys(path for path in found if path.is_file()))


class Document:
    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.lines = text.split("\n")
        self._check_limits(text)
        try:
            self.values = tomllib.loads(text)
        except RecursionError:
            raise UsageError("values are nested too deeply", source=Source(name)) from None
        except tomllib.TOMLDecodeError as error:
            what, _, where = str(error).partition(" (at ")
            found = re.search(r"line (\d+)", where)
            line = int(found[1]) if found else len(text.rstrip().split("\n"))
            fix = f"Correct this line: {self.lines[line - 1].strip()[:200]}"
            fix = f"{fix}\n{odd_character(self.lines[line - 1])}".strip()
            raise UsageError(f"not valid TOML: {what}", fix, Source(name, line)) from None
        except ValueError:
            raise UsageError("a number has too many digits", source=Source(name)) from None
        self._line_of = dict(self._scan())

    def _check_limits(self, text: str) -> None:
        if len(text) > _MAX_TOML_BYTES:
            message = f"it is larger than {format_size(_MAX_TOML_BYTES)}"
            raise UsageError(message, "Move tests to lists.", Source(self.name))
        for number, line in enumerate(self.lines, 1):
            if line.count(".") >= MAX_DOTS and _DEEP_KEY.search(line):
                message = f"a key has more than {MAX_DOTS} parts"
                raise UsageError(message, source=Source(self.name, number))

    @classmethod
    def read(cls, path: Path, name: str) -> "Document":
        return cls(read_text(path, name), name)

    @property
    def top(self) -> "Table":
        return Table(self, (), self.values)

    def source(self, key: Key) -> Source:
        while key and key not in self._line_of:
            key = key[:-1]
        return Source(self.name, self._line_of.get(key, 0))

    def _scan(self) -> Iterator[tuple[Key, int]]:
        """tomllib keeps no positions. The text is valid by now, so its lines tell enough."""
        table: Key = ()
        latest: dict[Key, int] = {}  # the current element of each array of tables
        in_string = False
        for number, line in enumerate(self.lines, 1):
            if not in_string and (header := _HEADER.match(line)):
                table = ()
                *parents, last = _names(header[2])
                for name in parents:
                    table = (*table, name)
                    if len(table) == 1 and table not in latest:
                        yield table, number
                    table = (*table, latest[table]) if table in latest else table
                table = (*table, last)
                if header[1] == "[[":
                    latest[table] = latest.get(table, -1) + 1
                    if not latest[table]:
                        yield table, number
                    table = (*table, latest[table])
                yield table, number
            elif not in_string and (assignment := _ASSIGNMENT.match(line)):
                names = _names(assignment[1])
                yield from (((*table, *names[: end + 1]), number) for end in range(len(names)))
            in_string ^= (line.count('"""') + line.count("'''")) % 2 == 1


def _names(dotted: str) -> list[str]:
    return [name.strip("\"'") for name in re.findall(_NAME, dotted)]


class Setting(msgspec.Struct, frozen=True):
    value: Any
    source: Source
    document: Document

    def sources_of(self, texts: Iterable[str]) -> Iterator[Source]:
        """The line of each element of a list, which may span several."""
        lines = self.document.lines
        at, column = max(0, self.source.line - 1), 0
        for text in texts:
            quoted = (f'"{text}"', f"'{text}'", msgspec.json.encode(text).decode())
            for number in range(at, min(at + _LOOKED_AHEAD, len(lines))):
                start = column if number == at else 0
                if (found := max(lines[number].find(one, start) for one in quoted)) >= 0:
                    at, column = number, found + len(text)
                    break
            yield Source(self.source.path, at + 1)


def merge_settings(layers: list[dict[str, Setting]]) -> dict[str, Setting]:
    """Later layers win. Tables, such as `env`, are merged key by key."""
    merged: dict[str, Setting] = {}
    for layer in layers:
        for key, setting in layer.items():
            if key in merged and isinstance(setting.value, dict):
                setting = msgspec.structs.replace(setting, value=merged[key].value | setting.value)
            merged[key] = setting
    return merged


class Table:
    def __init__(self, document: Document, key: Key, values: dict[str, Any]) -> None:
        self._document = document
        self._key = key
        self._values = values

    @property
    def source(self) -> Source:
        return self._document.source(self._key)

    def _source_of(self, name: str) -> Source:
        return self._document.source((*self._key, name))

    def allow_only(self, names: typing.Collection[str], where: str) -> None:
        for name in self._values:
            if name not in names:
                fix = suggest(name, names, f"The keys there are: {', '.join(sorted(names))}.")
                raise UsageError(f"unknown key {name!r} in {where}", fix, self._source_of(name))

    def table(self, name: str) -> "Table":
        values = self._values.get(name, {})
        if not isinstance(values, dict):
            header = ".".join(map(str, (*self._key, name)))
            fix = f"Write it as [{header}], with its keys on the lines below."
            raise UsageError(f"{name!r} must be a table", fix, self._source_of(name))
        return Table(self._document, (*self._key, name), values)

    def named_tables(self, name: str) -> dict[str, "Table"]:
        parent = self.table(name)
        for key, value in parent._values.items():
            if not isinstance(value, dict):
                fix = f"Give it a name: [{name}.NAME]."
                raise UsageError(f"{key!r} belongs to no {name}", fix, parent._source_of(key))
        return {key: parent.table(key) for key in parent._values}

    def array(self, name: str) -> list["Table"]:
        values = self._values.get(name, [])
        if not isinstance(values, list) or not all(isinstance(one, dict) for one in values):
            header = ".".join(map(str, (*self._key, name)))
            fix = f"Start each one with [[{header}]], in double brackets."
            raise UsageError(f"{name!r} must be a list of tables", fix, self._source_of(name))
        return [Table(self._document, (*self._key, name, n), one) for n, one in enumerate(values)]

    def settings(self, types: Mapping[str, Any], where: str) -> dict[str, Setting]:
        self.allow_only(types, where)
        settings = {}
        for name, value in self._values.items():
            source = self._source_of(name)
            converted = convert(name, value, types[name], source)
            settings[name] = Setting(converted, source, self._document)
        return settings


@cache
def key_types(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def convert(name: str, value: Any, kind: Any, source: Source) -> Any:
    options = (kind, *typing.get_args(kind))
    if "\\u0000" in msgspec.json.encode(value).decode().replace("\\\\", ""):
        raise UsageError(f"{name} holds a NUL character", "Remove it.", source)
    try:
        if Seconds in options:
            return parse_duration(str(value))
        if Bytes in options:
            return parse_size(str(value))
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _wrong_value(name, value, options, str(error), source) from None
    except ValueError as error:
        raise UsageError(f"{name}: {error}", source=source) from None


def _wrong_value(
    name: str, value: Any, options: tuple[Any, ...], error: str, source: Source
) -> UsageError:
    for option in options:
        if typing.get_origin(option) is typing.Literal:
            choices = typing.get_args(option)
            fix = f"Choose from: {', '.join(choices)}."
            return UsageError(f"{name} cannot be {value!r}", fix, source)
    expected, _, rest = error.removeprefix("Expected ").partition(", got ")
    expected = re.sub(r"\w+", lambda word: _WORDS.get(word[0], word[0]), expected)
    expected = expected.replace("`", "").replace(" | null", "").replace(" |", " or")
    subject = f"each value of {name}" if " - at " in rest else name
    fix = f"It is {msgspec.json.encode(value).decode()[:200]} now."
    if isinstance(value, str) and expected == "a list":
        fix = f"Write {name} = [{msgspec.json.encode(value).decode()}]."
    elif expected == "text":
        fix += " Text stands in quotes."
    return UsageError(f"{subject} must be {expected}", fix, source)
