"""Finds the path patterns that match nothing as they stand, but would if read another way."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from testyard.core.config.catalog import Catalog
from testyard.core.config.stages import PATH_RULES
from testyard.core.model.errors import UsageError
from testyard.core.model.patterns import likely_meanings, matches_path


def misreadings(catalog: Catalog, paths: Sequence[str]) -> Iterator[UsageError]:
    """Of the patterns whose miss would leave a stage out, by these paths of the project."""
    seen = set()
    for stage in catalog.stages if paths else ():
        settings = catalog.definition(stage).settings
        for key in (key for key in PATH_RULES if key in settings):
            for at, text in enumerate(patterns := settings[key].value):
                pattern, adds_tests = text.removeprefix("!"), key == "when_changed"
                if text.startswith("!") == adds_tests or pattern in seen:
                    continue
                seen.add(pattern)
                if any(matches_path(pattern, path) for path in paths):
                    continue
                meant = next(iter(likely_meanings(pattern, paths)), None)
                if meant and not _names_a_file(catalog.root, pattern):
                    source = list(settings[key].sources_of(patterns))[at]
                    message = f"{text!r} in {key} matches no file, and so not {meant[1]}"
                    yield UsageError(message, f"Write {meant[0]}, or remove it.", source)


def _names_a_file(root: Path, pattern: str) -> bool:
    fixed = re.split(r"[*?]", pattern.strip("/"))[0]
    if fixed == pattern.strip("/"):
        return os.path.lexists(root / fixed)
    found = (
        os.path.relpath(os.path.join(folder, name), root)
        for folder, _, names in os.walk(root / os.path.dirname(fixed))
        for name in names
    )
    return any(matches_path(pattern, path) for path in found)
