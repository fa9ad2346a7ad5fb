"""Notes the modules that a process runs, and for a unit their functions and where imports look."""

from __future__ import annotations

import sys
from _frozen_importlib_external import EXTENSION_SUFFIXES, PathFinder
from posix import listdir

from .callers import Callers, outside
from .files import Files
from .journal import CODE, COPY, OWING, PROBED, READ, SOUGHT, TEMPORARY_CODE, Journal
from .paths import NOISE, TEMPORARY, Areas, absolute, allows, content_of, normal
from .standins import StandIns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import CodeType
    from typing import Any

IS_FUNCTION, _IS_NESTED = 0x1, 0x10  # among a code object's flags
# These look at a function's code for its signature, its flags or its place.
_SHALLOW = {
    *("inspect", "functools", "dataclasses", "typing", "typing_extensions", "annotationlib"),
    *("asyncio", "unittest", "doctest", "pdb", "_pytest", "pluggy", "testyard"),
}
_FUNCTION = type(lambda: None)
_STANDARD: frozenset[str] = getattr(sys, "stdlib_module_names", frozenset())


class Modules:
    """Without a unit, only code from outside the project is an input of its own."""

    def __init__(self, journal: Journal, areas: Areas, files: Files) -> None:
        self._libraries = tuple(f"{one}/" for one in areas.libraries)
        self._journal, self._areas = journal, areas
        self._names: dict[str, list[str]] = {}  # by the file name in a code object
        files.on_import = self.names_of

    def handlers(self) -> dict[str, Callable[..., None]]:
        return {"exec": self._run}

    def _run(self, code: Any) -> None:
        self.names_of(getattr(code, "co_filename", ""))

    def names_of(self, file: str) -> list[str]:
        """Notes the module. Returns its names if it is the project's."""
        names = self._names.get(file)
        if names is None or (file[:1] not in "/<" and names):
            is_file = file and not file.startswith("<") and "/__pycache__/" not in file
            path = absolute(file) if is_file else None
            names = self._names[file] = sorted(
                {*(names or ()), *(self._note(path) if path else ())}
            )
        return names

    def _note(self, path: str) -> list[str]:
        if not path.startswith(self._libraries) and allows(path):
            for area, name in self._areas.places(path):
                if area is None:
                    self._journal.add(READ, name)
        return []


