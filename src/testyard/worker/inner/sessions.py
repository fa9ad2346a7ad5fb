"""Reads what each pytest below a script has reported, as results by test.

`watch` calls it when the script has ended, or just before the script is killed.
"""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import events as ev
from ..job import FAILURES
from ..output import end_of, size_of
from ..progress import ProcessState
from ..task import CRASHED_AT_EXIT, TERMINATED, Task

_NO_TESTS = 5  # pytest's status
_LATE_CRASH = "It left no stack, as after a crash in the destructor of a C++ global."
_GRAVITY = ["not_run", "waived", "skipped", "xfailed", "passed", *FAILURES]


@dataclass(eq=False)
class Session:
    """One pytest, with its workers if it uses pytest-xdist."""

    place: ev.InnerBegan
    has_collected: bool = False
    results: dict[str, ev.Finished] = field(default_factory=dict)
    unfinished: set[str] = field(default_factory=set)  # the tests in which a process ended
    failed_at: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, list[ev.Measured]] = field(default_factory=lambda: defaultdict(list))
    fixtures: list[ev.FixtureTimed] = field(default_factory=list)
    status: int | None = None
    was_stopped: bool = False  # as by `pytest.exit`
    is_bystander: bool = False  # Its launcher has ended it.
    crash: str = ""  # its stack, if Python crashed after pytest had ended
    passes: dict[str, ev.Finished] = field(default_factory=dict)
    summary: ev.InnerSummary | None = None

    @property
    def fault(self) -> str:
        """What went wrong outside its tests."""
        if self.failed_at or self.place.astray:
            return self.place.astray
        if self.crash:
            return "its pytest crashed at exit"
        if self.status in (0, _NO_TESTS):
            return "its pytest was stopped outside its tests" if self.was_stopped else ""
        how = "did not come to its end" if self.status is None else f"had status {self.status}"
        return f"its pytest {how}, though none of its tests failed"

    def add(self, result: ev.Finished, at: float) -> None:
        """Each worker lists every test, and several may run it."""
        known = self.results.get(result.test, result)
        self.results[result.test] = max(result, known, key=lambda one: _GRAVITY.index(one.outcome))
        if result.outcome in FAILURES:
            self.failed_at.setdefault(result.test, at)
        elif result.outcome == "passed":
            self.passes[result.test] = result

    def lift_crashes(self) -> None:
        """pytest-rerunfailures gives a test that has killed its worker another try."""
        for test in self.unfinished & self.passes.keys() if self.status == 0 else ():
            self.results[test] = replace(self.passes[test], reruns=self.passes[test].reruns + 1)
            self.unfinished.remove(test)
            del self.failed_at[test]


def read_sessions(task: Task, now: float, has_timed_out: bool) -> list[Session]:
    """In the order in which they began."""
    sessions: dict[str, Session] = {}
    for name in sorted(os.listdir(task.inner)):  # A worker's file is named after its controller's.
        if name.endswith((TERMINATED, CRASHED_AT_EXIT)):
            continue
        events = list(map(ev.parse, ev.Tail(task.inner / name).lines()))
        if events and isinstance(events[0], ev.InnerBegan):
            key, is_worker, _ = name.partition("+")
            session = sessions.setdefault(key, Session(events[0]))
            state = _follow(session, events)
            _end(session, state, task.inner / name, now, task.step.timeout * has_timed_out)
            if (ending := state.session or state.ending) and not is_worker:
                session.status, session.was_stopped = ending.status, not ending.explained
                stacks = task.inner / f"{name}{CRASHED_AT_EXIT}"  # made as Python begins to exit
                is_cut_off = stacks.exists() and not state.python
                session.crash = end_of(stacks) or (_LATE_CRASH if is_cut_off else "")
    for session in sessions.values():
        session.lift_crashes()
    return sorted(sessions.values(), key=lambda one: one.place.at)


def _follow(session: Session, events: list[ev.Event]) -> ProcessState:
    state = ProcessState()
    for event in events:
        state.note(event)
        if isinstance(event, ev.Collected):
            session.has_collected = True
            for test in event.tests:
                session.add(ev.Finished(test, "not_run", reason="its pytest stopped before it"), 0)
        elif isinstance(event, ev.Finished):
            session.add(event, state.failing.at if state.failing else session.place.at)
        elif isinstance(event, ev.Measured):
            session.metrics[event.test].append(event)
        elif isinstance(event, ev.FixtureTimed):
            session.fixtures.append(event)
        elif isinstance(event, ev.InnerSummary):
            session.summary = event
    return state


def _end(session: Session, state: ProcessState, file: Path, now: float, timeout: float) -> None:
    """Gives a result to the test that was running, or to the file that was being imported."""
    last_sign, stacks = file.stat().st_mtime, file.with_name(file.name + TERMINATED)
    ended = stacks.stat().st_mtime if size_of(stacks) else 0
    session.is_bystander |= ended >= last_sign and not timeout
    if not (test := state.test.test if state.test else state.file):
        return
    result = ev.Finished(test, "crashed", reason="its pytest died or was killed")
    if state.ending or state.session:
        result = replace(result, reason="the test stopped pytest")
    elif session.is_bystander:
        seconds = round(max(0, ended - last_sign), 3)
        result = ev.Finished(test, "crashed", seconds, "its pytest was ended by SIGTERM")
    elif timeout:
        reason = f"still running when its script had taken {timeout:g}s"
        result = ev.Finished(test, "timed_out", round(max(0, now - last_sign), 3), reason)
    if state.test and (failing := state.failing):
        result = replace(result, reason=f"{failing.reason} (then {result.reason})")
        session.add(replace(result, detail=failing.detail), failing.at)
    else:
        session.unfinished.add(test)
        session.add(result, max(last_sign, now))
