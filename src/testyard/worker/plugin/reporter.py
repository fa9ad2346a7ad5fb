"""Reports each test as it starts and ends."""

from __future__ import annotations

import contextlib
import os
import sys
import time

import pytest

from ..events import MAX_TEXT, Ending, Failing, Finished, Started, Writer, clip
from ..metrics import metrics_of
from ..output import marker
from ..task import STOP, Task
from .fixtures import FixtureClock
from .hooks import Wrapper
from .leaks import LeakWatch
from .outcomes import failure_reason, quiet_ending, spoils_cuda_context
from .selector import Selector

_CLOSED_BY_A_TEST = contextlib.suppress(ValueError, AttributeError)


class _Try:
    def __init__(self, test: str) -> None:
        self.test = test
        self.ending: tuple[Ending, str] | None = None
        self.reason = ""  # of the first failure
        self.detail = ""
        self.reruns = 0
        self.rerun_detail = ""
        self.spoilt = False


class Reporter:
    def __init__(
        self, task: Task, selector: Selector, clock: FixtureClock, leaks: LeakWatch, events: Writer
    ) -> None:
        self._task = task
        self._selector = selector
        self._clock = clock
        self._leaks = leaks
        self._events = events
        # Bound now, since tests patch `os` and redirect their output.
        self._pipe = open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
        self._getpid, self._exit, self._pid = os.getpid, os._exit, os.getpid()
        self._epoch = time.time() - clock.now()
        self._try = _Try("")
        self._sleep = time.sleep
        self._previous = ""
        self._finished = 0
        self._has_leaked = False
        self._failed_before = set(task.failed_before)
        self.failures = 0
        self.asked_to_stop = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        if item not in self._selector.ids:  # a plugin's own item
            yield
            return
        test = self._selector.ids[item]
        self._previous, self._try = self._try.test, _Try(test)
        self._leaks.begin(test)
        self._events.write(Started(test, self._selector.timeout(item)))
        self._mark_output(test)
        streams = sys.stdin, sys.stdout, sys.stderr
        self._clock.begin()
        outcome = yield
        self._end_forked_child(failed=True)
        seconds, fixtures = self._clock.end()
        if outcome.excinfo:
            error = outcome.excinfo[1]
            detail = pytest.ExceptionInfo.from_exc_info(outcome.excinfo).exconly()
            self._events.write(Failing(type(error).__name__, clip(detail), self._now()))
            return
        sys.stdin, sys.stdout, sys.stderr = streams  # as pytest's capture would restore them
        self._has_leaked = self._leaks.end() or self._has_leaked
        # A class's or a module's fixture may own the process, and later tests may need it.
        restart = self._try.spoilt or (self._has_leaked and not self._clock.narrow)
        for event in metrics_of(test, item.user_properties):
            self._events.write(event)
        self._events.write(self._result(seconds, fixtures, restart))
        if item is not item.session.items[-1] and (restart or not self._may_go_on()):
            item.session.shouldstop = "testyard continues in a fresh process"
            self.asked_to_stop = True

    def _may_go_on(self) -> bool:
        """Ranks move in step, so that a fault on one is always that of one test."""
        self._finished += 1
        while self._task.ranks > 1 and (turn := self._task.current_turn()) != str(self._finished):
            if turn == STOP:
                return False
            self._sleep(0.01)
        return True

    def _result(self, seconds: float, fixtures: list[str], restart: bool) -> Finished:
        one = self._try
        outcome, reason = one.ending or ("failed", "pytest reported no result")
        if one.reason:
            outcome, reason = "failed", one.reason
        elif one.reruns and outcome != "passed":
            outcome, reason = "failed", f"failed, then {outcome} when run again"
        elif outcome == "skipped" and one.test in self._failed_before:
            outcome, reason = (
                "failed",
                f"failed before, and skipped now that others are reused: {reason}",
            )
        if one.spoilt and outcome != "xfailed":
            outcome = "failed"
            reason += " (this spoils the CUDA context"
            if self._previous:
                reason += f"; such errors can surface late, and {self._previous} ran just before"
            reason += ")"
        detail = clip(one.detail or one.rerun_detail)
        return Finished(one.test, outcome, seconds, reason, detail, fixtures, one.reruns, restart)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Wrapper:
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.showfspath = False  # the log names each test anyway
        yield
        self._mark_output("")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_report_teststatus(self) -> Wrapper:
        outcome = yield
        if not outcome.excinfo and (status := outcome.get_result()):
            outcome.force_result((status[0], "", status[2]))  # no dots amid the tests' output

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Wrapper:
        yield
        if call.excinfo and spoils_cuda_context(call.excinfo.value):
            self._try.spoilt = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._end_forked_child(report.failed)
        one = self._try
        if str(report.outcome) == "rerun":  # pytest-rerunfailures
            one.reruns += 1
            one.ending, one.rerun_detail = None, one.rerun_detail or report.longreprtext
        elif report.failed:
            self.failures += 1
            if len(one.detail) < MAX_TEXT:
                title = f"subtest {report.head_line}\n" if hasattr(report, "context") else ""
                one.detail = f"{one.detail}\n\n{title}{report.longreprtext}".lstrip("\n")
                if not one.reason and report.caplog:
                    one.detail += f"\n\nCaptured log:\n{clip(report.caplog, MAX_TEXT // 4)}"
            if not one.reason:
                one.reason = failure_reason(report)
                self._events.write(Failing(one.reason, clip(one.detail), self._now()))
        elif report.when != "teardown":
            one.ending = quiet_ending(report) or one.ending

    def _end_forked_child(self, failed: bool) -> None:
        """A child that returns from a test would tear its fixtures down and run the rest."""
        if self._getpid() != self._pid:
            self._exit(int(failed))

    def _mark_output(self, test: str) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            with _CLOSED_BY_A_TEST:
                stream.flush()  # type: ignore[union-attr]
        self._pipe.write(marker(self._task.token, test))

    def _now(self) -> float:
        return self._epoch + self._clock.now()
