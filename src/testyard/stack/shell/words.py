"""Expands quotes and variables in a word, and decides the conditions of `test`, `[` and `[[`.

A condition's answer is None where only a real run could tell.
"""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from testyard.stack.text import MAX_LENGTH, UNKNOWN, Text, joined

Value = Text | list[Text]

_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]")
_PLAIN = re.compile(r"""[^\\'"$`]+""")
_BRACED = re.compile(r"(#?)(\w+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:|$)", re.S)
_NESTING = re.compile(r"""\\.|\$[({]|[(){}"']""")
_LONGEST_MATCHED = 200  # patterns are tried at every position
_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Expander:
    """`lookup` gives None for a variable that no file sets; `substitute` answers `$(...)`."""

    def __init__(
        self,
        lookup: Callable[[str], Value | None],
        substitute: Callable[[Text], Text] | None = None,
        assign: Callable[[str, Text], None] | None = None,
    ) -> None:
        self._lookup = lookup
        self._substitute = substitute
        self._assign = assign

    def word(self, raw: Text, quotes: bool = True) -> Text:
        """With `quotes` off they are plain characters, as in a heredoc."""
        parts = (value for value, _ in self._parts(raw, quotes))
        text = joined(joined(one, " ") if isinstance(one, list) else one for one in parts)
        return text if len(text) <= MAX_LENGTH else Text.unknown("long", raw.at(0))

    def fields(self, raw: Text) -> list[Text]:
        """The arguments that one word becomes."""
        if _PLAIN.fullmatch(raw):
            return [raw]
        fields: list[list[Text]] = [[]]
        for value, splits in self._parts(raw, True):
            if splits:
                text = joined(value, " ") if isinstance(value, list) else value
                for piece in text.pieces(r"\s+|\S+"):
                    if piece.isspace():
                        fields.append([])
                    else:
                        fields[-1].append(piece)
                continue
            for at, item in enumerate(value if isinstance(value, list) else [value]):
                fields += [[]] if at else []
                fields[-1].append(item)
        if sum(len(part) for parts in fields for part in parts) > MAX_LENGTH:
            return [Text.unknown("long", raw.at(0))]
        return [joined(parts) for parts in fields if parts]

    def _parts(self, raw: Text, quotes: bool) -> Iterator[tuple[Value, bool]]:
        """Each part, and whether blanks in it separate arguments."""
        at, quoted = 0, not quotes
        while at < len(raw):
            character, end = raw[at], at + 1
            if plain := _PLAIN.match(raw, at):
                end = plain.end()
                yield raw.cut(at, end), False
            elif character == "\\":
                end = at + 2
                if raw[at + 1 : end] != "\n":
                    is_kept = quoted and raw[at + 1 : end] not in '$`"\\'
                    yield raw.cut(at if is_kept else at + 1, end), False
            elif character == "'" and not quoted:
                end = (raw.find("'", end) + 1) or len(raw) + 1
                yield raw.cut(at + 1, end - 1), False
            elif character == '"' and quotes:
                quoted = not quoted
                if quoted and raw.startswith('"', end):
                    yield Text(), False
            elif character in "$`":
                value, end = self._expansion(raw, at)
                yield value, not quoted
            else:
                yield raw.cut(at, end), False
            at = end

    def _expansion(self, raw: Text, at: int) -> tuple[Value, int]:
        if raw[at] == "`":
            end = (raw.find("`", at + 1) + 1) or len(raw)
            return self._output(raw.cut(at + 1, end - 1)), end
        if raw.startswith(("(", "{"), at + 1):
            end = closing(raw, at + 1)
            inside = raw.cut(at + 2, end - 1)
            return self._braced(inside) if raw[at + 1] == "{" else self._output(inside), end
        if name := _NAME.match(raw, at + 1):
            value = self._lookup(name[0])
            if isinstance(value, list) and name[0] not in "@*":
                value = value[0] if value else Text()
            return Text.unknown(name[0], raw.at(at)) if value is None else value, name.end()
        return raw.cut(at, at + 1), at + 1

    def _output(self, command: Text) -> Text:
        if self._substitute is None or command.startswith("("):
            return Text.unknown("computed", command.at(0))
        output = self._substitute(command)
        return output.cut(0, len(output.rstrip("\n")))

    def _braced(self, inside: Text) -> Value:
        found = _BRACED.match(inside)
        if not found:
            return Text.unknown(inside, inside.at(0))
        length, name, index, operator = found.groups()
        unknown = Text.unknown(name, inside.at(0))
        operand, value = inside.cut(found.end()), self._lookup(name)
        if isinstance(value, list) and (index or name) not in ("@", "*"):
            if not (index or "0").isdecimal():
                return unknown
            value = next(iter(value[int(index or 0) :]), Text())
        if length:
            is_known = value is not None and Text("".join(value)).known
            return Text(str(len(value or "")), inside.at(0)) if is_known else unknown
        if operator.endswith(("-", "=")) and not value:
            # An unset variable takes its default: that is what a plain run gets.
            value = self.word(operand)
            if self._assign and operator.endswith("="):
                self._assign(name, value)
        if value is None:
            return unknown
        if not operator or operator[-1] in "-=?":
            return value
        if isinstance(value, list) or not value.known:
            return unknown
        operand = self.word(operand)
        if operator.endswith("+"):
            return operand if value else Text()
        edited = _edit(value, operator, operand) if operand.known else None
        return unknown if edited is None else edited


