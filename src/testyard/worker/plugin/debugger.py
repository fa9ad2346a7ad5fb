"""Gives pdb the user's terminal, for `--pdb`, `--trace` and `breakpoint()`.

The command that follows the run lends its terminal to one process at a time, in `cli/debugging.py`.
What is typed and shown there passes through no log. `session` registers this plugin.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import pytest
from _pytest.capture import DontReadFromInput

from .. import events as ev
from ..halt import Halt
from ..job import QUIT, TERMINAL_VARIABLE
from ..output import end_of
from ..task import Task
from . import Wrapper
from .reporter import Reporter
from .stopper import Stopper

_NO_TERMINAL = "a debugger needs a terminal, and a local stage without a container or ranks"
_STREAMS = (0, 1, 2)


class Debugger:
    def __init__(self, task: Task, reporter: Reporter, events: ev.Writer) -> None:
        self._task = task
        self._reporter = reporter
        self._events = events
        # A testyard that a test starts must not find it.
        address = os.environ.pop(TERMINAL_VARIABLE, "")
        self._address = address if task.job.options.may_debug and task.ranks == 1 else ""
        self._own = [os.dup(one) for one in _STREAMS] if self._address else []
        self._loan: tuple[socket.socket, int] | None = None  # with the terminal's descriptor
        self._stdin = sys.stdin
        self._since = 0.0
        self._has_quit = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        self._config = config
        for name, flag in (("usepdb", "--pdb"), ("trace", "--trace")):
            if getattr(config.option, name, False) and not self._address:
                setattr(config.option, name, False)
                self._events.write(ev.Problem("note", f"{flag} is turned off: {_NO_TERMINAL}"))
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(self) -> None:
        """pytest prints the traceback before it opens the debugger."""
        if not getattr(self._config.option, "usepdb", False):
            return
        if self._task.attempt.cancel.exists():  # with --pdb an interrupt is a failure like any
            raise KeyboardInterrupt
        self._borrow()

    @pytest.hookimpl(trylast=True)  # after pytest-timeout has stopped its own timer
    def pytest_enter_pdb(self, pdb: Any) -> None:
        __tracebackhide__ = True
        is_ours = sys.stdin is sys.__stdin__ or isinstance(sys.stdin, DontReadFromInput)
        if not is_ours:  # The test types the commands itself.
            return
        self._borrow()
        pdb.nosigint = True  # or a cancel would open it again
        interact = pdb.interaction

        def interact_on_terminal(*args: Any) -> None:
            """After `continue` a debugger may stop again, and no hook says so."""
            self._borrow()
            try:
                interact(*args)
            finally:
                if getattr(pdb, "quitting", False):
                    self._quit()

        pdb.interaction = interact_on_terminal

    def pytest_leave_pdb(self) -> None:
        self.give_back()

    def _borrow(self) -> None:
        __tracebackhide__ = True
        if self._has_quit:
            self._quit()
        is_new = self._loan is None
        self._loan = self._loan or self._ask()
        if capture := self._config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_fixture()
        _redirect([self._loan[1]] * len(_STREAMS))
        if is_new:
            self._stdin, sys.stdin = sys.stdin, sys.__stdin__
            print(self._heading(), flush=True)

    def _ask(self) -> tuple[socket.socket, int]:
        """Waits for its turn. The tests' deadlines rest meanwhile."""
        __tracebackhide__ = True
        if not self._address:
            self._refuse()
        plugins = self._config.pluginmanager
        if not plugins.has_plugin("testyard-debugged"):
            plugins.register(_Returner(self), "testyard-debugged")
            plugins.register(Stopper(self._task, self._reporter))
        self._events.write(ev.Debugging("began"))
        self._since = self._reporter.clock.now()
        lender, answer, descriptors = socket.socket(socket.AF_UNIX), b"", list[int]()
        lender.settimeout(None)
        with contextlib.suppress(OSError):
            lender.connect(f"\0{self._address}")
            answer, descriptors, _, _ = socket.recv_fds(lender, len(QUIT), 1)
        if not descriptors:
            lender.close()
            self._end()
            if answer == QUIT:
                self._quit()
            self._refuse()
        os.set_inheritable(descriptors[0], False)
        return lender, descriptors[0]

    def _heading(self) -> str:
        """With what the test has printed, which is in the log and not in pytest's capture."""
        test = self._reporter.current_test
        if not test:
            return ""
        time.sleep(0.1)  # for the keeper to write it
        _, found, output = end_of(self._task.log(0)).rpartition(f"==> {test}\n")
        return f"\n==> {test}\n{output if found else ''}".rstrip()

    def _refuse(self) -> NoReturn:
        __tracebackhide__ = True
        reason = f"it reached a breakpoint, but {_NO_TERMINAL}"
        self._reporter.overrule("failed", reason)  # The test may catch the exception, or be xfail.
        pytest.fail(reason)

    def _quit(self) -> NoReturn:
        if not self._has_quit:
            self._has_quit = self._reporter.asked_to_stop = True
            Halt(self._task.job, self._task.attempt).quit()
            self._events.write(ev.Debugging("quit"))
        self._reporter.overrule("not_run", "the debugger was quit")
        self.give_back()
        pytest.exit("Quitting debugger")

    def give_back(self) -> None:
        if self._loan is None:
            return
        (lender, terminal), self._loan = self._loan, None
        with self._without_capture():
            _redirect(self._own)
        sys.stdin = self._stdin
        os.close(terminal)
        with lender, contextlib.suppress(OSError):
            lender.sendall(QUIT if self._has_quit else b"\n")
        self._end()

    def _end(self) -> None:
        self._reporter.debugged += self._reporter.clock.now() - self._since
        self._events.write(ev.Debugging("ended"))

    @contextlib.contextmanager
    def _without_capture(self) -> Iterator[None]:
        """`capfd` has redirected the same descriptors."""
        capture: Any = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            yield


class _Returner:
    """Ends a loan that no `continue` has ended, as when the user steps out of the test."""

    def __init__(self, debugger: Debugger) -> None:
        self._debugger = debugger

    def pytest_runtest_logreport(self) -> None:
        self._debugger.give_back()

    def pytest_runtest_logfinish(self) -> None:
        self._debugger.give_back()

    def pytest_collectreport(self) -> None:
        self._debugger.give_back()


def _redirect(descriptors: list[int]) -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(ValueError, OSError):
            stream.flush()  # type: ignore[union-attr]
    for source, target in zip(descriptors, _STREAMS):
        os.dup2(source, target)
