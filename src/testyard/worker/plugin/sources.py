"""Reports the files that the tests import, so that the engine can tell if one has changed.

`reporter` makes it look after the collection, after each test and at the end.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterable

# Bound now, since tests patch these.
from hashlib import sha256
from importlib.machinery import SourceFileLoader
from io import FileIO
from os import fstat
from os.path import abspath
from types import ModuleType
from typing import Any

import pytest

from ..events import Loaded, Writer
from ..masking import Mask, is_installed, prefixes
from ..task import Task, without_secrets

_WRITTEN = "written"  # in place of a digest: what was imported may have been something else


class SourceWatch:
    def __init__(self, task: Task, events: Writer, mask: Mask) -> None:
        self._task = task
        self._mask = mask
        self._events = events
        self._since = task.file.stat().st_ctime_ns
        self._reported = set(task.loaded)
        self._modules: set[str] = set()
        self._count = 0
        self._has_children = False
        self._standard = os.path.dirname(os.__file__) + os.sep
        kept = (one.folder for one in (task.job.caches, task.job.packages) if one)
        self._ours = prefixes(*filter(None, (task.scratch, str(task.attempt.path), *kept)))
        self._tree = () if task.job.snapshot else prefixes(top_of(task.job.tree))
        self._read: dict[str, str] = {}  # since the last look, with their digests at the time
        self._watch_reading()

    def _watch_reading(self) -> None:
        """`runpy`, a loader by path and `patch.dict(sys.modules)` leave no module behind."""
        get_code, open_code = SourceFileLoader.get_code, io.open_code

        def noting_get_code(loader: SourceFileLoader, fullname: str) -> Any:
            self._note(str(loader.path))
            return get_code(loader, fullname)

        def noting_open_code(path: str) -> Any:
            file = open_code(path)
            self._note(path)
            return file

        SourceFileLoader.get_code = noting_get_code  # type: ignore[method-assign,assignment]
        io.open_code = noting_open_code

    def _note(self, path: str) -> None:
        path = path if path.startswith("/") else abspath(path)
        if path not in self._reported and path not in self._read:
            self._read[path] = self._digest(path)

    def look_at_collection(self, session: pytest.Session) -> None:
        """Each conftest takes the place of the one before it in `sys.modules`."""
        self._report(map(_file_of, session.config.pluginmanager.get_plugins()))
        self.look(has_children=False)

    def look(self, has_children: bool) -> None:
        if self._read or len(sys.modules) != self._count or has_children != self._has_children:
            modules = sys.modules.copy()
            new = [modules[name] for name in modules.keys() - self._modules]
            self._modules, self._count = set(modules), len(modules)
            self._report([*self._read, *map(_file_of, new)], has_children)
            self._read = {}

    def look_at_libraries(self) -> None:
        """Those in the working tree, which git may ignore as it does `build/`."""
        with contextlib.suppress(OSError), FileIO("/proc/self/maps") as maps:
            lines = os.fsdecode(maps.readall()).splitlines()
            paths = {line.split(maxsplit=5)[-1] for line in lines if " r-xp " in line}
            own = (one for one in paths if one.startswith(self._tree) and os.path.exists(one))
            self._report(own, self._has_children)

    def _report(self, files: Iterable[str], has_children: bool = False) -> None:
        paths = set(filter(self._matters, files)) - self._reported
        self._reported |= paths
        if paths or has_children > self._has_children:
            digests = {path: self._read.get(path) or self._digest(path) for path in paths}
            loaded = Loaded(self._since, digests, has_children)
            self._events.write(without_secrets(loaded, self._task, self._mask))
        self._has_children = has_children

    def _matters(self, path: str) -> bool:
        is_standard = path.startswith(self._standard) and not is_installed(path)
        return path.startswith(os.sep) and not (is_standard or path.startswith(self._ours))

    def _digest(self, path: str) -> str:
        if not path.startswith(self._tree) or is_installed(path) or not path.endswith(".py"):
            return ""
        try:
            with FileIO(path) as file:
                digest = sha256(file.readall()).hexdigest()
                return digest if not self._was_written(fstat(file.fileno())) else _WRITTEN
        except OSError:
            return _WRITTEN

    def _was_written(self, status: os.stat_result) -> bool:
        """`chmod` and `ln` move the change time alone."""
        return min(status.st_ctime_ns, status.st_mtime_ns) > self._since


def _file_of(module: object) -> str:
    """Without `getattr`, at which a lazy module would import itself."""
    if not issubclass(type(module), ModuleType):
        return ""
    path = object.__getattribute__(module, "__dict__").get("__file__")
    return path if isinstance(path, str) else ""


def top_of(tree: str) -> str:
    """The project may be one folder of its repository."""
    folder = tree
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return tree
    return folder
