"""Finds the reports that a path stands for, and what the path says of each."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, structs

from testyard.core.model.errors import UsageError, suggest

_FIELD = re.compile(r"\{(\w+)\}")
_WILD = re.compile(r"(\{\w+\}|\*\*/|\*)")


class Labels(Struct, frozen=True):
    """What a report is of."""

    commit: str | None = None
    branch: str | None = None
    stage: str | None = None
    hardware: str | None = None
    build: str | None = None  # tells builds of one commit apart


class Found(Struct, frozen=True):
    path: Path
    labels: Labels
    is_named: bool  # rather than met in a folder, among other XML


def find_reports(text: str, labels: Labels) -> list[Found]:
    """`text` is a file, a folder, or a pattern whose `{fields}` override the `labels`."""
    matches = [(text, labels)] if os.path.exists(text) else list(_matches(text, labels))
    found = []
    for match, own in matches:
        if os.path.isdir(match):
            inside = sorted(Path(match).rglob("*.[xX][mM][lL]"))
            found += [Found(path, own, False) for path in inside if path.is_file()]
        elif os.path.isfile(match) and (match == text or match.lower().endswith(".xml")):
            found.append(Found(Path(match), own, match == text))
    if not found:
        fix = "Give a file, a folder, or a pattern in quotes such as 'builds/{commit}/{stage}'."
        raise UsageError(f"there is no XML file at {text!r}", fix)
    return found


def _matches(pattern: str, labels: Labels) -> Iterator[tuple[str, Labels]]:
    fields = _FIELD.findall(pattern)
    for field in fields:
        if field not in Labels.__struct_fields__:
            message = f"{{{field}}} is no field of a pattern"
            raise UsageError(message, suggest(field, Labels.__struct_fields__))
    wanted = expression = ""
    for at, piece in enumerate(_WILD.split(os.path.normpath(os.path.expanduser(pattern)))):
        if at % 2 == 0:
            wanted, expression = wanted + glob.escape(piece), expression + re.escape(piece)
        elif piece == "**/":
            wanted, expression = wanted + piece, expression + "(?:.*/)?"
        else:
            wanted += "" if wanted.endswith("*") else "*"
            expression += "[^/]*" if piece == "*" else "([^/]+?)"
    for path in sorted(glob.glob(wanted, recursive=True)):
        if found := re.fullmatch(expression, path):
            yield path, structs.replace(labels, **dict(zip(fields, found.groups(), strict=True)))
