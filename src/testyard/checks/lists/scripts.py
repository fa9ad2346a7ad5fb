"""Scripts that lie beside listed ones and look like them, but that no stage lists."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from testyard.checks.lists.listing import Listings
from testyard.core.config.files import read_text, shown
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source, UsageError

_HEADER = re.compile(r"^\s*#\s*(CI_TIMEOUT|GPU_COUNT)\s*=", re.MULTILINE)


def unlisted(listings: Listings) -> Iterator[Diagnostic]:
    root = listings.catalog.root
    listed = {root / e.id for one in listings.stages if one.stage.scripts for e in one.entries}
    shapes = defaultdict(set)
    for path in listed:
        shapes[path.parent, path.suffix].add(_shape(path))
    # A helper is named by what calls it.
    texts = [*map(_text, listed), *(stage.command or "" for stage in listings.catalog.stages)]
    for (folder, suffix), known in shapes.items():
        for path in (folder / name for name in os.listdir(folder)):
            if path in listed or path.suffix != suffix or not path.is_file():
                continue
            is_alike = _shape(path) in known or _HEADER.search(_text(path))
            if is_alike and not any(path.name in text for text in texts):
                name = shown(path, root)
                message = f"no stage lists {name}, though it looks like the scripts beside it"
                yield Diagnostic("runs-nowhere", Level.WARNING, Source(name), message)


def _shape(path: Path) -> str:
    """The name's first word without its digits, so that L0_a.sh and L3_b.sh are alike."""
    return re.sub(r"\d+", "0", re.split(r"[_.-]", path.name)[0])


def _text(path: Path) -> str:
    try:
        return read_text(path, path.name)
    except UsageError:
        return ""
