"""Imports the worker's modules from its zipapp. `folder` packs that, and `__main__` calls this.

Python's own `zipimport` takes the bytecode of one version only. Under any other it would compile
each module twice in every process, and its tracebacks would name the files of the packing machine.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from zipimport import zipimporter

_ARCHIVE = zipimporter(os.path.dirname(os.path.dirname(__file__)))


class _Loader(SourceFileLoader):
    """Bytecode that the archive lacks is cached in a folder beside it."""

    def get_data(self, path: str) -> bytes:
        try:
            return _ARCHIVE.get_data(path)
        except OSError:
            return super().get_data(_beside(path))

    def set_data(self, path: str, data: bytes, *, _mode: int = 0o666) -> None:  # type: ignore[override]
        super().set_data(_beside(path), data)

    def path_stats(self, path: str) -> dict[str, int]:
        return {"mtime": 0, "size": len(_ARCHIVE.get_data(path))}  # The archive never changes.


def _beside(path: str) -> str:
    return path.replace(_ARCHIVE.archive, f"{_ARCHIVE.archive}.cache", 1)


class Finder:
    """Serves one folder of the archive. It is on no search path, so the tests never meet it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def install(self) -> None:
        sys.path_importer_cache[self._folder] = self

    def find_spec(self, name: str, target: object = None) -> "ModuleSpec | None":
        stem = os.path.join(self._folder, name.rpartition(".")[2])
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            try:
                _ARCHIVE.get_data(path)
            except OSError:
                continue
            if path.endswith("/__init__.py"):
                Finder(stem).install()
            return spec_from_file_location(name, path, loader=_Loader(name, path))
        return None
