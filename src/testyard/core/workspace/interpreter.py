"""Finds the Python that runs the tests. Links are not followed: that would leave a venv."""

import os
import shutil
from pathlib import Path

from testyard.core.model.errors import UsageError


def default_python(*folders: Path) -> str:
    """The active environment's, else that of a `.venv` in one of the folders, else PATH's."""
    virtual, conda = os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")
    if os.environ.get("CONDA_DEFAULT_ENV") == "base":
        conda = None  # active without anyone having chosen it, and first on PATH anyway
    for environment in (virtual, conda, *(folder / ".venv" for folder in folders)):
        if environment and os.access(python := Path(environment, "bin", "python"), os.X_OK):
            return os.path.abspath(python)
    found = shutil.which("python") or shutil.which("python3")
    return os.path.abspath(found) if found else "python3"


def locate_python(name: str, folder: Path) -> str:
    """A path from `folder`, to an interpreter or its environment, or else a name on PATH."""
    path = folder / os.path.expanduser(name)
    if (path / "bin" / "python").exists():
        return os.path.abspath(path / "bin" / "python")
    return os.path.abspath(path) if "/" in name else name


def is_same_python(name: str, path: str, folder: Path) -> bool:
    found = shutil.which(locate_python(name, folder))
    return found is not None and os.path.abspath(found) == path


def require_python(name: str, folder: Path) -> str:
    found = shutil.which(locate_python(name, folder))
    if not found:
        fix = "Give the path of the interpreter that has your tests' packages."
        raise UsageError(f"there is no Python at {name!r}", fix)
    return os.path.abspath(found)
