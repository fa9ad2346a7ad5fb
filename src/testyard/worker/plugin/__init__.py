"""Runs pytest in this process, with plugins that keep one shard's tests and report on them.

A keeper starts `main`, which checks that pytest is there and hands over to `session`. The plugins
are passed as objects, so a pytest that a test starts inherits nothing.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import io
import os
import sys
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NoReturn

from ..events import Problem, PythonExited, Writer, encode
from ..masking import REPLACED_VARIABLE, job_secrets
from ..startup import site_of
from ..task import STACKS_SIGNAL, WHEEL_VARIABLE, Task

# Hook wrappers are of pluggy's old kind, which pytest 7 may be installed with.
Wrapper = Generator[None, Any, None]


def main(folder: str, rank: str, node: str, *added: str) -> int:
    task = Task.load(folder)
    task.place = int(rank), node
    events, secrets = task.events(), job_secrets()
    os.environ.pop(REPLACED_VARIABLE, None)
    if task.wrapper and not _is_first_to_start(task):
        fix = "For several ranks use launcher, and for another try use retries."
        events.write(Problem("misuse", "the wrapper starts pytest more than once", fix))
        return 4
    if added:
        message = f"the wrapper adds {' '.join(added)} to the command that it is given"
        events.write(Problem("misuse", message, "Give pytest's options in args."))
        return 4
    stacks = os.open(task.stacks(task.rank), os.O_WRONLY | os.O_CREAT, 0o644)
    # With `chain` the signal then ends the process, and does not wake a call that hangs.
    faulthandler.register(STACKS_SIGNAL, stacks, chain=True)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        # As under pytest's capture, and so that a crash loses no line.
        stream.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)
    if not os.environ.get("PYTHONSAFEPATH") and not os.environ.get(WHEEL_VARIABLE):
        sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    _tell_the_recorder(task)
    gc.disable()
    if lack := _lack_of_pytest():
        fix = f"Install it with `{sys.executable} -m pip install -U pytest`, or pass --python."
        events.write(Problem("misuse", f"{sys.executable} {lack}", fix))
        return 4
    from .session import run

    # pytest's own objects live to the end, so the collector need never look at them. Nothing of
    # the user's is frozen: a test may count on `gc.collect()` to free a model.
    gc.freeze()
    gc.enable()
    if not task.wrapper:
        return run(task, events, secrets)
    return ExitReport(task.stream(task.rank), events).of(lambda: run(task, events, secrets))


def _tell_the_recorder(task: Task) -> None:
    """It has started with Python, unless a wrapper has replaced PYTHONPATH."""
    site, answers = site_of(task), list[str]()
    sys.audit("testyard.main", str(site), answers)
    if not answers and (file := site / "sitecustomize.py").exists():
        exec(compile(file.read_bytes(), "<testyard>", "exec"), {"__name__": "late"})
        sys.audit("testyard.main", str(site), answers)


def _is_first_to_start(task: Task) -> bool:
    """The pass of a second pytest would read as a retry that lifts the first one's failure."""
    try:
        with task.pid_file(task.rank).open("x") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        return False
    return True


def _lack_of_pytest() -> str:
    try:
        import pytest
    except ModuleNotFoundError as error:
        if error.name != "pytest":
            raise
        return "has no pytest"
    if not hasattr(pytest, "version_tuple"):  # new in pytest 7
        return f"has pytest {pytest.__version__}, and testyard needs 7 or newer"
    return ""


class ExitReport:
    """Reports that pytest has exited, since its wrapper or its script may hide how.

    A parent of our own would know, but a sanitizer or a profiler would then watch that parent.
    Make it before any of the user's code runs, so that its exit handler is the last.
    """

    def __init__(self, stream: Path, events: Writer) -> None:
        self._events = events
        self._write_last = _last_writer(stream) or events.write
        self.status: int | None = None  # stays so if pytest raises an exception
        # Bound now, since tests patch `os`.
        self._getpid, self._exit, self._pid = os.getpid, os._exit, os.getpid()
        atexit.register(self._at_exit)
        os._exit = self._exit_at_once

    def of(self, run: Callable[[], int]) -> int:
        try:
            self.status = run()
        except SystemExit as exit:
            if isinstance(code := exit.code or 0, int):
                self.status = int(code)
            raise
        return self.status

    def _at_exit(self) -> None:
        if self.status is not None and self._getpid() == self._pid:
            self._write_last(PythonExited(self.status))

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
