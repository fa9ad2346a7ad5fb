"""What in a folder of scripts may be a test, though no stage's pattern would run it."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from testyard.importers.script_files import tier_of

_PROGRAMS = (".py", ".bash", "")


def strays(root: Path, top: PurePosixPath) -> Iterator[str]:
    """A todo for each."""
    for folder, folders, files in os.walk(root / top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(folder, name) for name in (*folders, *sorted(files))):
            if todo := _todo(path):
                yield f"{path.relative_to(root)} {todo}"


def _todo(path: Path) -> str:
    if path.is_dir():
        if path.is_symlink() and any(path.rglob("*.sh")):
            return "is a link to a folder of scripts, which was not followed. Give them a stage."
    elif not path.exists():
        if path.suffix in (".sh", "") or tier_of(PurePosixPath(path)):
            return "is a link that leads nowhere. Mend it and import again, or remove it."
    elif tier_of(PurePosixPath(path)) and _is_other_program(path):
        return "is named like a test, but is no *.sh file. If it is one, give it a stage."
    return ""


def _is_other_program(path: Path) -> bool:
    return path.suffix != ".sh" and (path.suffix in _PROGRAMS or os.access(path, os.X_OK))
