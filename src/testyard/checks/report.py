"""Prints diagnostics: for people, for scripts and as GitHub's annotations."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from click import style

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.units import count
from testyard.core.report.text import one_line

_COLOURS = {Level.ERROR: "red", Level.WARNING: "yellow", Level.NOTE: "cyan"}
_COMMANDS = {Level.ERROR: "error", Level.WARNING: "warning", Level.NOTE: "notice"}
_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def diagnostic_lines(diagnostics: Sequence[Diagnostic]) -> Iterator[str]:
    """Errors come last, where a terminal leaves them in sight."""
    for level in reversed(Level):
        label = style(f"{level}:", fg=_COLOURS[level], bold=True)
        for one in (one for one in diagnostics if one.severity is level):
            rule = style(f"[{one.rule}]", dim=True)
            yield f"{one_line(str(one.source))}: {label} {one_line(one.message)} {rule}"
    yield _summary(diagnostics)


def annotation_lines(diagnostics: Sequence[Diagnostic], root: Path, top: Path) -> Iterator[str]:
    """Errors come first, since GitHub shows only so many annotations."""
    for one in sorted(diagnostics, key=lambda one: list(Level).index(one.severity)):
        file = _encodable(os.path.relpath(root / one.source.path, top))
        properties = {"file": file, "line": one.source.line, "title": f"testyard {one.rule}"}
        listed = ",".join(
            f"{key}={str(value).translate(str.maketrans(_IN_PROPERTY))}"
            for key, value in properties.items()
            if value
        )
        message = one_line(one.message).translate(str.maketrans(_IN_MESSAGE))
        yield f"::{_COMMANDS[one.severity]} {listed}::{message}"
    yield _summary(diagnostics)


def diagnostic_fields(diagnostic: Diagnostic) -> dict[str, Any]:
    return {
        "rule": diagnostic.rule,
        "severity": diagnostic.severity,
        "path": _encodable(diagnostic.source.path),
        "line": diagnostic.source.line,
        "message": _encodable(diagnostic.message),
    }


def _summary(diagnostics: Sequence[Diagnostic]) -> str:
    counts = Counter(one.severity for one in diagnostics)
    parts = [count(counts[level], level) for level in Level if counts[level]]
    return f"{', '.join(parts)}." if parts else "No findings."


def _encodable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()
