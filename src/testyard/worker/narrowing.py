"""The variables through which a shell can choose or change what pytest runs."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping

_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS")
ONLY_DISPLAY = re.compile(
    r"(?<!\S)(-[qvsl]+|-r ?\w+|--(quiet|verbose|no-header|showlocals)|-p ?no:cacheprovider"
    r"|--(color|tb|durations|durations-min|code-highlight|show-capture)[= ]\S+)(?!\S)"
)


def narrowing_variables(inherited: Mapping[str, str], own: Container[str] = ()) -> list[str]:
    """Those that a stage sets itself are part of what it is."""
    return [
        name
        for name in _VARIABLES
        if name not in own and ONLY_DISPLAY.sub("", inherited.get(name, "")).strip()
    ]