class UnitModules(Modules):
    def __init__(
        self, journal: Journal, areas: Areas, files: Files, callers: Callers, standins: StandIns
    ) -> None:
        super().__init__(journal, areas, files)
        self._files, self._callers, self._standins = files, callers, standins
        self._folders: dict[str, list[str]] = {}
        self._has_lines = False
        self.on_module: Callable[[CodeType, list[str]], None] = lambda code, names: None
        files.on_open = self._watch_lines
        self._watch_lines()
        self._watch_imports()
        for module in list(sys.modules.values()):  # What these have run, nobody has seen.
            file = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
            if isinstance(path := file.get("__file__"), str) and "/_testyard_" not in path:
                for name in self.names_of(path):
                    journal.add(READ, name)
        self.seek_loaded()

    def handlers(self) -> dict[str, Callable[..., None]]:
        return {
            "exec": self._run,
            "object.__getattr__": self._look,
            "function.__new__": self.enter,
            "code.__new__": self._remake,
            **dict.fromkeys(("sys.settrace", "sys.setprofile", "sys.addaudithook"), self._hook),
        }

    def is_own(self, file: str) -> bool:
        """Unlike `names_of`, it notes nothing."""
        return bool(self._names.get(file))

    def _hook(self) -> None:
        """`sys.monitoring` is silent inside such a hook, so the project's own may run anything."""
        if (frame := outside()) and self.names_of(frame.f_code.co_filename):
            self._journal.add(OWING, "a hook")

    def _note(self, path: str) -> list[str]:
        names = []
        for area, name in self._areas.places(path):
            if area == TEMPORARY:
                self._journal.add(TEMPORARY_CODE, name)
            elif area is None or (area != NOISE and not name.endswith(".py")):
                self._journal.add(READ, name)
            elif area != NOISE:
                self._journal.add(CODE, name)
                names.append(name)
        return names

    def _run(self, code: Any) -> None:
        file, frame = getattr(code, "co_filename", ""), outside()
        if frame and self._module_of(frame) == "_pytest.assertion.rewrite":
            # Its cached bytecode names the place from which the tree was copied.
            self._names[file] = self.names_of(str(frame.f_locals.get("fn", file)))
        if names := self.names_of(file):
            self.enter(code)
            self.on_module(code, names)

    def enter(self, code: CodeType) -> None:
        if code.co_flags & IS_FUNCTION and (names := self.names_of(code.co_filename)):
            if not hasattr(code, "co_qualname"):  # A nested one's outer function was entered.
                function = "" if code.co_flags & _IS_NESTED else f"*.{code.co_name}"
            else:
                function = code.co_qualname.partition(".<locals>")[0]
            self._add(names, function)

    def _remake(self, _: object, file: str, name: str, *__: object) -> None:
        """torch.compile runs a changed copy of a function in its place."""
        if sys.version_info < (3, 12) and (names := self._names.get(file)):
            self._add(names, f"*.{name}")

    def _add(self, names: list[str], function: str) -> None:
        if function and "<" not in function and "torch_dynamo_resume_in" not in function:
            for name in names:
                self._journal.add(CODE, name, function)

    def _look(self, function: Any, attribute: str) -> None:
        if attribute == "__code__" and type(function) is _FUNCTION:
            frame = sys._getframe(2).f_back
            module = self._module_of(frame) if frame else ""
            if module.partition(".")[0] not in _SHALLOW or (
                frame and frame.f_code.co_name == "getclosurevars"
            ):
                self.enter(function.__code__)

    def _module_of(self, frame: Any) -> str:
        return self._callers.about(frame.f_code.co_filename)[0]

    def _watch_lines(self) -> None:
        """Once `linecache` has opened a file, it answers without opening it again."""
        if self._has_lines or not hasattr(cache := sys.modules.get("linecache"), "updatecache"):
            return
        self._has_lines = True
        get, safely = cache.getlines, self._standins.safely  # type: ignore[union-attr]

        def getlines(filename: Any, module_globals: Any = None) -> Any:
            if isinstance(filename, str) and not filename.startswith("<"):
                safely(self._read_lines, filename)
            return get(filename, module_globals)

        vars(cache)["getlines"] = getlines
        getlines.__module__, getlines.__qualname__ = "linecache", "getlines"

    def _read_lines(self, file: str) -> None:
        self._files.use(READ, file)

    def _watch_imports(self) -> None:
        get, safely = PathFinder._get_spec, self._standins.safely  # type: ignore[attr-defined]

        def _get_spec(_: object, name: str, path: Any, target: object = None) -> Any:
            safely(self._seek, [name], path)
            spec = get(name, path, target)
            if not (spec and spec.loader):
                safely(self._miss, name, path)
            return spec

        PathFinder._get_spec = classmethod(_get_spec)  # type: ignore[attr-defined]

    def _miss(self, module: str, path: Any) -> None:
        """It may appear where git does not look: in an ignored folder, or outside the tree."""
        if module.partition(".")[0] in _STANDARD:
            return
        for entry in [one for one in path if isinstance(one, str)]:
            if (folder := absolute(entry or ".")) and self._areas.names(folder):
                for ending in ("", ".py", EXTENSION_SUFFIXES[0]):
                    self._files.note(PROBED, f"{folder}/{module.rpartition('.')[2]}{ending}")

    def seek_loaded(self) -> None:
        built_in = sys.builtin_module_names
        names = [one for one in list(sys.modules) if "." not in one and one not in built_in]
        self._seek(set(names) - {"__main__", "testyard_worker"}, sys.path)

    def _seek(self, modules: Iterable[str], path: Any) -> None:
        for entry in [one for one in path if isinstance(one, str)]:
            if (folder := absolute(entry or ".")) and folder not in self._folders:
                places = self._areas.places(folder)
                self._folders[folder] = [n for a, n in places if a not in (None, NOISE, TEMPORARY)]
            for module in modules:
                last = module.rpartition(".")[2]
                for name in self._folders.get(folder or "", ()):
                    self._journal.add(SOUGHT, f"{name}/{last}" if name else last)


def add_copies(journal: Journal, areas: Areas, sites: Iterable[str]) -> None:
    """`pip install .` puts the project where only libraries lie otherwise."""
    for site in (one for one in sites if allows(f"{one}/.") and not areas.is_projects(one)):
        for info in (f"{site}/{one}" for one in listdir(site) if one.endswith(".dist-info")):
            origin = content_of(f"{info}/direct_url.json").partition('"file://')[2]
            if not origin or not areas.is_projects(normal(_unquoted(origin.partition('"')[0]))):
                continue
            files = (line.partition(",")[0] for line in content_of(f"{info}/RECORD").split("\n"))
            for name in {file.partition("/")[0] for file in files}:
                is_other = name.startswith("__") or name.endswith((".pth", ".dist-info"))
                if name.partition(".")[0].isidentifier() and not is_other:
                    areas.add(f"{site}/{name}", f"{site}/{name}")
                    journal.add(COPY, f"{site}/{name}")


def _unquoted(url: str) -> str:
    first, *rest = url.split("%")
    data = first.encode() + b"".join(bytes.fromhex(one[:2]) + one[2:].encode() for one in rest)
    return data.decode("utf-8", "surrogateescape")
