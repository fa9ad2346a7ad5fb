"""Pulls one process's tests from a queue, and is pytest's loop over them.

pytest must know the next test before it tears one down, so that it keeps the fixtures of both. But
a test that is claimed early waits behind the running one, while other processes may be idle. So
this loop gives pytest a guess, and claims the next test only when the teardown begins.
"""

from __future__ import annotations

import os
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from time import sleep
from typing import Any

import pytest

from ..events import Finished, Problem, Queued, Took, Writer, clip
from ..halt import Halt
from ..job import ESTIMATES_FILE
from ..queue import Group, Queue
from ..task import Task
from . import Wrapper
from .grouping import Grouping, units_of
from .xdist import ties_of_mode

# From a unit that was claimed: the tests to run, and the results of those that need not run.
Choose = Callable[[list[str]], tuple[list[str], list[Finished]]]
_PAUSE = 0.03
_PAUSES_BETWEEN_SIGNS = 10


class _Loop:
    def __init__(self, run: Callable[[pytest.Session], bool | None]) -> None:
        self._run = run

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        return self._run(session)


class Puller:
    """`selector` calls `join`, `take_first` and `begin`, in that order."""

    def __init__(self, task: Task, events: Writer) -> None:
        assert task.queue
        self._task = task
        self._step = task.step.name
        self._queue = Queue(task.queue, self._step, task.taker)
        self._events = events
        self._halt = Halt(task.job, task.attempt)
        self._has_joined = False
        self._taken: list[str] = []  # before the loop
        self._items: Mapping[str, pytest.Item] = {}
        self._choose: Choose | None = None  # None if the process takes no more
        self._upcoming: deque[str] = deque()
        self._chosen: set[str] = set()
        self._settled: list[Finished] = []
        self._guess: pytest.Item | None = None
        self._getpid, self._pid = os.getpid, os.getpid()
        self.set_up: set[str] = set()  # the shared fixtures that are set up now
        self._dist = ""  # the project's mode of pytest-xdist

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        """This runs before the wrapper that turns xdist off, since it is registered after it."""
        self._dist = getattr(config.option, "dist", "")
        yield

    def join(
        self,
        digest: str,
        tests: list[str],
        owed: Mapping[str, pytest.Item],
        ties: list[list[str]],
        isolation: Callable[[str], str],
    ) -> None:
        """The first process to come here fills the queue. Of the `tests`, the `owed` must run."""
        with self._queue.locked():
            if not self._queue.digest:
                if self._task.job.queue:
                    self._events.write(Queued(self._step, tests))
                self._queue.fill(digest, self._groups(tests, owed, ties, isolation))
        self._has_joined = self._queue.digest == digest  # If not, the verdict says so.
        if self._has_joined:
            self._queue.join()

    def _groups(
        self,
        tests: list[str],
        owed: Mapping[str, pytest.Item],
        ties: list[list[str]],
        isolation: Callable[[str], str],
    ) -> list[Group]:
        task, job = self._task, self._task.job
        by_process: dict[str, list[str]] = {}
        for test in filter(isolation, owed):
            by_process.setdefault(isolation(test), []).append(test)
        # Each company as far as its last suspect, who then has those tests run before it once.
        suspects = sorted(
            (job.suspects[t] for t in owed if t in job.suspects), key=lambda s: s.before
        )
        reach = {one.company: one.before for one in suspects if one.before}
        companies = (job.companies[at][: before + 1] for at, before in reach.items())
        all_ties = (*ties, *ties_of_mode(self._dist, tests), *by_process.values(), *companies)
        running, resting = [], []
        for unit in units_of(tests, all_ties):
            if any(test in owed for test in unit):
                running.append(unit)
            else:
                resting += unit
        grouping = Grouping(task.attempt.path / ESTIMATES_FILE, owed)
        processes = job.pullers * max(job.waves, default=1)
        groups = grouping.groups(running, processes, isolation, set(task.first))
        return [Group([resting], [0], width=task.width), *groups] if resting else groups

    def take_first(self, is_any_owed: Callable[[list[str]], bool]) -> list[str]:
        """What earlier processes have claimed, and more until one of those tests must run."""
        own = unit = self._queue.own() if self._has_joined else []
        while self._has_joined and not (self._task.retry or is_any_owed(unit)):
            if not (unit := self._queue.take(is_fresh=True)):
                break
            own = own + unit
        self._taken = [test for test in own if test not in self._task.done]
        return own

    def begin(
        self, items: Mapping[str, pytest.Item], first: list[str], more: Choose | None
    ) -> None:
        """The process runs the tests that come `first`, and then what it can take."""
        self._items, self._choose = items, more if self._has_joined else None
        self._upcoming += first
        self._chosen.update(first)
        self._announce(self._taken)

    @property
    def may_go_on(self) -> bool:
        return bool(self._upcoming or (self._choose and self._queue.is_worth_waiting(self.set_up)))

    def note_setup(self, fixture: str, has_ended: bool) -> None:
        if self._choose and self._getpid() == self._pid:
            self._queue.note_setup(fixture, has_ended)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Wrapper:
        """Another loop would run every test in every process. The latest plugin is asked first."""
        yield
        for one in session.config.hook.pytest_runtestloop.get_hookimpls():
            module = getattr(one.function, "__module__", "")
            is_wrapper = one.hookwrapper or getattr(one, "wrapper", False)
            if not (is_wrapper or module.startswith(("_pytest.", f"{__package__}."))):
                message = f"pytest_runtestloop of {module} is not called, as under pytest-xdist"
                fix = "A stage with `shards`, and without `processes`, calls it."
                self._events.write(Problem("note", message, fix))
        session.config.pluginmanager.register(_Loop(self._loop))

    def _loop(self, session: pytest.Session) -> bool | None:
        if session.config.option.collectonly:
            return None
        if self._halt.is_due:
            return True
        state: Any = session._setupstate
        tear_down, last = state.teardown_exact, ""
        state.teardown_exact = lambda nextitem: tear_down(self._to_keep(session, nextitem))
        try:
            while self._wait():
                last = self._upcoming.popleft()
                item = self._items[last]
                guess = next(iter(self._upcoming), None) or (self._choose and self._queue.guess())
                self._guess = self._items[guess] if guess else None
                if self._choose:
                    self._queue.note_start()
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=self._guess)
                if session.shouldfail:
                    raise session.Failed(session.shouldfail)
                if session.shouldstop:
                    raise session.Interrupted(session.shouldstop)
        finally:
            del state.teardown_exact
        try:
            tear_down(None)  # The last test could not know that it was the last.
        except KeyboardInterrupt:
            raise
        except BaseException:
            message, detail = "a session's fixture failed in its teardown", traceback.format_exc()
            self._events.write(Problem("failure", message, clip(detail), after=last))
        return True

    def _to_keep(self, session: pytest.Session, nextitem: object) -> object:
        """The node whose fixtures stay. A plugin that names another than our guess has its way."""
        is_stopping = session.shouldfail or session.shouldstop
        if nextitem is not self._guess or is_stopping or self._getpid() != self._pid:
            return nextitem
        if self._pull():
            return self._items[self._upcoming[0]]
        return session if self.may_go_on else None

    def _pull(self) -> bool:
        while self._choose and not self._upcoming and (unit := self._queue.take(self.set_up)):
            self._announce(unit)
            tests, settled = self._choose(unit)
            self._upcoming += (test for test in tests if test not in self._chosen)
            self._chosen.update(tests)
            self._settled += settled  # Amid a test, a result would pass for that test's end.
        return bool(self._upcoming)

    def _announce(self, tests: list[str]) -> None:
        if tests and self._task.job.queue:  # Else they are the shard's own in any case.
            self._events.write(Took(self._step, tests))

    def _wait(self) -> bool:
        """For a test to run. False once none is to be expected."""
        pauses = 0
        while not self._pull() and self.may_go_on:
            sleep(_PAUSE)
            if self._halt.is_due:
                self._choose = None
            if not (pauses := pauses + 1) % _PAUSES_BETWEEN_SIGNS:
                self._events.write(Took(self._step, []))  # or we would seem to hang
        while self._settled:
            self._events.write(self._settled.pop(0))
        return bool(self._upcoming)
