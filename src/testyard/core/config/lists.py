"""Test lists: plain text, or test-db YAML whose blocks hold under conditions.

The project's config reads the lists, and holds each block's conditions against a stage's facts,
which come from `pools.py`. Each line is parsed in `entries.py`.
"""

import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from testyard.core.config.entries import parse_line, parse_lines
from testyard.core.config.files import read_text
from testyard.core.config.yaml_nodes import MERGE_TAG, NULL_TAG, compose
from testyard.core.model.errors import MalformedLine, Source, UsageError, suggest
from testyard.core.model.gpus import find_gpu
from testyard.core.model.stage import Entry, Fact

_BOUNDS = {"gte": operator.ge, "lte": operator.le, "gt": operator.gt, "lt": operator.lt}
_SIGNS = {"gte": ">=", "lte": "<=", "gt": ">", "lt": "<"}
_FOREIGN = re.compile(r"^[!^<>=~]|[|,{}\\]|\$$")  # the signs of other languages of patterns
_CAPABILITY = "compute_capability"

_MAX_MERGES = 32
_VERSION = "0.0.1"


class Term(Struct, frozen=True):
    key: str
    source: Source
    value: str

    def holds(self, fact: Fact) -> bool:
        if self.key == "gpu" and (model := find_gpu(self.value)) and model.product == fact:
            return True
        if self.key == _CAPABILITY:
            fact = _number(str(fact)) or fact
        is_number = not isinstance(fact, str | bool) and _number(self.value) == fact
        return is_number or _plain(self.value) == _plain(str(fact))

    @property
    def flaw(self) -> str:
        """Why it may miss what its writer meant."""
        if "*" in self.value or _FOREIGN.search(self.value):
            return "A term is one exact value. Use wildcards or ranges."
        return _flaw_of_capability(self.key, [_number(self.value) or 0])

    def __str__(self) -> str:
        return f"{self.key} = {self.value}"


class Range(Struct, frozen=True):
    key: str
    source: Source
    bounds: dict[str, float]

    def holds(self, fact: Fact) -> bool:
        value = _number(str(fact))
        return value is not None and all(_BOUNDS[op](value, to) for op, to in self.bounds.items())

    @property
    def flaw(self) -> str:
        return _flaw_of_capability(self.key, self.bounds.values())

    def __str__(self) -> str:
        if self.bounds.get("gte", "") == self.bounds.get("lte"):
            return f"{self.key} = {self.bounds['gte']:g}"
        return " and ".join(f"{self.key} {_SIGNS[op]} {to:g}" for op, to in self.bounds.items())


class Wildcard(Struct, frozen=True):
    key: str
    source: Source
    patterns: tuple[str, ...]

    def holds(self, fact: Fact) -> bool:
        name = str(fact).lower()
        # nvidia-smi prints the maker too.
        names = (_plain(name), f"nvidia{_plain(name)}") if self.key == "gpu" else ()
        return any(
            fnmatchcase(name, one.lower())
            or any(fnmatchcase(plain, _plain(one)) for plain in names if "nvidia" in one.lower())
            or Term(self.key, self.source, one).holds(fact)
            for one in self.patterns
        )

    @property
    def flaw(self) -> str:
        if any(_FOREIGN.search(one) or re.search(r"(?<!\d)\.\*", one) for one in self.patterns):
            return "Only *, ? and [] are special. List each alternative on its own."
        return ""

    def __str__(self) -> str:
        return f"{self.key} like {' or '.join(self.patterns)}"


Constraint = Term | Range | Wildcard


def unmet(constraints: tuple[Constraint, ...], facts: Mapping[str, Fact]) -> list[Constraint]:
    """A constraint on a key that the facts lack is met."""
    return [one for one in constraints if one.key in facts and not one.holds(facts[one.key])]


def _flaw_of_capability(key: str, values: Iterable[float]) -> str:
    is_scaled = key == _CAPABILITY and any(value >= 50 for value in values)
    return "Write a compute capability with its point, as 9.0." if is_scaled else ""


def _plain(text: str) -> str:
    """`Pre-Merge` means `pre_merge`."""
    text = unicodedata.normalize("NFKC", text).lower()
    return re.sub(r"(?<=\D)[-_ ]|[-_ ](?=\D)", "", text).strip()


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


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
                raise MalformedLine("it is not text", fix, self._source(node))
            return parse_line(node.value, self._source(node))
        except UsageError as error:
            if isinstance(error, MalformedLine) and error.is_unclosed:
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
        bounds = self._mapping(node, f"the range of {key}", (*_BOUNDS,))
        for bound, (source, value) in bounds.items():
            if (limit := _number(self._scalar(value, bound))) is None:
                raise UsageError(f"{value.value!r} is not a number", "Write digits alone.", source)
            yield bound, limit

    def _mapping(
        self, node: yaml.Node, what: str, allowed: tuple[str, ...] = (), depth: int = 0
    ) -> dict[str, tuple[Source, yaml.Node]]:
        own: dict[str, tuple[Source, yaml.Node]] = {}
        merged: dict[str, tuple[Source, yaml.Node]] = {}
        for key_node, value in self._children(node, yaml.MappingNode, f"{what} must hold keys"):
            key, source = self._scalar(key_node, "a key"), self._source(key_node)
            if key_node.tag == MERGE_TAG and depth < _MAX_MERGES:
                for one in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, found in self._mapping(one, what, allowed, depth + 1).items():
                        merged.setdefault(name, found)
            elif key in own or key_node.tag == MERGE_TAG:
                fix = "Join the two: YAML would keep only the last."
                raise UsageError(f"{key!r} stands twice in {what}", fix, source)
            elif allowed and key not in allowed:
                raise UsageError(f"unknown key {key!r} in {what}", suggest(key, allowed), source)
            else:
                own[key] = source, value
        return merged | own

    def _sequence(self, node: yaml.Node, what: str) -> list[yaml.Node]:
        rule = f"{what} must hold items that start with '- '"
        return self._children(node, yaml.SequenceNode, rule)

    def _children(self, node: yaml.Node, kind: type[yaml.Node], rule: str) -> list[Any]:
        if node.tag == NULL_TAG:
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
