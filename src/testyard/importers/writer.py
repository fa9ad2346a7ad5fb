"""Writes TOML for people to read. No key, value or comment can leave its place."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

Value = str | int | bool | Sequence[str] | Mapping[str, str]

_WIDTH = 100


class Section(Struct, frozen=True):
    path: tuple[str, ...]  # ("pool", "h100"); ("stage",) is one of an array
    values: dict[str, Value]
    comment: str = ""


def render(heading: str, sections: Iterable[Section]) -> str:
    blocks = [_comment(heading), *map(_section, sections)]
    return "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def _section(section: Section) -> list[str]:
    header = ".".join(map(_key, section.path))
    lines = ["[[stage]]" if section.path == ("stage",) else f"[{header}]"]
    for key, value in section.values.items():
        lines += _assignment(key, value)
    return _comment(section.comment) + lines


def _comment(text: str) -> list[str]:
    plain = "".join(char if char.isprintable() else " " for char in text)
    lines = textwrap.wrap(plain, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _assignment(key: str, value: Value) -> Iterator[str]:
    line = f"{_key(key)} = {_value(value)}"
    if len(line) <= _WIDTH or isinstance(value, str | int | Mapping):
        yield line
    else:
        yield f"{_key(key)} = ["
        yield from (f"    {_value(one)}," for one in value)
        yield "]"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Value) -> str:
    if isinstance(value, str | int):
        # JSON's escapes are TOML's, but it leaves DEL as it is.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_value(to)}" for key, to in value.items()) + " }"
    return "[" + ", ".join(map(_value, value)) + "]"
