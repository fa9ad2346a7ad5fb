"""Where one process stands, by its events."""

from __future__ import annotations

from dataclasses import dataclass, field

from . import events as ev
from .job import FAILURES


@dataclass
class Account:
    is_wrapped: bool = False  # so the exit status is the wrapper's, which may be 0 in any case
    has_begun: bool = False  # its keeper
    test: ev.Started | None = None
    last_pass: str = ""
    file: str = ""
    failing: ev.Failing | None = None
    collected: bool = False
    restart: bool = False
    has_failed: bool = False  # its latest test
    is_trial: bool = False
    ending: ev.SessionEnding | None = None
    session: ev.SessionEnded | None = None
    python: ev.PythonExited | None = None
    exit: ev.Exited | None = None
    problems: list[ev.Problem] = field(default_factory=list)
    spawned: list[ev.Spawned] = field(default_factory=list)
    # What only the supervisor's clock knows.
    seconds: float = 0  # that the unfinished test had run
    paused: float = 0  # that the whole job stood still
    timed_out: bool = False

    @property
    def has_reported(self) -> bool:
        return any(problem.blame != "note" for problem in self.problems)

    @property
    def has_ended_in_order(self) -> bool:
        """Its exit status is the one that its results explain."""
        if self.exit is None:
            return False
        status = self.exit.status
        if self.is_wrapped:
            if self.python is None or status not in (0, self.python.status):
                return False
            status = self.python.status
        elif self.session:
            return self.session.explained and status == self.session.status
        ending = self.session or self.ending
        return bool(ending and ending.explained and status in (0, ending.status))

    def note(self, event: ev.Event) -> None:
        if isinstance(event, ev.Started):
            self.test, self.failing, self.seconds = event, None, 0
        elif isinstance(event, ev.Finished):
            self.test, self.restart = None, event.restart
            self.has_failed = event.outcome in FAILURES
            self.last_pass = event.test if event.outcome == "passed" else self.last_pass
        elif isinstance(event, ev.Collecting):
            self.file = event.file
        elif isinstance(event, ev.Collected):
            self.collected, self.is_trial = True, event.trial
        elif isinstance(event, ev.Failing):
            self.failing = self.failing or event
        elif isinstance(event, ev.SessionEnding):
            self.ending = event
        elif isinstance(event, ev.SessionEnded):
            self.session = event
        elif isinstance(event, ev.PythonExited):
            self.python = event
        elif isinstance(event, ev.KeeperBegan):
            self.has_begun = True
        elif isinstance(event, ev.Exited):
            self.exit = event
        elif isinstance(event, ev.Spawned):
            self.spawned.append(event)
        elif isinstance(event, ev.Problem):
            self.problems.append(event)
