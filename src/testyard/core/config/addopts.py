"""Reads the options that pytest's own config file adds to each command line.

`cli/pytest_options.py` looks among them for those that testyard honours for a whole run. It runs
none of the user's code. What is wrong with a file is left for pytest to say.
"""

import configparser
import shlex
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# In pytest's order. The first four count even without its table.
_OWN = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
CONFIG_FILES = (*_OWN, "pyproject.toml", "tox.ini", "setup.cfg")


def files_above(folder: Path, top: Path) -> list[Path]:
    folders = (one for one in (folder, *folder.parents) if one.is_relative_to(top))
    return [one / name for one in folders for name in CONFIG_FILES]


def pytest_settings(files: Iterable[Path]) -> tuple[Path | None, dict[str, Any]]:
    """The first file that configures pytest, and what it says."""
    for file in files:
        try:
            if file.is_file() and (table := _table_of(file)) is not None:
                return file, dict(table)
        except (OSError, ValueError, TypeError, AttributeError, configparser.Error):
            return file, {}
    return None, {}


def addopts_of(files: Iterable[Path]) -> list[str]:
    _, table = pytest_settings(files)
    try:
        words = table.get("addopts", [])
        words = shlex.split(words) if isinstance(words, str) else list(map(str, words))
    except (ValueError, TypeError):
        return []
    is_live = str(table.get("log_cli")).lower() in ("true", "1", "yes", "on")
    return [*words, *["--override-ini=log_cli=true"] * is_live]


def _table_of(file: Path) -> Any:
    text = file.read_text(encoding="utf-8-sig")
    if file.suffix == ".toml" and file.name in _OWN:
        return tomllib.loads(text).get("pytest", {})
    if file.suffix == ".toml":
        table = tomllib.loads(text).get("tool", {}).get("pytest")
        return table and table.get("ini_options", table)
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    section = "tool:pytest" if file.suffix == ".cfg" else "pytest"
    if parser.has_section(section):
        return dict(parser[section])
    return {} if file.name in _OWN else None
