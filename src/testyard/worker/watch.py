"""Follows one task to its end, holds it to its deadlines, and says what became of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from . import events as ev
from .task import INTERRUPT, KILL, Task

_EXIT_GRACE = 10  # for threads and children that keep Python alive after pytest has ended
_CANCEL_GRACE = 3
_KEEPER_GRACE = 45  # a killed process can take long to give up its GPU memory


@dataclass
class Account:
    """Where a task stood when it ended."""

    test: ev.Started | None = None
    seconds: float = 0  # that the unfinished test had run
    file: str = ""
    failing: ev.Failing | None = None
    collected: bool = False
    restart: bool = False
    session: ev.SessionEnded | None = None
    exit: ev.Exited | None = None
    timed_out: bool = False
    reported: bool = False  # a problem was reported
    spawned: list[ev.Spawned] = field(default_factory=list)


class Watch:
    def __init__(self, task: Task, tail: ev.Tail, record: Callable[[ev.Event], None]) -> None:
        self._task = task
        self._tail = tail
        self._record = record
        self._account = Account()
        self._order = ""
        self._since = time.monotonic()
        self._allowed = task.step.import_timeout

    def follow(self, is_running: Callable[[], bool], is_cancelled: Callable[[], bool]) -> Account:
        while is_running():
            self._read()
            overdue = time.monotonic() - self._since > self._allowed
            if not self._order and is_cancelled():
                self._give(INTERRUPT, _CANCEL_GRACE)
            elif overdue and self._order == KILL:
                break
            elif overdue:
                self._account.timed_out = not self._order
                self._give(KILL, _KEEPER_GRACE)
            time.sleep(0.02)
        self._read()
        return self._account

    def _give(self, order: str, seconds: float) -> None:
        self._task.order(order)
        self._allow(seconds)
        self._order = order

    def _allow(self, seconds: float) -> None:
        self._since, self._allowed = time.monotonic(), seconds

    def _read(self) -> None:
        if self._account.test and not self._order:
            self._account.seconds = time.monotonic() - self._since
        for line in self._tail.lines():
            event = ev.parse(line)
            self._record(event)
            seconds = self._note(event)
            if seconds is not None and not self._order:
                self._allow(seconds)

    def _note(self, event: ev.Event) -> float | None:
        """Returns the time allowed from now on, if the event changes it."""
        account, step = self._account, self._task.step
        if isinstance(event, ev.Started):
            # After an order, a test that starts is not the one that was late.
            if not self._order:
                account.test, account.failing, account.seconds = event, None, 0
            return event.timeout
        if isinstance(event, ev.Finished):
            account.test, account.restart = None, event.restart
            return max(step.timeout, step.import_timeout) if account.collected else None
        if isinstance(event, ev.Collecting):
            account.file = event.file
            return step.import_timeout
        if isinstance(event, ev.Collected):
            account.collected = True
            return step.import_timeout
        if isinstance(event, ev.SessionEnded):
            account.session = event
            return _EXIT_GRACE
        if isinstance(event, ev.Failing):
            account.failing = account.failing or event
        elif isinstance(event, ev.Exited):
            account.exit = event
        elif isinstance(event, ev.Spawned):
            account.spawned.append(event)
        elif isinstance(event, ev.Problem):
            account.reported = account.reported or event.blame != "note"
        return None
