"""A YAML file as PyYAML loads it, together with the line of each key."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from testyard.core.config.files import Key
from testyard.core.config.yaml_nodes import MERGE_TAG, compose, construct
from testyard.core.model.errors import Source, UsageError

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 30

PLACEHOLDER = re.compile(r"<[A-Za-z_][\w-]*>")


class YamlDocument:
    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.lines: dict[Key, int] = {}
        self.repeats: dict[int, tuple[str, int]] = {}  # by line: a key, and where it stood before
        self.unfilled: dict[Source, tuple[str, str]] = {}  # a key that was read, its placeholder
        self._visits = 0
        if len(text) > MAX_BYTES:
            raise UsageError("the config is larger than 1 MiB", "Split it.", Source(name))
        self.values: Any = None
        if node := compose(text, name):
            self._walk(node, (), 0)
            self.values = construct(node, name)

    @property
    def top(self) -> "YamlSection":
        return YamlSection(self, (), self.values)

    def source(self, key: Key) -> Source:
        while key and key not in self.lines:
            key = key[:-1]
        return Source(self.name, self.lines.get(key, 0))

    def _walk(self, node: yaml.Node, path: Key, depth: int) -> None:
        self._visits += 1
        if self._visits > MAX_VALUES or depth > MAX_DEPTH:
            message = f"it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels, counting aliases"
            raise UsageError(message, "Split it.", Source(self.name, node.start_mark.line + 1))
        if isinstance(node, yaml.SequenceNode):
            for at, item in enumerate(node.value):
                self.lines[*path, at] = item.start_mark.line + 1
                self._walk(item, (*path, at), depth + 1)
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    source = Source(self.name, key.start_mark.line + 1)
                    raise UsageError("a key must be a single value", "Put it in quotes.", source)
                line = key.start_mark.line + 1
                if key.value in seen and key.tag != MERGE_TAG:
                    self.repeats[line] = key.value, seen[key.value]
                seen[key.value] = self.lines[*path, key.value] = line
                self._walk(value, (*path, key.value), depth + 1)


class YamlSection:
    """A mapping, whose values are checked as they are asked for. A null is an absent key."""

    def __init__(self, document: YamlDocument, key: Key, values: Any) -> None:
        self._document = document
        self.key = key
        self.source = document.source(key)
        if not isinstance(values, dict | None):
            what = ".".join(map(str, key)) or "a serving config"
            raise UsageError(f"{what} must hold keys", "Check the indentation.", self.source)
        self.values: dict[Any, Any] = values or {}

    def source_of(self, *names: str) -> Source:
        return self._document.source((*self.key, *names))

    def section(self, name: str) -> "YamlSection":
        return YamlSection(self._document, (*self.key, name), self.values.get(name))

    def sections(self, name: str) -> list["YamlSection"]:
        items = self.values.get(name)
        if not items or not isinstance(items, list):
            raise self.wrong(name, "one or more items that start with '- '")
        key = (*self.key, name)
        return [YamlSection(self._document, (*key, n), one) for n, one in enumerate(items)]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        for key, text in _texts(value, (*self.key, name)):
            if found := PLACEHOLDER.search(text):
                self._document.unfilled[self._document.source(key)] = str(key[-1]), found[0]
            if "\0" in text:
                raise self.wrong(name, "free of NUL characters")
        return default if value is None else value

    def text(self, name: str, default: str | None = None) -> str:
        value = self.get(name, default)
        if type(value) not in (str, int, float) or (default is None and value == ""):
            raise self.wrong(name, "text")
        return str(value)

    def whole(
        self, name: str, default: int | None = None, least: int = 1, most: int = 10**8
    ) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(name, f"a whole number from {least} to {most:,}")
        return value

    def number(self, name: str, default: float, most: float) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise self.wrong(name, f"a number from 0 to {most:,}")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.wrong(name, "true or false")
        return value

    def wrong(self, name: str, expected: str) -> UsageError:
        path = ".".join(part for part in (*self.key, name) if isinstance(part, str))
        if (value := self.values.get(name)) is None:
            return UsageError(f"{path} is missing", f"Give {expected}.", self.source_of(name))
        fix = f"It is {repr(value)[:100]} now."
        return UsageError(f"{path} must be {expected}", fix, self.source_of(name))


def _texts(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(part, (*key, name))
