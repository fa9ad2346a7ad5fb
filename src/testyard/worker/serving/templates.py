"""Fills in an engine's templates. It takes one pass, so a value is never read as a template."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")


def fill_words(template: Iterable[Any], values: Mapping[str, Any]) -> list[str]:
    """A list within it holds only if its first word does: `?NAME` if set, `!NAME` if not."""
    words: list[str] = []
    for word in template:
        if not isinstance(word, str):
            condition, *rest = word
            if bool(values.get(condition[1:])) == (condition[0] == "?"):
                words += fill_words(rest, values)
        elif isinstance(filled := fill(word, values), list):
            words += map(_text, filled)
        else:
            words.append(_text(filled))
    return words


def fill(template: Any, values: Mapping[str, Any]) -> Any:
    """A lone placeholder keeps its value's type. A key whose value is unset is left out."""
    if isinstance(template, dict):
        filled = {key: fill(value, values) for key, value in template.items()}
        return {key: value for key, value in filled.items() if value is not None}
    if not isinstance(template, str):
        return template
    if lone := _PLACEHOLDER.fullmatch(template):
        return values.get(lone[1])
    return _PLACEHOLDER.sub(lambda found: _text(values.get(found[1])), template)


def names_in(template: Any) -> Iterator[str]:
    """Of its placeholders."""
    if isinstance(template, str):
        yield from _PLACEHOLDER.findall(template)
    elif isinstance(template, (dict, list, tuple)):
        for part in template.values() if isinstance(template, dict) else template:
            yield from names_in(part)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
