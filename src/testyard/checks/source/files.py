"""The files in which one pytest command line would look, by its options and its configuration."""

import ast
import configparser
import glob
import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from testyard.checks.source.modules import Modules
from testyard.checks.source.outline import Scope

Words = tuple[str, ...]

_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
_SHARED_FILES = ("pyproject.toml", "tox.ini", "setup.cfg")
_COLLECT_IGNORE = re.compile(r"collect_ignore\w*[^=(\[\n]*[=(]\s*(\[[^]]*]|[^\n)]*)")
_DEFAULTS = {
    "python_files": "test_*.py *_test.py",
    "python_classes": "Test",
    "python_functions": "test",
    "norecursedirs": "*.egg .* _darcs build CVS dist node_modules venv {arch}",
    "testpaths": "",
    "addopts": "",
}


class PytestSettings(Struct, frozen=True):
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


def _has_path(path: Path, patterns: Iterable[str]) -> bool:
    return any(
        fnmatchcase(str(path), f"*/{one}") if "/" in one else fnmatchcase(path.name, one)
        for one in patterns
    )


def _read_settings(folders: Sequence[Path], cwd: Path, args: Words) -> PytestSettings:
    """From the first of the folders that configures pytest, unless `-c` names a file."""
    files = [cwd / name for name in option_values(args, "-c", "--config-file")]
    files += [folder / name for folder in folders for name in (*_FILES, *_SHARED_FILES)]
    tables = ((file.parent, _read(file)) for file in files if file.is_file())
    folder, table = next(((f, table) for f, table in tables if table is not None), (cwd, {}))
    words = (*_words(table.get("addopts", "")), *args)
    for override in option_values(words, "-o", "--override-ini"):
        key, _, value = override.partition("=")
        table[key] = value
    values = _DEFAULTS | table
    return PytestSettings(folder, **{key: _words(values[key]) for key in _DEFAULTS})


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


class TestFiles:
    def __init__(self, modules: Modules, root: Path, args: Words) -> None:
        self.root = root
        self._modules = modules
        self._args = args
        self._own = _read_settings(modules.folders_above(root), root, args)
        self._ignored = ignored_by((*self._own.addopts, *args), root)
        self.settings = cache(self._settings)
        self.under = cache(self._under)

    def _settings(self, folder: Path) -> PytestSettings:
        """Which file pytest reads depends on the paths that it is given, so both count."""
        near = _read_settings(self._modules.folders_above(folder), self.root, self._args)
        keys = ("python_files", "python_classes", "python_functions", "addopts")
        both = {key: (*getattr(self._own, key), *getattr(near, key)) for key in keys}
        return near if near == self._own else structs.replace(near, **both)

    def starts(self) -> list[Path]:
        """Where pytest looks when it is given no path."""
        patterns = self._own.testpaths if self._own.folder == self.root else ()
        found = (glob.glob(one, root_dir=self.root, recursive=True) for one in patterns)
        paths = [Path(os.path.normpath(self.root / name)) for names in found for name in names]
        return sorted(paths) or [self.root]

    def _under(self, path: Path) -> list[Path]:
        return [path] if os.path.isfile(path) else list(self._walk(path))

    def _walk(self, folder: Path) -> Iterator[Path]:
        try:
            children = sorted(os.scandir(folder), key=lambda child: child.name)
        except OSError:
            return
        settings = self.settings(folder)
        conftests = self._modules.conftests(folder)
        ignored = [*self._ignored, *(one for scope in conftests for one in _ignored_in(scope))]
        for child in children:
            path = folder / child.name
            if any(fnmatchcase(child.path, pattern) for pattern in ignored):
                continue
            if child.is_dir(follow_symlinks=False):
                is_environment = any(os.path.exists(path / n) for n in ("pyvenv.cfg", "conda-meta"))
                if not is_environment and not _has_path(path, settings.norecursedirs):
                    yield from self.under(path)
            elif path.suffix == ".py" and _has_path(path, settings.python_files) and path.is_file():
                yield path


def ignored_by(args: Words, cwd: Path) -> list[str]:
    """Patterns for the absolute paths that the options keep pytest out of."""
    exact = [glob.escape(one) for one in option_values(args, "--ignore")]
    patterns = (*exact, *option_values(args, "--ignore-glob"))
    return [os.path.normpath(os.path.join(glob.escape(str(cwd)), one)) for one in patterns]


def _ignored_in(conftest: Scope) -> Iterator[str]:
    """Each path that a conftest adds to `collect_ignore`, under whatever condition."""
    folder = glob.escape(str(conftest.path.parent))
    for found in _COLLECT_IGNORE.finditer(conftest.text):
        try:
            value = ast.literal_eval(found[1])
        except (ValueError, SyntaxError, TypeError):
            continue
        for name in value if isinstance(value, list) else [value]:
            yield os.path.normpath(os.path.join(folder, str(name)))
