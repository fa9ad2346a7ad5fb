"""Measures a command's wall time, and the processor time of all that it starts."""

import ctypes
import os
import resource
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from measuring import Command

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE = 30
# Leaves behind a process in a session of its own, which goes on to use 0.3 processor seconds.
_ORPHAN = """
import os, time
if not os.fork():
    os.setsid()
    while time.process_time() < 0.3:
        pass
"""


class Usage(NamedTuple):
    status: int
    wall: float  # until the command itself has ended
    processor: float
    others: float  # the processor time that the rest of the machine used meanwhile


def adopt_orphans() -> None:
    """The kernel adds a process's time to whoever waits for it, which would else be init."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if measure([sys.executable, "-c", _ORPHAN], Path(), {}, Path(os.devnull)).processor < 0.28:
        raise SystemExit("this system does not count the processor time of orphans")


def measure(command: Command, folder: Path, env: Mapping[str, str], log: Path) -> Usage:
    ours, machine, began = _children_seconds(), _machine_seconds(), time.perf_counter()
    with log.open("w") as file:
        status = subprocess.call(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    wall = time.perf_counter() - began
    _wait_for_orphans(command)
    processor = _children_seconds() - ours
    return Usage(status, wall, processor, _machine_seconds() - machine - processor)


def _wait_for_orphans(command: Command) -> None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.02)
        except ChildProcessError:
            return
    raise SystemExit(f"{' '.join(command)} has left a process running")


def _children_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _machine_seconds() -> float:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")
