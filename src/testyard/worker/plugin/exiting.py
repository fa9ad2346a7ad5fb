"""Reports that a wrapped pytest has exited, since its wrapper may hide how.

A parent of our own would know, but a sanitizer or a profiler would then watch that parent.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..events import PythonExited, Writer, encode


class ExitReport:
    """To be made before any of the user's code runs, so that its exit handler is the last."""

    def __init__(self, stream: Path, events: Writer) -> None:
        self._events = events
        self._write_last = _last_writer(stream) or events.write
        self._status: int | None = None  # stays so if pytest raises an exception
        # Bound now, since tests patch `os`.
        self._getpid, self._exit, self._pid = os.getpid, os._exit, os.getpid()
        atexit.register(self._at_exit)
        os._exit = self._exit_at_once

    def of(self, run: Callable[[], int]) -> int:
        try:
            self._status = run()
        except SystemExit as exit:
            if isinstance(code := exit.code or 0, int):
                self._status = int(code)
            raise
        return self._status

    def _at_exit(self) -> None:
        if self._status is not None and self._getpid() == self._pid:
            self._write_last(PythonExited(self._status))

    def _exit_at_once(self, status: int) -> NoReturn:
        """Some plugins leave in this way, to spare a teardown that hangs."""
        try:
            if self._getpid() == self._pid:
                self._events.write(PythonExited(int(status)))
        finally:
            self._exit(status)


def _last_writer(stream: Path) -> Callable[[PythonExited], None] | None:
    """C's `exit` writes out its buffers after every destructor has run, and a crash never does."""
    try:
        import ctypes

        libc = ctypes.CDLL(None)
    except (ImportError, OSError):
        return None
    libc.fopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fopen(os.fsencode(stream), b"ae"))
    return (lambda event: libc.fputs(encode(event), file)) if file else None
