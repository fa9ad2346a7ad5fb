"""Strings that know where each character was written, and which of their parts are unknown."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain

from testyard.core.model.errors import Source

UNKNOWN = "\ue000"  # stands for the `$` of a value that only a real build would know
NO_SOURCE = Source("")
MAX_LENGTH = 1 << 16  # of a computed value; variables that double each other stop here


class Text(str):
    """So a version that passes through arguments and scripts is reported where it was typed."""

    __slots__ = ("sources",)
    sources: Sequence[Source]

    def __new__(cls, value: str = "", source: Source | Sequence[Source] = NO_SOURCE) -> "Text":
        text = super().__new__(cls, value)
        text.sources = (source,) * len(value) if isinstance(source, Source) else source
        return text

    @classmethod
    def of_file(cls, value: str, path: str) -> "Text":
        sources: list[Source] = []
        for number, line in enumerate(value.split("\n"), 1):
            sources += [Source(path, number)] * (len(line) + 1)
        return cls(value, sources[: len(value)])

    @classmethod
    def unknown(cls, name: str, source: Source = NO_SOURCE) -> "Text":
        return cls(UNKNOWN + "{" + re.sub(r"[^\w.-]+", "_", name)[:60] + "}", source)

    @property
    def known(self) -> bool:
        return UNKNOWN not in self

    @property
    def shown(self) -> str:
        return shown(self)

    @property
    def source(self) -> Source:
        """Of the first digit, if there is one: that is the part which people change."""
        digit = re.search(r"\d", self)
        return self.at(digit.start() if digit else 0)

    def at(self, index: int) -> Source:
        return self.sources[index] if index < len(self.sources) else NO_SOURCE

    def cut(self, start: int, end: int | None = None) -> "Text":
        return Text(self[start:end], self.sources[start:end])

    def group(self, found: re.Match[str], group: int | str = 0) -> "Text":
        return self.cut(*found.span(group))

    def trimmed(self, characters: str | None = None) -> "Text":
        return self.cut(len(self) - len(self.lstrip(characters)), len(self.rstrip(characters)))

    def pieces(self, pattern: str = r"\S+") -> list["Text"]:
        return [self.group(found) for found in re.finditer(pattern, self)]

    def lines(self) -> list["Text"]:
        """Those that are not empty."""
        return self.pieces(r"[^\n]+")

    def around(self, separator: str) -> tuple["Text", "Text | None"]:
        at = self.find(separator)
        return (self, None) if at < 0 else (self.cut(0, at), self.cut(at + len(separator)))


def shown(text: str) -> str:
    return text.replace(UNKNOWN, "$")


def assigned(words: Iterable[Text]) -> list[tuple[Text, Text]]:
    """The name and the value of each word that reads NAME=VALUE."""
    pairs = (word.around("=") for word in words)
    return [(name, value) for name, value in pairs if value is not None]


def joined(parts: Iterable[Text], separator: str = "") -> Text:
    items = list(parts)
    if len(items) == 1:
        return items[0]
    if separator:
        items = [one for item in items for one in (Text(separator, item.at(0)), item)][1:]
    return Text("".join(items), tuple(chain.from_iterable(item.sources for item in items)))
