"""Notes the files and folders that a process reads, lists, asks about and writes."""

from __future__ import annotations

import _imp
import os
from posix import O_CREAT, O_EXCL, O_RDONLY, O_RDWR, O_TRUNC, W_OK
from sys import _getframe

from .callers import IMPORT, MACHINERY, MEASURE, OUR_FILE, USER, Callers
from .journal import (
    ARGUMENT,
    CREATED,
    LISTED,
    MOST_RECORDS,
    PROBED,
    READ,
    REPLACED,
    WRITTEN,
    Journal,
)
from .paths import NOISE, O_PATH, Areas, absolute, allows, as_text, content_of, normal, real
from .standins import StandIns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ACCESS_MODE = 3


class Files:
    def __init__(self, journal: Journal, areas: Areas, callers: Callers, ins: StandIns) -> None:
        self._journal, self._areas, self._callers, self._standins = journal, areas, callers, ins
        self._seen: set[tuple[str, str]] = set()
        self._has_libraries = False
        self.on_import: Callable[[str], object] = lambda path: None
        self.on_open: Callable[[], None] = lambda: None
        for name in ("stat", "lstat", "access", "readlink"):
            ins.replace(os, name, self._probing(getattr(os, name)))
        ins.before(os, "open", self._open_below)  # Its audit event lacks `dir_fd`.

    def handlers(self) -> dict[str, Callable[..., None]]:
        """By audit event."""
        return {
            "open": self._open,
            "os.listdir": self._list,
            "os.scandir": self._list,
            "os.chdir": lambda path: self.use(PROBED, path),
            "os.mkdir": self._make,
            "os.remove": self._remove,
            "os.rmdir": self._remove,
            "os.truncate": lambda path, _: self.use(WRITTEN, path),
            "os.rename": self._rename,
            "os.link": self._link,
            "os.symlink": self._symlink,
            "sqlite3.connect": self._connect,
            "ctypes.dlopen": self._load_library,
            "import": self._import,
        }

    def use(self, kind: str, named: object, folder: object = None) -> None:
        """Notes it if a test is behind the call."""
        path = absolute(named, folder)
        if not path or (kind, path) in self._seen:
            return
        who = self._callers.who(kind)
        if who == USER:
            self.note(kind, path)
        elif who == IMPORT and kind == READ:
            self.on_import(path)

    def note(self, kind: str, path: str) -> None:
        if kind == READ and not allows(path):  # Else it would seem to have been removed since.
            kind = PROBED
        for name in self._areas.names(path):
            if kind != PROBED or name not in self._areas.above:
                self._journal.add(kind, name)
        if len(self._seen) > MOST_RECORDS:
            self._seen.clear()
        self._seen.add((kind, path))

    def _probing(self, ask: Any) -> Callable[..., Any]:
        """pytest asks a few times for each test, so this is short for it."""
        who, safely = self._callers.who, self._standins.safely

        def call(*args: Any, **named: Any) -> Any:
            if (asker := who(PROBED, _getframe().f_back)) != MACHINERY:
                safely(self._probe, asker, args[0] if args else named.get("path"), named)
            return ask(*args, **named)

        return call

    def _probe(self, asker: str, named: object, options: dict[str, object]) -> None:
        path = None if isinstance(named, int) else absolute(named, options.get("dir_fd"))
        if path and asker == MEASURE:
            if self._callers.who(PROBED, _getframe(3).f_back) == USER:
                self.note(READ, path)
        elif path and asker == USER:
            kind = READ if self._callers.wants_status(_getframe(2)) else PROBED
            if (kind, path) not in self._seen:
                self.note(kind, path)

    def _list(self, path: object) -> None:
        self.use(LISTED, "." if path is None else path)

    def _open(self, path: object, mode: object, flags: int) -> None:
        if type(path) is str and "/__pycache__/" in path:
            return
        # Without a mode it is `os.open`, of which ours has told already, or the recorder's own.
        caller = _getframe(2).f_back
        if mode is not None or not caller or caller.f_globals.get("__file__") != OUR_FILE:
            self._open_below(path, flags)

    def _open_below(
        self,
        path: object = None,
        flags: object = 0,
        *_: object,
        dir_fd: object = None,
        **__: object,
    ) -> None:
        if isinstance(path, int) or not isinstance(flags, int):
            return
        if flags & O_PATH:
            self.use(PROBED, path, dir_fd)
        elif flags & _ACCESS_MODE == O_RDONLY:
            self.use(READ, path, dir_fd)
            self.on_open()
        elif (full := absolute(path, dir_fd)) and "/__pycache__/" not in full:
            self._write(full, flags)

    def _write(self, path: str, flags: int) -> None:
        """The event comes before the call, which may yet fail."""
        if self._callers.who(WRITTEN) != USER:
            return
        is_there = allows(path)
        if is_there and flags & O_EXCL:
            self.note(PROBED, path)
        elif flags & O_TRUNC and allows(path if is_there else _parent(path), W_OK):
            self.note(REPLACED, path)
        elif flags & _ACCESS_MODE == O_RDWR and not flags & O_EXCL:
            self.note(READ, path)
            self.note(WRITTEN, path)
        elif is_there:
            self.note(WRITTEN, path)
        else:
            self.note(CREATED if flags & O_CREAT and allows(_parent(path), W_OK) else PROBED, path)

    def _make(self, named: object, _: object, folder: object) -> None:
        if path := absolute(named, folder):
            self._write(path, O_CREAT | O_EXCL)

    def _remove(self, named: object, folder: object) -> None:
        if path := absolute(named, folder):
            self.use(PROBED, path)
            if allows(path):
                self.use(WRITTEN, path)

    def _rename(self, source: object, target: object, start: object, folder: object) -> None:
        self._link(source, target, start, folder)
        self.use(WRITTEN, source, start)

    def _link(self, source: object, target: object, start: object, folder: object) -> None:
        self.use(ARGUMENT, source, start)
        path, to = absolute(source, start), absolute(target, folder)
        if not (path and to and allows(path)):
            self.use(PROBED, target, folder)
            return
        self.use(WRITTEN if _is_link(to) else REPLACED, to)  # What a link led to stays as it was.
        if _is_link(path) or allows(f"{path}/."):
            self._seen.clear()

    def _symlink(self, _: object, link: object, folder: object) -> None:
        if (path := absolute(link, folder)) and self._callers.who(WRITTEN) == USER:
            self._write(path, O_CREAT | O_EXCL)
            self._seen.clear()  # A path may now lead elsewhere.

    def _connect(self, database: object) -> None:
        if (name := as_text(database)) and name.startswith("file:"):
            name = name[5:].partition("?")[0]
        if name and name != ":memory:":
            self.use(READ, name)

    def _load_library(self, name: object) -> None:
        self._has_libraries = self._has_libraries or name is not None
        if "/" in (as_text(name) or ""):
            self.use(READ, name)

    def _import(self, module: str, file: object, *_: object) -> None:
        """Only an extension has its file in this event."""
        if file and (path := absolute(file)):
            self._has_libraries = True
            if self._areas.locate(path)[0] != NOISE:
                self.note(READ, path)
            if module.endswith("_safetensors_rust"):
                self._await_safetensors()

    def _await_safetensors(self) -> None:
        run = _imp.exec_dynamic

        def exec_dynamic(module: Any) -> int:
            if not module.__name__.endswith("_safetensors_rust"):
                return run(module)
            _imp.exec_dynamic = run
            status = run(module)
            self._standins.safely(self._watch_safetensors, module)
            return status

        _imp.exec_dynamic = exec_dynamic

    def _watch_safetensors(self, module: Any) -> None:
        def note(filename: object = None, *_: object, **__: object) -> None:
            self.use(READ, filename)

        safely = self._standins.safely
        for name in filter(vars(module).__contains__, ("safe_open", "_safe_open_handle")):
            try:  # so that it stays the same class
                getattr(module, name).__init__ = lambda _, *a, **k: safely(note, *a, **k)
            except TypeError:
                self._standins.before(module, name, note)

    def look_at_libraries(self) -> None:
        """Those of the project, which the dynamic linker may have loaded for another."""
        maps = content_of("/proc/self/maps") if self._has_libraries else ""
        for path in {line[line.find(" /") + 1 :] for line in maps.split("\n") if " /" in line}:
            if self._areas.is_projects(path) and allows(path):
                self.note(READ, path)


def _parent(path: str) -> str:
    return path.rstrip("/").rpartition("/")[0] or "/"


def _is_link(path: str) -> bool:
    return real(path) != normal(f"{real(_parent(path))}/{path.rstrip('/').rpartition('/')[2]}")
