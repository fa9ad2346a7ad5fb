"""Test lists: test-db YAML with conditions, and plain text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from testyard.core.config.conditions import BOUNDS, Constraint, Range, Term, Wildcard, number
from testyard.core.config.files import read_text
from testyard.core.config.lines import parse_line, parse_lines
from testyard.core.config.yaml_nodes import compose
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.stage import Entry

_MAX_MERGES = 32
_VERSION = "0.0.1"
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


class Block(Struct, frozen=True):
    source: Source
    constraints: tuple[Constraint, ...]
    entries: tuple[Entry, ...]


class TestList(Struct, frozen=True):
    name: str
    source: Source
    blocks: tuple[Block, ...]
    errors: tuple[UsageError, ...]  # its malformed lines


def read_lists(path: Path, name: str) -> list[TestList]:
    text = read_text(path, name)
    if path.suffix.lower() in (".yml", ".yaml"):
        return _YamlReader(name).lists(text)
    lines = list(parse_lines(text, name))
    entries = tuple(line for line in lines if isinstance(line, Entry))
    errors = tuple(line for line in lines if isinstance(line, UsageError))
    return [TestList(path.stem, Source(name), (Block(Source(name), (), entries),), errors)]


class _YamlReader:
    """Works on nodes: loading would lose lines, hide repeated keys and read 3.10 as 3.1."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._errors: list[UsageError] = []

    def lists(self, text: str) -> list[TestList]:
        top = compose(text, self._name)
        lists = []
        for key, (source, node) in self._mapping(top, "a list file").items() if top else ():
            if key != "version":
                self._errors = []
                blocks = tuple(map(self._block, self._sequence(node, f"the list {key!r}")))
                lists.append(TestList(key, source, blocks, tuple(self._errors)))
            elif self._scalar(node, key) != _VERSION:
                raise UsageError("unknown version", f"Write version: {_VERSION}.", source)
        return lists

    def _block(self, node: yaml.Node) -> Block:
        keys = self._mapping(node, "a block", ("condition", "tests"))
        constraints = tuple(self._constraints(keys["condition"][1])) if "condition" in keys else ()
        lines = self._sequence(keys["tests"][1], "tests") if "tests" in keys else []
        return Block(self._source(node), constraints, tuple(filter(None, map(self._entry, lines))))

    def _entry(self, node: yaml.Node) -> Entry | None:
        try:
            if not isinstance(node, yaml.ScalarNode):
                fix = "Put the whole line in quotes: YAML reads ': ' as the start of a value."
                raise UsageError("malformed line: it is not text", fix, self._source(node))
            return parse_line(node.value, self._source(node))
        except UsageError as error:
            if "is not closed" in error.message:
                error.fix += " If the line holds ' #', put it in quotes: YAML cuts it there."
            self._errors.append(error)
            return None

    def _constraints(self, node: yaml.Node) -> Iterator[Constraint]:
        kinds = self._mapping(node, "a condition", ("terms", "ranges", "wildcards"))
        for kind, (_, keys) in kinds.items():
            for key, (source, value) in self._mapping(keys, kind).items():
                if kind == "terms":
                    yield Term(key, source, self._scalar(value, key))
                elif kind == "ranges":
                    yield Range(key, source, dict(self._bounds(value, key)))
                else:
                    is_one = isinstance(value, yaml.ScalarNode)
                    patterns = [value] if is_one else self._sequence(value, key)
                    yield Wildcard(key, source, tuple(self._scalar(one, key) for one in patterns))

    def _bounds(self, node: yaml.Node, key: str) -> Iterator[tuple[str, float]]:
        for bound, (source, value) in self._mapping(
            node, f"the range of {key}", (*BOUNDS,)
        ).items():
            if (limit := number(self._scalar(value, bound))) is None:
                raise UsageError(f"{value.value!r} is not a number", "Write digits alone.", source)
            yield bound, limit

    def _mapping(
        self, node: yaml.Node, what: str, allowed: tuple[str, ...] = (), depth: int = 0
    ) -> dict[str, tuple[Source, yaml.Node]]:
        own: dict[str, tuple[Source, yaml.Node]] = {}
        merged: dict[str, tuple[Source, yaml.Node]] = {}
        for key_node, value in self._children(node, yaml.MappingNode, f"{what} must hold keys"):
            key, source = self._scalar(key_node, "a key"), self._source(key_node)
            if key_node.tag == _MERGE and depth < _MAX_MERGES:
                for one in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, found in self._mapping(one, what, allowed, depth + 1).items():
                        merged.setdefault(name, found)
            elif key in own or key_node.tag == _MERGE:
                fix = "Join the two: YAML would keep only the last."
                raise UsageError(f"{key!r} stands twice in {what}", fix, source)
            elif allowed and key not in allowed:
                raise UsageError(f"unknown key {key!r} in {what}", suggest(key, allowed), source)
            else:
                own[key] = source, value
        return merged | own

    def _sequence(self, node: yaml.Node, what: str) -> list[yaml.Node]:
        return self._children(
            node, yaml.SequenceNode, f"{what} must hold items that start with '- '"
        )

    def _children(self, node: yaml.Node, kind: type[yaml.Node], rule: str) -> list[Any]:
        if node.tag == _NULL:
            return []
        if not isinstance(node, kind):
            raise UsageError(rule, "Check the indentation.", self._source(node))
        return list(node.value)

    def _scalar(self, node: yaml.Node, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise UsageError(f"{what} must be a single value", source=self._source(node))
        return str(node.value)

    def _source(self, node: yaml.Node) -> Source:
        return Source(self._name, node.start_mark.line + 1)
