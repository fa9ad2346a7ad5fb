"""Carries what a build folder has besides files: links to folders, and empty folders.

Artifacts are files. A test that reads its cases through a missing link would pass on none.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

LAYOUT = ".testyard-layout.json"  # The artifact that lists them, named as if it lay in the folder.


def layout_of(build: Path) -> bytes:
    """Each link with its target, and each empty folder with none."""
    found = {}
    for folder, folders, files in os.walk(build):
        folders[:] = [name for name in folders if name not in (".git", ".testyard")]
        if not (folders or files):
            found[os.path.relpath(folder, build)] = ""
        for link in filter(os.path.islink, (os.path.join(folder, name) for name in folders)):
            found[os.path.relpath(link, build)] = os.readlink(link)
    return json.dumps(found, sort_keys=True).encode()


def restore(build: Path, layout: bytes) -> None:
    for name, target in json.loads(layout).items():
        with contextlib.suppress(FileExistsError):
            (build / name).parent.mkdir(parents=True, exist_ok=True)
            if target:
                (build / name).symlink_to(target)
            else:
                (build / name).mkdir()
