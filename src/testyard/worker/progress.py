"""Which of a job's tests have been tried, and which are to be tried again."""

from __future__ import annotations

from . import events as ev
from .job import FAILURES, Job


class Progress:
    def __init__(self, job: Job) -> None:
        self._retries = job.retries
        self.tries = dict(job.tries)
        self.to_retry = set(job.to_retry)
        self.failing: set[str] = set()
        self.has_problem = False
        self.harmless: set[str] = set()
        self._results = 0
        self.begin_step()

    def begin_step(self) -> None:
        self.collected: ev.Collected | None = None
        self.broken_files: list[str] = []
        self.round: set[str] = set()  # the tests that the current round of retries still owes

    @property
    def mark(self) -> int:
        """Grows whenever a process brings the job any further."""
        return self._results + len(self.broken_files)

    @property
    def has_untried_tests(self) -> bool:
        return self.collected is None or any(t not in self.tries for t in self.collected.tests)

    def record(self, event: ev.Event) -> None:
        if isinstance(event, ev.Collected):
            self.collected = self.collected or event
        elif isinstance(event, ev.Problem) and event.blame != "note":
            self.has_problem = True
        elif isinstance(event, ev.Finished):
            self._results += 1
            tries = self.tries[event.test] = self.tries.get(event.test, 0) + 1
            self.round.discard(event.test)
            self.to_retry.discard(event.test)
            if self._retries.left(tries, event.outcome, event.seconds):
                self.to_retry.add(event.test)
            if event.outcome in FAILURES:
                self.failing.add(event.test)
            elif event.outcome == "passed":
                self.failing.discard(event.test)
