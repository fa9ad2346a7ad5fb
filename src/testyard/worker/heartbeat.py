"""A job's sign of life: the time, written into its attempt's folder each second.

A job that is killed writes no last event, and its run's owner may be gone too. Its GPUs are then
booked up to its last beat.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

INTERVAL = 1  # seconds


def beat(path: Path, at: float) -> None:
    """Writes in place and always as many bytes, so that a full disk does not stop it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        try:
            os.write(descriptor, b"%16.3f" % at)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def beating(path: Path) -> Iterator[None]:
    """By a timer and not a thread, since the supervisor forks. No child inherits a timer."""
    signal.signal(signal.SIGALRM, lambda *_: beat(path, time.time()))
    signal.setitimer(signal.ITIMER_REAL, INTERVAL, INTERVAL)
    beat(path, time.time())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        beat(path, time.time())
