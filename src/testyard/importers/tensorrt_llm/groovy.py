"""Finds literal lists, maps and call arguments in Groovy, without running or understanding it."""

import re
from collections.abc import Iterator

from msgspec import Struct

from testyard.core.model.errors import Source, UsageError

# Elsewhere on a line, `/*` is more often part of a glob in a string than a comment.
_BLOCK_COMMENT = re.compile(r"^[ \t]*/\*.*?(?:\*/|\Z)", re.MULTILINE | re.DOTALL)
_TOKEN = re.compile(
    r"""(?P<blank>\s+|//[^\n]*|/\*.*?(?:\*/|\Z))
    |(?P<text>"[^"\\$\n]*"(?!")|'[^'\\\n]*'(?!'))
    |(?P<number>[0-9]{1,9}\b)
    |"{3}.*?"{3}|'{3}.*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|.""",
    re.VERBOSE | re.DOTALL,
)
_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
# Within one line, so that a stray quote or `/*` cannot hide the lines after it.
_STRING_OR_COMMENT = re.compile(rf"(?P<string>{_STRING})|//.*|/\*.*?\*/")
_MORE = re.compile(r"\s*(?:[+?]|<<|\.(?:plus|collect\w*)\b)")
_OPENERS, _CLOSERS = ("[", "(", "{"), ("]", ")", "}")


class Item(Struct):
    """What stands between two commas."""

    source: Source
    key: str | None = None
    parts: list["str | int | list[Item] | None"] = []  # None: anything but a literal

    @property
    def value(self) -> "str | int | list[Item] | None":
        """None if only running the code could tell."""
        return self.parts[0] if len(self.parts) == 1 else None

    @property
    def items(self) -> list["Item"]:
        return self.value if isinstance(self.value, list) else []


class Assignment(Struct, frozen=True):
    name: str
    source: Source
    extends: bool  # += and the like, rather than =
    function: str | None  # "" for a literal in brackets, None for any other expression
    start: int


class Script:
    def __init__(self, text: str, name: str) -> None:
        self._text = _BLOCK_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
        self._name = name
        self._code = _STRING_OR_COMMENT.sub(_blanked, self._text)
        self._seen: list[range] = []  # what `assignments` and `items` have handed out

    def _source(self, offset: int) -> Source:
        return Source(self._name, self._text.count("\n", 0, offset) + 1)

    def rest_of_line(self, assignment: Assignment) -> str:
        return self._code[assignment.start :].partition("\n")[0]

    def unseen(self, pattern: str) -> list[Source]:
        """The matches outside all that has been read. Each string is `""`, with spaces after it."""
        starts = (found.start() for found in re.finditer(pattern, self._code))
        return [self._source(at) for at in starts if not any(at in one for one in self._seen)]

    def continuations(self) -> list[Source]:
        """Where an expression goes on after a literal or a call that has been read."""
        ends = (one.stop for one in self._seen if self._code[one.stop - 1] in _CLOSERS)
        return [self._source(more.end()) for at in ends if (more := _MORE.match(self._code, at))]

    def assignments(self, names: str) -> Iterator[Assignment]:
        """Those that begin a line, to the variables that the expression `names` matches."""
        statement = (
            rf"^[ \t]*(?:def[ \t]+)?(?P<name>{names})"
            r"(?:[ \t]*(?P<sign>\+?=(?!=)|<<)\s*(?:(?P<function>\w+(?=[ \t]*\()|(?=\[))[ \t]*)?"
            r"|\.put|\[.*\][ \t]*=(?!=))"
        )
        for found in re.finditer(statement, self._text, re.MULTILINE):
            self._seen.append(range(*found.span()))
            source, extends = self._source(found.start()), found["sign"] != "="
            yield Assignment(found["name"], source, extends, found["function"], found.end())

    def items(self, assignment: Assignment) -> list[Item]:
        """Of its literal, or the arguments of its call."""
        if assignment.function is None:
            return []
        line = self._text.count("\n", 0, assignment.start) + 1
        nested: list[list[Item]] = []
        is_new = True
        for token in _TOKEN.finditer(self._text, assignment.start):
            word, source = token[0], Source(self._name, line)
            line += word.count("\n")
            if token["blank"]:
                continue
            if word in _CLOSERS:
                items, is_new = nested.pop(), False
                if not nested:
                    self._seen.append(range(assignment.start, token.end()))
                    return items
                nested[-1][-1].parts.append(items)
                continue
            if nested and word != ",":
                if is_new:
                    nested[-1].append(Item(source))
                _add(nested[-1][-1], token)
            is_new = word == "," or word in _OPENERS
            if word in _OPENERS:
                nested.append([])
        message = f"the bracket after {assignment.name} is never closed"
        raise UsageError(message, "Add the closing bracket.", assignment.source)


def _blanked(found: re.Match[str]) -> str:
    return ('""' if found["string"] else "").ljust(len(found[0]))


def _add(item: Item, token: re.Match[str]) -> None:
    if token[0] == ":" and item.key is None and isinstance(item.value, str):
        item.key, item.parts = item.value, []
    elif token["text"]:
        item.parts.append(token[0][1:-1])
    elif token[0] in ("true", "false"):
        item.parts.append(token[0] == "true")
    elif token[0] not in _OPENERS:
        item.parts.append(int(token[0]) if token["number"] else None)
