"""Lines and files that cannot be read."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from testyard.checks.lists.listing import Listings
from testyard.core.config.files import read_text
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import CONFIG


def faults(listings: Listings) -> Iterator[Diagnostic]:
    lines = lru_cache(_lines)
    for error in listings.faults:
        source = error.source or Source(CONFIG)
        is_line = error.message.startswith("malformed") and source.line
        # Two malformed lines may well have one message, so their text tells them apart.
        text = lines(listings.catalog.root, source.path)[source.line - 1 :][:1] if is_line else []
        yield unreadable(error, "".join(text).strip())


def unreadable(error: UsageError, text: str = "") -> Diagnostic:
    source = error.source or Source(CONFIG)
    rule = "malformed-line" if error.message.startswith("malformed") else "unreadable-file"
    message = f"{error.message}. {error.fix}" if error.fix else error.message
    return Diagnostic(rule, Level.ERROR, source, message, text or f"{source.path}: {error.message}")


def _lines(root: Path, name: str) -> list[str]:
    return read_text(root / name, name).split("\n")
