"""Finds and ends processes by descent, never by name, on Linux.

The supervisor and the keepers use it to leave nothing running, the plugin to notice leaks, and the
engine to tell whether a run's owner or a local job is still alive.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Callable

# Bound now, since tests patch these.
from os import close, listdir, read
from os import open as open_file
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_HELPERS = re.compile(
    r"multiprocessing\.(resource_tracker|forkserver)|loky\.backend|_inductor/compile_worker"
    r"|torch_shm_manager|\b[op]rted\b"
)


class LiveProcess(NamedTuple):
    pid: int
    parent: int
    born: int  # tells a process from a later one with the same pid


def _read(pid: int, name: str, limit: int = 4096) -> bytes:
    try:
        descriptor = open_file(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return read(descriptor, limit)
        finally:
            close(descriptor)
    except OSError:
        return b""


def look_up(pid: int) -> LiveProcess | None:
    """None if the process has ended, reaped or not."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    # A process shows as a zombie once its first thread has ended, while others may still run.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return LiveProcess(pid, int(fields[1]), int(fields[19]))


def is_alive(pid: int, born: int) -> bool:
    process = look_up(pid)
    return process is not None and process.born == born


def command_of(pid: int) -> str:
    return " ".join(_read(pid, "cmdline").decode(errors="replace").replace("\0", " ").split())


def is_library_helper(command: str) -> bool:
    """Libraries start these once, on first use, and they end by themselves after their parent."""
    return bool(_HELPERS.search(command))


def all_pids() -> set[int]:
    return {int(name) for name in listdir("/proc") if name.isdigit()}


def descendants(root: int, among: set[int] | None = None) -> list[LiveProcess]:
    children = defaultdict(list)
    for pid in all_pids() if among is None else among:
        if process := look_up(pid):
            children[process.parent].append(process)
    found = children.pop(root, [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def carrying(variable: str, value: str) -> list[LiveProcess]:
    """The processes that inherited this setting, for when their ancestors are gone."""
    setting = os.fsencode(f"{variable}={value}")
    pids = (pid for pid in all_pids() if setting in _read(pid, "environ", 2 << 20).split(b"\0"))
    return [process for process in map(look_up, pids) if process]


def send(pid: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)


def end(
    find: Callable[[], list[LiveProcess]], grace: float = 1, patience: float = 30
) -> list[LiveProcess]:
    """Terminate, then kill, until `find` finds nothing. Returns those that cannot be killed."""
    start = time.monotonic()
    asked: set[LiveProcess] = set()
    while (alive := find()) and (waited := time.monotonic() - start) < patience:
        for process in alive:
            if waited >= grace:
                send(process.pid, signal.SIGKILL)
            elif process not in asked:
                send(process.pid, signal.SIGTERM)
        asked.update(alive)
        time.sleep(0.02)
    return alive


def reap() -> dict[int, int]:
    """The exit statuses of all children that have ended, adopted ones too."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[child[0]] = os.waitstatus_to_exitcode(child[1])
    return statuses


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def adopt_orphans() -> None:
    """Keep every descendant below this process, even one that detaches itself."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(signal_number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal_number)


def _prctl(option: int, value: int) -> None:
    import ctypes  # kept out of the tests' process, which needs none of this

    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")
