"""What is kept of the tests' output: a bounded log, and the `tmp_path` of each failure.

The keeper feeds the log from a pipe, into which the plugin writes markers that say whose output
follows. Events tell the engine where each test's part lies.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .events import Kept, Output, Writer
from .masking import Mask, job_secrets

if TYPE_CHECKING:  # Reports import this module, and need no task.
    from .task import Task

MAX_LOG = 256 << 20
STACKS_HEADING = "[testyard is killing this process. Its threads stand here:]"
_MAX_MARKER = 1 << 20
_LAST_OUTPUT = 8 << 10
# Python starts a zipapp through `runpy`, whose two frames stand next to that of our `__main__`.
_RUNPY = r'(  File "[^"]*runpy(>|\.py)".*\n?(    .*\n)*){0,2}'
_OWN_START = rf'^{_RUNPY}  File "[^"]*/worker\.zip/__main__\.py".*\n?{_RUNPY}'
_OWN_FRAME = r'^  File "[^"]*/(_pytest|pluggy|testyard_worker)/.*\n?'
MAX_KEPT = 256 << 20  # of an attempt
_LEAST_BYTES = 16 << 10  # what a file counts as, which bounds their number


class Log:
    """Keeps the start and the end of each test's output, and says where in the file they are."""

    def __init__(self, path: Path, token: str, events: Writer, secret: str = "") -> None:
        self._file = open(path, "ab")  # noqa: SIM115 - closed by close()
        self._opening = f"\0{token}".encode()
        self._events = events
        self._mask = Mask([secret, *(value for _, value in job_secrets())])
        self._unread = b""
        self._last = b""
        self._open_section("")

    @property
    def last_output(self) -> str:
        return self._last.decode(errors="replace").strip()

    def feed(self, chunk: bytes) -> None:
        data, at = self._unread + chunk, 0
        while (start := data.find(self._opening, at)) >= 0:
            end = data.find(b"\0", start + len(self._opening))
            if end < 0:
                break
            self._add(data[at:start])
            self._close_section()
            self._open_section(data[start + len(self._opening) : end].decode(errors="replace"))
            at = end + 1
        if start < 0 or len(data) - start > _MAX_MARKER:
            # The chunk may end with the first bytes of a marker.
            start = data.find(b"\0", max(at, len(data) - len(self._opening) + 1))
            start = len(data) if start < 0 else start
        self._add(data[at:start])
        self._unread = data[start:]
        self._file.flush()

    def close(self) -> None:
        self._add(self._unread)
        self._close_section()
        self._file.close()

    def _open_section(self, test: str) -> None:
        # A share of what is left: 2 MiB at first, and never so much that the log overflows.
        self._allowance = max(0, MAX_LOG - self._file.tell()) // 128
        if test and self._allowance:
            self._file.write(f"==> {test}\n".encode())
        self._test = test
        self._offset = self._file.tell()
        self._size = 0
        self._tail = bytearray()

    def _add(self, output: bytes) -> None:
        """Markers are taken out first: they hold ids, which must stay as they are."""
        if output:
            self._keep(self._mask.feed(output))

    def _keep(self, data: bytes) -> None:
        room = max(0, self._allowance - self._size)
        self._file.write(data[:room])
        self._tail += data[room:]
        del self._tail[: max(0, len(self._tail) - self._allowance)]
        self._size += len(data)
        self._last = (self._last + data[-_LAST_OUTPUT:])[-_LAST_OUTPUT:]

    def _close_section(self) -> None:
        self._keep(self._mask.feed(b""))
        if not self._size or not self._allowance:
            return
        dropped = self._size - 2 * self._allowance
        if dropped > 0:
            self._file.write(f"\n[testyard left out {dropped:,} bytes of output]\n".encode())
        self._file.write(self._tail if self._last.endswith(b"\n") else self._tail + b"\n")
        if self._test:
            self._file.flush()
            name, length = os.path.basename(self._file.name), self._file.tell() - self._offset
            self._events.write(Output(self._test, name, self._offset, length))


def marker(token: str, test: str) -> bytes:
    """`token` is random, so that no output passes for a marker. An empty id ends a test's."""
    return f"\0{token}{test}\0".encode()


def size_of(log: Path) -> int:
    return log.stat().st_size if log.exists() else 0


def end_of(log: Path, start: int = 0) -> str:
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 2000))
        return file.read().decode(errors="replace").strip()


def without_own_frames(stacks: str) -> str:
    """pytest's frames would push the test's out of sight."""
    return re.sub(f"(?m){_OWN_START}|{_OWN_FRAME}", "", stacks)


class TmpPaths:
    """The plugin lists a `tmp_path` while its test runs, and takes it off the list after a pass.

    The keeper copies what is still listed, so the files of a crashed or hung test are kept too.
    """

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


def keep_tmp_paths(task: Task, node_folder: Path) -> Iterator[Kept]:
    register, top = _register_of(task, node_folder), task.attempt.tmp
    lines = register.read_bytes().splitlines() if register.exists() else []
    room = MAX_KEPT - sum(size for _, size in _files(top)) if lines else 0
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


def _register_of(task: Task, node_folder: Path) -> Path:
    return node_folder / f"tmp-paths-{task.token}-{task.rank}"


def _files(top: Path) -> Iterator[tuple[Path, int]]:
    """Plain files with their sizes. Links are left out, since they may lead anywhere."""
    for folder, _, names in os.walk(top):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    yield path, max(status.st_size, _LEAST_BYTES)
