"""Ends a pytest between two tests once `halt` says so.

`session` registers it under `-x` and in slots, and `debugger` when a debugger opens, so that a
plain run pays nothing. pytest's own `-x` knows nothing of retries or of other processes.
"""

from __future__ import annotations

import pytest

from .. import events as ev
from ..halt import Halt
from ..job import FAILURES
from ..task import Task
from . import Wrapper
from .reporter import Reporter


class MarkingWriter(ev.Writer):
    """Marks each final failure before it reports it, so that the other ranks see it in time."""

    def __init__(self, task: Task) -> None:
        super().__init__(task.stream(task.rank), task.slot)
        self._halt = Halt(task.job, task.attempt)
        self._retries = task.job.retries
        self._retried = set(task.retry)

    def write(self, event: ev.Event) -> None:
        if isinstance(event, ev.Finished) and event.outcome in FAILURES and not event.trial:
            failures, is_file = 1 + (event.test in self._retried), "::" not in event.test
            if is_file or not self._retries.allow(failures, event):
                self._halt.mark([event.test])
        super().write(event)


class Stopper:
    def __init__(self, task: Task, reporter: Reporter) -> None:
        self._halt = Halt(task.job, task.attempt)
        self._reporter = reporter

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool | None:
        """A collection error counts too, and then no test starts."""
        return self._halt.is_due or None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        yield
        if self._halt.is_due:
            item.session.shouldstop = "testyard stops the run"
            self._reporter.asked_to_stop = True
