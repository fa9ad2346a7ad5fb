"""Read-only views of a project's files: as they lie on disk, or as a commit holds them."""

import hashlib
import os
import stat
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from testyard.core.model.errors import UsageError
from testyard.core.workspace import git
from testyard.core.workspace.blobs import Blobs

_MAX_BYTES = 8 << 20
_SUBMODULE, _LINK = "160000", "120000"


class WorkingTree:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(name for name, mode in self._modes.items() if stat.S_ISREG(mode))

    @cached_property
    def closed(self) -> frozenset[str]:
        return frozenset(self._modes.keys() - self.paths)

    @cached_property
    def _modes(self) -> dict[str, int]:
        listed = git.git(self._root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        modes = {}
        for name in filter(None, listed.split("\0") if listed else self._walk()):
            with suppress(OSError):  # deleted, though git still lists it
                modes[name.rstrip("/")] = os.lstat(f"{self._root}/{name}").st_mode
        return modes

    def _walk(self) -> list[str]:
        paths: list[str] = []
        for folder, folders, files in os.walk(self._root):
            if "pyvenv.cfg" in files or "conda-meta" in folders:
                folders.clear()
                continue
            folders[:] = set(folders) - {".git", ".testyard", "node_modules"}
            links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
            paths += (f"{folder}/{name}" for name in (*files, *links))
            paths += [] if files or folders else [folder]  # as an archive leaves a submodule
        return [os.path.relpath(path, self._root) for path in paths]

    def read(self, path: str) -> bytes | None:
        file = (self._root / path).resolve()
        try:
            is_readable = file.is_relative_to(self._root) and file.stat().st_size <= _MAX_BYTES
            return file.read_bytes() if is_readable else None
        except OSError:
            return None

    def digest(self, path: str) -> str:
        data = self.read(path) or b""
        return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


class Revision:
    """The files of a commit, with no checkout. `folder` may be a bare repository.

    In a folder of a working tree, it holds what is below that folder. Use it in a `with`.
    """

    def __init__(self, folder: Path, revision: str) -> None:
        commit = git.commit_of(folder, revision)
        if not commit:
            raise UsageError(
                f"{revision!r} is no commit here", "Check the name, or fetch it first."
            )
        self.commit = commit
        self._reader = Blobs(folder)
        self._blobs: dict[str, str] = {}
        closed = set()
        for row in git.git_list(folder, "ls-tree", "-r", commit):
            about, _, path = row.partition("\t")
            mode, _, blob = about.split()
            if mode in (_SUBMODULE, _LINK):
                closed.add(path)
            else:
                self._blobs[path] = blob
        self.paths = frozenset(self._blobs)
        self.closed = frozenset(closed)

    def __enter__(self) -> Self:
        self._reader.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.__exit__()

    def read(self, path: str) -> bytes | None:
        return self._reader.read(self._blobs[path], _MAX_BYTES)

    def digest(self, path: str) -> str:
        return self._blobs[path]
