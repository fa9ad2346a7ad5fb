"""Keeps pytest from taking its configuration from the folders around a private copy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

# In pytest's order, each with what it must hold to count.
_FILES = {
    **dict.fromkeys(("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"), b""),
    "pyproject.toml": rb"^\s*\[\s*tool\.pytest\b",
    "tox.ini": rb"^\[pytest\]",
    "setup.cfg": rb"^\[tool:pytest\]",
}


def own_configuration(copy: Path, args: list[str]) -> list[str]:
    """The options that make pytest choose as it would in a clone with nothing around it."""
    is_surrounded = _first(copy.parents, [*_FILES, "setup.py"])
    given = [*os.environ.get("PYTEST_ADDOPTS", "").split(), *args]
    if not is_surrounded or any(arg.startswith(("-c", "--config-file")) for arg in given):
        return []
    names = (arg.partition("::")[0] for arg in args if not arg.startswith("-"))
    paths = [Path(name).resolve() for name in names if os.path.exists(name)]
    paths = [path for path in paths if path.is_relative_to(copy)] or [Path.cwd()]

    def upwards(path: Path) -> list[Path]:
        return [one for one in (path, *path.parents) if one.is_relative_to(copy)]

    common = upwards(Path(os.path.commonpath(paths)))
    if _configured(common):
        return []
    file, setup = _first(common, ["pyproject.toml"]), _first(common, ["setup.py"])
    if not (file or setup):
        file = _configured(one for path in paths for one in upwards(path))
    if file:
        return ["-c", str(file)]
    root = setup.parent if setup else os.path.commonpath([Path.cwd(), *paths])
    lacking = (o for o in ("--rootdir", "--confcutdir") if not any(a.startswith(o) for a in given))
    return ["-c", os.devnull, *(f"{option}={root}" for option in lacking)]


def _first(folders: Iterable[Path], names: list[str]) -> Path | None:
    return next((one / name for one in folders for name in names if (one / name).is_file()), None)


def _configured(folders: Iterable[Path]) -> Path | None:
    files = (one / name for one in folders for name in _FILES if (one / name).is_file())
    return next((f for f in files if re.search(_FILES[f.name], f.read_bytes(), re.M)), None)
