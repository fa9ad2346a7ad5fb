"""Imports the worker's modules from its zipapp. `folder` packs that, and `__main__` calls this.

Python's own `zipimport` takes the bytecode of one version only. Under any other it would compile
each module twice in every process, and its tracebacks would name the files of the packing machine.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import Any
from zipimport import zipimporter


class Finder:
    """Serves one folder of the archive. It is on no search path, so the tests never meet it."""

    def __init__(self, archive: zipimporter, folder: str, is_unseen: bool = False) -> None:
        self._archive, self._folder, self._is_unseen = archive, folder, is_unseen
        sys.path_importer_cache[folder] = self

    def find_spec(self, name: str, target: object = None) -> "ModuleSpec | None":
        stem = os.path.join(self._folder, name.rpartition(".")[2])
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            try:
                self._archive.get_data(path)
            except OSError:
                continue
            if path.endswith("/__init__.py"):
                Finder(self._archive, stem, self._is_unseen)
            kind = _UnseenLoader if self._is_unseen else _Loader
            return spec_from_file_location(name, path, loader=kind(self._archive, name, path))
        return None


def install_unseen(archive: zipimporter) -> None:
    """For a process of the user's own, which must not count the worker in its coverage."""
    folder = os.path.join(archive.archive, "testyard_worker")
    Finder(archive, folder, is_unseen=True)
    package = sys.modules["testyard_worker"] = ModuleType("testyard_worker")
    package.__path__ = [folder]


class _Loader(SourceFileLoader):
    """Bytecode that the archive lacks is cached in a folder beside it."""

    def __init__(self, archive: zipimporter, name: str, path: str) -> None:
        super().__init__(name, path)
        self._zip = archive

    def get_data(self, path: str) -> bytes:
        try:
            return self._zip.get_data(path)
        except OSError:
            return super().get_data(self._beside(path))

    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        super().set_data(self._beside(path), data)

    def path_stats(self, path: str) -> dict[str, int]:
        return {"mtime": 0, "size": len(self._zip.get_data(path))}  # The archive never changes.

    def _beside(self, path: str) -> str:
        return path.replace(self._zip.archive, f"{self._zip.archive}.cache", 1)


class _UnseenLoader(_Loader):
    def get_code(self, fullname: str) -> "CodeType | None":
        code = super().get_code(fullname)
        return code and renamed(code, f"<{fullname}>")  # coverage.py passes over such a name


def renamed(code: CodeType, name: str) -> CodeType:
    parts = tuple(renamed(c, name) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=name, co_consts=parts)
