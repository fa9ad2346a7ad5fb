"""Splits a program's arguments into options and operands."""

from collections.abc import Sequence

from testyard.stack.text import Text


class Options:
    def __init__(self, words: Sequence[Text], valued: str = "") -> None:
        """`valued` lists the options that take a value, separated by blanks."""
        self.given: list[tuple[str, Text]] = []
        self.operands: list[Text] = []
        takes_value = valued.split()
        rest = iter(words)
        for word in rest:
            name, value = word.around("=")
            if word in takes_value:
                self.given.append((word, next(rest, Text())))
            elif word[:2] in takes_value:
                self.given.append((word[:2], word.cut(3 if word[2] == "=" else 2)))
            elif word.startswith("-") and word != "-":
                self.given.append((name, value or Text()))
            else:
                self.operands.append(word)

    def all(self, *names: str) -> list[Text]:
        return [value for name, value in self.given if name in names]

    def last(self, *names: str) -> Text | None:
        return next(reversed(self.all(*names)), None)

    def has(self, *names: str) -> bool:
        return bool(self.all(*names))
