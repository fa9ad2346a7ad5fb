"""Follows one task to its end and holds it to its deadlines."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from . import events as ev
from .abort import conclude_abort, describe
from .account import Account
from .blame import conclude
from .lockstep import Lockstep
from .pauses import note_pause
from .task import INTERRUPT, KILL, LEAVE, Task

_EXIT_GRACE = 30  # for Python to exit after pytest has ended
_WRAPPER_GRACE = 300  # the same with a wrapper, which may write a profile or stop its workers
_CANCEL_GRACE = 3
_PEER_GRACE = 3  # for the other ranks to report what they saw
_KEEPER_GRACE = 150  # to end every process, and to see their GPU memory return


class Watch:
    def __init__(
        self, task: Task, tail: ev.Tail, events: ev.Writer, record: Callable[[ev.Event], None]
    ) -> None:
        self._task = task
        self._tail = tail
        self._events = events
        self._record = record
        self._ranks = Lockstep(task) if task.ranks > 1 else None
        self._overall = Account(is_wrapped=bool(task.wrapper))
        wrapper_grace = min(_WRAPPER_GRACE, task.import_timeout)
        self._exit_grace = wrapper_grace if task.wrapper else _EXIT_GRACE
        self._order = ""
        self._broken_at: float | None = None
        self._is_ending = False
        self._looked = time.monotonic()
        self.status: int | None = None  # of the launcher
        self._allow(task.import_timeout or task.step.timeout)

    @property
    def accounts(self) -> list[Account]:
        return self._ranks.accounts if self._ranks else [self._overall]

    @property
    def has_ended_cleanly(self) -> bool:
        """Each pytest ended in order, and each rank's wrapper with status 0."""
        testers = self.accounts[: self._task.testing_ranks]
        exits = [account.exit for account in self.accounts]
        is_clean = all(exit and not (exit.status or exit.killed) for exit in exits)
        return is_clean and all(account.has_ended_in_order for account in testers)

    @property
    def is_unexplained(self) -> bool:
        """A keeper has not reported, or an MPI launcher has failed though no rank did."""
        if any(account.has_reported for account in self.accounts):
            return False
        exits = [account.exit for account in self.accounts]
        has_failed = self.status and self._task.launcher in ("mpirun", "srun")
        return not all(exits) or bool(has_failed and not any(e and e.status for e in exits))

    def current_test(self) -> str:
        started = self._overall.test
        return started.test if started else ""

    def follow(
        self,
        poll: Callable[[], int | None],
        is_cancelled: Callable[[], bool],
        rest: Callable[[], None] = lambda: time.sleep(0.02),
    ) -> None:
        while (status := poll()) is None:
            self._read()
            overdue = self._looked - self._since > self._allowed
            if self._ranks and self._order != LEAVE and all(one.exit for one in self.accounts):
                self._give(LEAVE, _KEEPER_GRACE)
            elif self._order in (KILL, LEAVE):
                if overdue:
                    break
            elif not self._order and is_cancelled():
                self._give(INTERRUPT, _CANCEL_GRACE)
            elif self._peers_have_had_their_time():
                self._give(KILL, _KEEPER_GRACE)
            elif overdue:
                self._overall.timed_out = not self._order
                self._give(KILL, _KEEPER_GRACE)
            rest()
        self.status = status
        self._read()

    def conclusions(self) -> Iterator[ev.Event]:
        overall = self._overall
        if self._ranks:
            yield from self._ranks.conclude(overall)
        elif overall.exit:
            overall.timed_out = overall.timed_out and overall.exit.killed
            yield from conclude(self._task, overall, overall.exit)

    def conclusions_of_abort(self, said: str) -> Iterator[ev.Event]:
        task, overall = self._task, self._overall
        if not (self._ranks or overall.exit):  # readers drop results from `Signalled` until this
            yield ev.Exited(self.status or 0)
        yield from conclude_abort(task, overall, self.accounts, describe(task, self.status), said)

    def _peers_have_had_their_time(self) -> bool:
        if self._order or not (self._ranks and self._ranks.is_broken):
            self._broken_at = None
            return False
        self._broken_at = self._broken_at or time.monotonic()
        return time.monotonic() - self._broken_at > _PEER_GRACE

    def _give(self, order: str, seconds: float) -> None:
        self._task.order(order)
        self._allow(seconds)
        self._order = order

    def _allow(self, seconds: float) -> None:
        self._since, self._allowed = time.monotonic(), seconds

    def _read(self) -> None:
        before, self._looked = self._looked, time.monotonic()
        pause = note_pause(self._task.pauses, self._looked - before)
        self._since += pause
        for account in self.accounts if pause else ():
            account.paused += pause
        if self._overall.test and not self._overall.exit and not self._order:
            self._overall.seconds = max(0, self._looked - self._since)
        if self._ranks:
            for event in self._ranks.poll():
                self._events.write(event)
            if self._ranks.has_ended and not self._is_ending and not self._order:
                self._is_ending = True
                self._allow(self._exit_grace)
        for event in map(ev.parse, self._tail.lines()):
            self._record(event)
            self._overall.note(event)
            if not self._order and not self._is_ending and (seconds := self._allowance(event)):
                self._allow(seconds)

    def _allowance(self, event: ev.Event) -> float | None:
        """The time allowed from now on, if the event changes it."""
        task = self._task
        if isinstance(event, ev.Started):
            return event.timeout
        if isinstance(event, (ev.Finished, ev.Collected)) and not self._overall.test:
            return max(task.step.timeout, task.import_timeout)
        if isinstance(event, ev.Collecting) and not self._overall.test:
            return task.import_timeout
        if isinstance(event, ev.SessionEnded):
            return self._exit_grace
        return _KEEPER_GRACE if isinstance(event, ev.Exited) else None
