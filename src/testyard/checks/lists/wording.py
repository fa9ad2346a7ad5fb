"""Phrases that several rules use."""

from collections.abc import Iterable

_NAMED = 3


def some_of(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
