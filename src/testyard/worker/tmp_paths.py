"""Keeps the `tmp_path` of each failed test, since the job's temporary folder ends with it.

pytest registers a folder while its test runs, and the keeper copies what is still registered
afterwards. So the files of a test that crashed or hung are kept too.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from .events import Kept
from .task import Task

MAX_BYTES = 256 << 20  # of an attempt
_LEAST_BYTES = 16 << 10  # what a file counts as, which bounds their number


def _register_of(task: Task, node_folder: Path) -> Path:
    return node_folder / f"tmp-paths-{task.token}-{task.rank}"


class Register:
    def __init__(self, task: Task, node_folder: Path) -> None:
        path = _register_of(task, node_folder) if task.keeps_files else os.devnull
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115 - open for the process's life
        self._settled = self._size = 0

    def add(self, test: str, folder: str) -> None:
        self._size += self._file.write(json.dumps([test, folder]).encode() + b"\n")

    def settle(self, keep: bool) -> None:
        if not keep and self._size > self._settled:
            with contextlib.suppress(OSError):
                self._file.truncate(self._settled)
            self._size = self._settled
        self._settled = self._size


def keep(task: Task, node_folder: Path) -> Iterator[Kept]:
    register, top = _register_of(task, node_folder), task.attempt.tmp
    lines = register.read_bytes().splitlines() if register.exists() else []
    room = MAX_BYTES - sum(size for _, size in _files(top)) if lines else 0
    for test, folder in map(json.loads, lines):
        name = f"{task.path.name.rpartition('-')[2]}-{task.rank}-{os.path.basename(folder)}"
        files, copied = sorted(_files(Path(folder)), key=lambda file: file[1]), 0
        for file, size in (one for one in files if one[1] <= room):
            with contextlib.suppress(OSError):
                target = top / name / file.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
                room, copied = room - size, copied + 1
        if files:
            yield Kept(test, folder, name, whole=copied == len(files))


def _files(top: Path) -> Iterator[tuple[Path, int]]:
    """Plain files with their sizes. Links are left out, since they may lead anywhere."""
    for folder, _, names in os.walk(top):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    yield path, max(status.st_size, _LEAST_BYTES)
