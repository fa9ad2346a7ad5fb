"""TOML as mappings, lists and `Text`, so that each string keeps its line."""

import re
from functools import lru_cache

import tomli

from testyard.core.model.errors import Source
from testyard.stack.files import Unreadable
from testyard.stack.text import Text
from testyard.stack.yaml_values import Node, mapping

_MARK = "\ue001"
_STRING = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_TOKEN = re.compile(
    rf"""(?m)#.*|^[ \t]*+\[\[?(?:[\w. \t-]|{_STRING})++\]\]?[ \t]*+(?=#|$)"""
    r"""|\"{3}(?:[^\\]|\\[\s\S])*?\"{3,5}|'{3}[\s\S]*?'{3,5}"""
    rf"""|(?:{_STRING})(?=[ \t]*+[=.])|(?P<value>{_STRING})"""
)


def read_toml(text: Text) -> dict[str, Node]:
    """The result is shared between callers. A string of several lines gets the file's first."""
    return _read(text, text.at(0))


@lru_cache(maxsize=16)
def _read(text: Text, start: Source) -> dict[str, Node]:
    """tomli keeps no positions, so each string carries its offset through the parser."""

    def marked(token: re.Match[str]) -> str:
        value = token["value"]
        return f"{value[:-1]}{_MARK}{token.start()}{value[-1]}" if value else token[0]

    def convert(value: object) -> Node:
        if isinstance(value, dict):
            return {key: convert(one) for key, one in value.items()}
        if isinstance(value, list):
            return [convert(one) for one in value]
        plain, mark, offset = str(value).rpartition(_MARK)
        return Text(plain, text.at(int(offset))) if mark else Text(offset, start)

    try:
        tomli.loads(text)  # Only valid text splits into the right tokens, and in linear time.
        return mapping(convert(tomli.loads(_TOKEN.sub(marked, text))))
    except tomli.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")[: int(line[1]) - 1] if line else []
        where = text.at(min(sum(len(one) + 1 for one in lines), len(text) - 1))
        raise Unreadable("it is not valid TOML", where) from None


def table(node: Node, *keys: str) -> dict[str, Node]:
    for key in keys:
        node = mapping(node).get(key, {})
        if not isinstance(node, dict):
            raise TypeError(f"{key} is no table")
    return mapping(node)


def is_true(node: Node | None) -> bool:
    return node == "True"
