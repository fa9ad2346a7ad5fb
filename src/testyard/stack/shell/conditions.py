"""Decides `test`, `[` and `[[`. None means that only a real run could tell."""

import operator
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from testyard.stack.text import HOLE, Text

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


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
    start, wanted = value.partition(HOLE)[0], re.split(r"[*?[]", pattern)[0]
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
    return True if re.sub(HOLE + r"\{[^}]*\}", "", value) else None if value else False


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