def closing(text: str, opening: int) -> int:
    """The position after the bracket that closes the one at `opening`."""
    awaited: list[str] = []
    for found in _NESTING.finditer(text, opening):
        token, inside = found[0], awaited[-1] if awaited else ""
        if (token[-1] == inside and token[0] != "\\") or (token == "\\'" and inside == "'"):
            awaited.pop()
        elif inside == "'" or token[0] == "\\":
            continue
        elif token[0] == "$" or (inside != '"' and token in "({\"'"):
            awaited.append({"(": ")", "{": "}"}.get(token[-1], token))
        if not awaited:
            return found.end()
    return len(text) + 1


def _edit(value: Text, operator: str, operand: Text) -> Text | None:
    if operator in ("^^", ",,"):
        return Text(value.upper() if operator == "^^" else value.lower(), value.source)
    if operator == ":":
        span = re.fullmatch(r"\s*(-?\d{1,9})(?::(-?\d{1,9}))?", operand)
        return value.cut(int(span[1])).cut(0, int(span[2]) if span[2] else None) if span else None
    if len(value) > _LONGEST_MATCHED:
        return None
    if operator[0] == "/":
        return _replace(value, *operand.around("/"), everywhere=operator == "//")
    sizes = range(len(value) + 1)
    for size in reversed(sizes) if len(operator) == 2 else sizes:
        if operator[0] == "#" and fnmatchcase(value[:size], operand):
            return value.cut(size)
        if operator[0] == "%" and fnmatchcase(value[len(value) - size :], operand):
            return value.cut(0, len(value) - size)
    return value


def _replace(value: Text, pattern: Text, new: Text | None, everywhere: bool) -> Text | None:
    if pattern.startswith(("#", "%")):
        return None
    parts, at = [], 0
    while at < len(value):
        ends = range(len(value), at, -1)
        end = next((end for end in ends if fnmatchcase(value[at:end], pattern)), None)
        parts.append(value.cut(at, at + 1) if end is None else new or Text())
        at = end or at + 1
        if end and not everywhere:
            break
    return joined([*parts, value.cut(at)])


def any_of(answers: Iterable[bool | None]) -> bool | None:
    found = set(answers)
    return True if True in found else None if None in found else False


def negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def matches(value: Text, pattern: Text) -> bool | None:
    if pattern == "*":
        return True
    if not pattern.known or "(" in pattern:
        return None
    if value.known:
        return fnmatchcase(value, pattern)
    start, wanted = value.partition(UNKNOWN)[0], re.split(r"[*?[]", pattern)[0]
    return None if start.startswith(wanted) or wanted.startswith(start) else False


def search(expression: str, value: str) -> bool | None:
    """Only expressions that cannot take long: they come from files that anyone may change."""
    repeats, choices = (len(re.findall(one, expression)) for one in ("[*+{]", "[?|]"))
    if repeats > 3 or choices > 6 or len(value) > 200 or re.search(r"\)[*+{]|\[:", expression):
        return None
    if re.search(r"\[\[|--|&&|\|\||~~", expression):  # Python gives these another meaning
        return None
    try:
        return re.search(expression, value) is not None
    except re.error:
        return None


def decide(words: list[Text], patterns: bool, exists: Callable[[Text], bool]) -> bool | None:
    for separators in (("||", "-o"), ("&&", "-a")):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in separators and not depth and 0 < at < len(words) - 1:
                sides = [decide(side, patterns, exists) for side in (words[:at], words[at + 1 :])]
                is_or = "||" in separators
                return any_of(sides) if is_or else negated(any_of(map(negated, sides)))
    match words:
        case ["!", _, *_]:
            return negated(decide(words[1:], patterns, exists))
        case ["(", *_, ")"]:
            return decide(words[1:-1], patterns, exists)
        case [value] | ["-n", value]:
            return _is_filled(value)
        case ["-z", value]:
            return negated(_is_filled(value))
        case ["-f" | "-e" | "-d" | "-r" | "-s" | "-x", path]:
            return exists(path) or None  # the base image may hold it
        case [left, comparison, right]:
            return _compare(left, comparison, right, patterns)
    return None


def _is_filled(value: Text) -> bool | None:
    return True if re.sub(UNKNOWN + r"\{[^}]*\}", "", value) else None if value else False


def _compare(left: Text, comparison: str, right: Text, patterns: bool) -> bool | None:
    if comparison == "!=":
        return negated(_compare(left, "=", right, patterns))
    if comparison in ("=", "==") and patterns:
        return matches(left, right)
    if not (left.known and right.known):
        return None
    if comparison in ("=", "=="):
        return left == right
    if comparison == "=~":
        return search(right, left)
    if comparison in _NUMERIC and re.fullmatch(r"\d{1,18} \d{1,18}", f"{left} {right}"):
        return bool(_NUMERIC[comparison](int(left), int(right)))
    return None
