"""What pytest's configuration files and command line say about collecting."""

import configparser
import shlex
import tomllib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct

Words = tuple[str, ...]

_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
_SHARED_FILES = ("pyproject.toml", "tox.ini", "setup.cfg")
_DEFAULTS = {
    "python_files": "test_*.py *_test.py",
    "python_classes": "Test",
    "python_functions": "test",
    "norecursedirs": "*.egg .* _darcs build CVS dist node_modules venv {arch}",
    "testpaths": "",
    "addopts": "",
}


class Settings(Struct, frozen=True):
    folder: Path  # of the file that they come from
    python_files: Words
    python_classes: Words
    python_functions: Words
    norecursedirs: Words
    testpaths: Words
    addopts: Words


def option_values(args: Sequence[str], *flags: str) -> Words:
    """The values of an option, however each is attached to it."""
    values = []
    for arg, following in zip(args, (*args[1:], ""), strict=False):
        for flag in flags:
            attached = f"{flag}=" if flag.startswith("--") else flag
            if arg == flag or arg.startswith(attached):
                values.append(following if arg == flag else arg.removeprefix(attached))
    return tuple(values)


def has_name(name: str, patterns: Iterable[str]) -> bool:
    """For classes and functions, a pattern is a prefix or a glob."""
    return any(name.startswith(one) or fnmatchcase(name, one) for one in patterns)


def has_path(path: Path, patterns: Iterable[str]) -> bool:
    return any(
        fnmatchcase(str(path), f"*/{one}") if "/" in one else fnmatchcase(path.name, one)
        for one in patterns
    )


def read_settings(folders: Sequence[Path], cwd: Path, args: Words) -> Settings:
    """From the first of the folders that configures pytest, unless `-c` names a file."""
    files = [cwd / name for name in option_values(args, "-c", "--config-file")]
    files += [folder / name for folder in folders for name in (*_FILES, *_SHARED_FILES)]
    tables = ((file.parent, _read(file)) for file in files if file.is_file())
    folder, table = next(((f, table) for f, table in tables if table is not None), (cwd, {}))
    for override in option_values(
        (*_words(table.get("addopts", "")), *args), "-o", "--override-ini"
    ):
        key, _, value = override.partition("=")
        table[key] = value
    return Settings(folder, **{key: _words(table.get(key, _DEFAULTS[key])) for key in _DEFAULTS})


def _read(file: Path) -> dict[str, Any] | None:
    """A file that pytest would refuse is for pytest to report."""
    table: Any
    try:
        text = file.read_text(encoding="utf-8")
        if file.suffix == ".toml":
            top = tomllib.loads(text)
            table = top.get("pytest") or top.get("tool", {}).get("pytest")
            table = table and table.get("ini_options", table)
        else:
            parser = configparser.ConfigParser(interpolation=None, strict=False)
            parser.read_string(text)
            section = "tool:pytest" if file.suffix == ".cfg" else "pytest"
            table = dict(parser[section]) if section in parser else None
    except (OSError, ValueError, AttributeError, RecursionError, configparser.Error):
        return None
    return table if isinstance(table, dict) else {} if file.name in _FILES else None


def _words(value: object) -> Words:
    if isinstance(value, list):
        return tuple(map(str, value))
    try:
        return tuple(shlex.split(str(value)))
    except ValueError:
        return tuple(str(value).split())
