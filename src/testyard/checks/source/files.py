"""The files in which one pytest command line would look for tests."""

import ast
import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import structs

from testyard.checks.source.modules import Modules
from testyard.checks.source.outline import Scope
from testyard.checks.source.settings import Settings, Words, has_path, option_values, read_settings


class Files:
    def __init__(self, modules: Modules, root: Path, args: Words) -> None:
        self.root = root
        self._modules = modules
        self._args = args
        self._own = read_settings(modules.folders_above(root), root, args)
        self._ignored = ignored_by((*self._own.addopts, *args), root)
        self._settings: dict[Path, Settings] = {}
        self._listed: dict[Path, list[Path]] = {}

    def settings(self, folder: Path) -> Settings:
        """Which file pytest reads depends on the paths that it is given, so both count."""
        if folder not in self._settings:
            near = read_settings(self._modules.folders_above(folder), self.root, self._args)
            keys = ("python_files", "python_classes", "python_functions", "addopts")
            both = {key: (*getattr(self._own, key), *getattr(near, key)) for key in keys}
            self._settings[folder] = near if near == self._own else structs.replace(near, **both)
        return self._settings[folder]

    def starts(self) -> list[Path]:
        """Where pytest looks when it is given no path."""
        patterns = self._own.testpaths if self._own.folder == self.root else ()
        found = (glob.glob(one, root_dir=self.root, recursive=True) for one in patterns)
        paths = [Path(os.path.normpath(self.root / name)) for names in found for name in names]
        return sorted(paths) or [self.root]

    def under(self, path: Path) -> list[Path]:
        if path not in self._listed:
            self._listed[path] = [path] if os.path.isfile(path) else list(self._walk(path))
        return self._listed[path]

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
                if not is_environment and not has_path(path, settings.norecursedirs):
                    yield from self.under(path)
            elif path.suffix == ".py" and has_path(path, settings.python_files) and path.is_file():
                yield path


def ignored_by(args: Words, cwd: Path) -> list[str]:
    """Patterns for the absolute paths that the options keep pytest out of."""
    exact = [glob.escape(one) for one in option_values(args, "--ignore")]
    patterns = (*exact, *option_values(args, "--ignore-glob"))
    return [os.path.normpath(os.path.join(glob.escape(str(cwd)), one)) for one in patterns]


def _ignored_in(conftest: Scope) -> Iterator[str]:
    """Each path that a conftest adds to `collect_ignore`, under whatever condition."""
    folder = glob.escape(str(conftest.path.parent))
    for found in re.finditer(
        r"collect_ignore\w*[^=(\[\n]*[=(]\s*(\[[^]]*]|[^\n)]*)", conftest.text
    ):
        try:
            value = ast.literal_eval(found[1])
        except (ValueError, SyntaxError, TypeError):
            continue
        for name in value if isinstance(value, list) else [value]:
            yield os.path.normpath(os.path.join(folder, str(name)))
