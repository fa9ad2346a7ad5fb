"""Whether a process still drives a run, and when each of its jobs last gave a sign of life.

The reconciler books an attempt's time by it, and `show` and the dashboard tell a stalled run by it.
"""

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Literal

import msgspec

from testyard.core.model.run import Attempt
from testyard.worker import processes
from testyard.worker.events import open_plain_file
from testyard.worker.folder import AttemptFolder

_TIME_TO_TAKE_A_LEASE = 30
_SILENT_AFTER = 10  # seconds

JobState = Literal["queued", "running", "silent"]


def own_name() -> str:
    """This process, as the owner of a run."""
    me = processes.look_up(os.getpid())
    assert me
    return f"{socket.gethostname()} {me.pid} {me.born}"


def is_dead(owner: str) -> bool:
    """Of an owner on another host, only the end of its lease can tell."""
    host, pid, born = owner.split()
    return host == socket.gethostname() and not processes.is_alive(int(pid), int(born))


def is_driven(created: float, owner: str | None, lease_until: float | None) -> bool:
    """For a run that has not ended. One that no process drives is stalled."""
    if owner and lease_until:
        return lease_until > time.time() and not is_dead(owner)
    return created + _TIME_TO_TAKE_A_LEASE > time.time()


def skew_of(folder: Path) -> float:
    """By how much the job's clock is ahead of ours."""
    return _number_in(AttemptFolder(folder).skew) or 0


def last_sign(folder: Path) -> float | None:
    """None if the job has not begun. That of an earlier release has only its last event."""
    files = AttemptFolder(folder)
    if beat := _number_in(files.heartbeat):
        return min(beat - skew_of(folder), time.time())
    with contextlib.suppress(OSError):
        return min(files.events.lstat().st_mtime, time.time())
    return None


def job_state(attempt: Attempt, is_stalled: bool) -> JobState:
    """Of an active attempt. A run's owner would have closed it, if its job were gone."""
    if (sign := last_sign(attempt.folder)) is None:
        return "silent" if is_stalled else "queued"
    return "silent" if is_stalled and time.time() - sign > _SILENT_AFTER else "running"


def _number_in(path: Path) -> float | None:
    with contextlib.suppress(OSError, ValueError), open(open_plain_file(path), "rb") as file:
        return msgspec.json.decode(file.read(32), type=float)
    return None
