"""YAML and JSON as mappings, lists and `Text`, so that each value keeps its line."""

import re
from typing import TypeAlias

import yaml

from testyard.core.config.yaml_nodes import compose_all
from testyard.core.model.errors import UsageError
from testyard.stack.files import Unreadable
from testyard.stack.text import Text, joined

Node: TypeAlias = Text | list["Node"] | dict[str, "Node"]

_MAX_VALUES = 100_000  # aliases of aliases make a few lines stand for billions


class _Document:
    def __init__(self, text: Text) -> None:
        self._text = text
        self._starts = [0, *(found.end() for found in re.finditer("\n", text))]
        self._left = _MAX_VALUES
        # YAML counts these as line ends, which editors do not.
        plain = re.sub("[\r\x85\u2028\u2029]", " ", text)
        try:
            documents = compose_all(plain, "")
        except UsageError as error:
            line = max(error.source.line - 1, 0) if error.source else 0
            where = text.at(min(self.offset(line), len(text) - 1))
            raise Unreadable("it is not valid YAML", where) from None
        self.root = documents[-1] if documents else None

    def offset(self, line: int, column: int = 0) -> int:
        return self._starts[min(line, len(self._starts) - 1)] + column

    def convert(self, node: yaml.Node, numbers: bool) -> Node:
        self._left -= 1
        if self._left < 0:
            raise Unreadable("it holds too many values", self._text.at(0))
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, numbers)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, numbers) for item in node.value]
        pairs = {str(key.value): self.convert(value, numbers) for key, value in node.value}
        for merged in items(pairs.pop("<<", None)):
            pairs = mapping(merged) | pairs
        return pairs

    def _scalar(self, node: yaml.ScalarNode, numbers: bool) -> Text:
        line, value = node.start_mark.line, node.value
        if node.style == "|":
            rows = enumerate(value.splitlines(keepends=True), line + 1)
            return joined(Text(row, self._text.at(self.offset(at))) for at, row in rows)
        if node.tag.endswith(":null"):
            value = ""
        elif numbers and node.tag.endswith(":float") and re.fullmatch(r"\d+\.\d+", value):
            value = value.rstrip("0").rstrip(".")
        return Text(value, self._text.at(self.offset(line, node.start_mark.column)))


def read_yaml(text: Text, numbers: bool = False) -> Node:
    """With `numbers`, an unquoted 3.10 is 3.1, as GitHub reads it."""
    document = _Document(text)
    return document.convert(document.root, numbers) if document.root else {}


def select_json(text: Text, keys: list[str]) -> Text | None:
    """The part of the text that holds the value at that path."""
    try:
        document = _Document(text)
    except Unreadable:
        return None
    node = document.root
    for wanted in keys:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        node = next((value for key, value in pairs if key.value == wanted), None)
    if node is None:
        return None
    start, end = (document.offset(m.line, m.column) for m in (node.start_mark, node.end_mark))
    return Text(text[start:end].replace("\n", " "), text.sources[start:end])


def mapping(node: Node | None) -> dict[str, Node]:
    return node if isinstance(node, dict) else {}


def items(node: Node | None) -> list[Node]:
    return node if isinstance(node, list) else [node] if node else []


def scalar(node: Node | None) -> Text:
    return node if isinstance(node, Text) else Text()


def strings(node: Node | None) -> list[Text]:
    return [one for one in items(node) if isinstance(one, Text)]


def scalars(node: Node | None) -> dict[str, Text]:
    return {key: value for key, value in mapping(node).items() if isinstance(value, Text)}
