"""What the events so far add up to, for one process and for the whole job.

`watch` feeds both. `endings` reads a process's state, and the runners ask the job's progress which
tests are owed. The engine's reader shares the rules on which passes do not count yet.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from . import events as ev
from .job import FAILURES, UNTRIED, Job, Step, Suspect

_VARYING = re.compile(r"^rank \d+: | \((then|this spoils) .*|/tmp/\S+|0x[0-9a-f]+|\d+")


@dataclass
class ProcessState:
    """Where one process stands."""

    is_wrapped: bool = False  # so the exit status is the wrapper's, which may be 0 in any case
    has_begun: bool = False  # its keeper
    test: ev.Started | None = None
    last_pass: str = ""
    file: str = ""
    failing: ev.Failing | None = None
    collected: bool = False
    restart: bool = False
    has_failed: bool = False  # its latest test
    is_set_aside: bool = False  # its latest test, or the file that it imported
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
            self.has_failed, self.is_set_aside = event.outcome in FAILURES, bool(event.set_aside)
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


class JobProgress:
    """Which of a job's tests have a result, and which are to be tried again."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._failures: Counter[str] = Counter()
        self._news = 0
        self.latest: dict[str, ev.Finished] = {}
        self.failing: set[str] = set()
        self.set_aside: dict[str, ev.Finished] = {}  # of the tests that are owed a try alone
        self._is_slot = False
        self.owed_a_trial = set(job.suspects if job.first_steps else ())
        self.reuse = job.reuse  # the passes that still hold on this node
        self.reused_units = {unit.step: unit for unit in job.reused_units}  # and the units
        self.commands_run: set[str] = set()
        self.problems = 0
        self.unchecked = Unchecked()
        self._unconfirmed = Unconfirmed()
        self._confirmations: set[tuple[frozenset[str], int]] = set()
        self.harmless: set[str] = set()
        self.loaded: set[str] = set()  # outside the working tree
        self.driver: str | None = None
        self.resolved: set[str] = set()  # the digests of its nodes' environments
        self.changes: list[str] = []  # that its nodes have found in `reuse_outside`
        self._collections: dict[str, ev.Collected] = {}  # the first of each step
        self._broken_files: dict[str, list[str]] = {}
        self.begin_step("")
        for event in job.finished:
            self.record(event)
        self.unchecked.tests.clear()  # Those ran in an earlier attempt.

    def become_slot(self) -> None:
        """A slot counts a test that is set aside as done, and so leaves it to the supervisor."""
        self._is_slot = True
        self.latest.update(self.set_aside)

    def begin_step(self, name: str) -> None:
        self.collected = self._collections.get(name)
        self.broken_files = self._broken_files.setdefault(name, [])
        self.round: set[str] = set()  # the tests that the current round of retries still owes

    @property
    def mark(self) -> int:
        """Grows whenever a process brings the job any further."""
        return self._news + len(self.broken_files)

    def is_through(self, step: Step) -> bool:
        if not step.reports_tests:
            return step.name in self.latest
        found = self._collections.get(step.name)
        return found is not None and all(test in self.latest for test in found.tests)

    def start_over(self) -> None:
        """Every test is owed again. Its failures so far still count against its retries."""
        self.latest = {}

    def may_retry(self, test: str) -> bool:
        retries = self._job.retries
        return test in self.failing and retries.allow(self._failures[test], self.latest[test])

    def is_final(self, failing: str) -> bool:
        return failing in self.latest and not self.may_retry(failing)

    def begin_round(self, tests: list[str]) -> bool:
        """Begins a round of the failures that get another try, and the tests that they held up."""
        own = [test for test in tests if test in self.latest]
        self.round = set(filter(self.may_retry, own))
        for test in own:  # a test stands after those that it depends on
            blocker = self.latest.get(self.latest[test].blocked_by)
            # An earlier attempt may have ended between a test's retry and those that wait for it.
            was_lifted = blocker and blocker.outcome == "passed" and self._failures[blocker.test]
            if blocker and (blocker.test in self.round or was_lifted):
                self.round.add(test)
        self.round = self.round or self._to_confirm(own)
        return bool(self.round)

    def _to_confirm(self, own: list[str]) -> set[str]:
        """These come last, so that no further crash costs them their pass again."""
        tests = self._unconfirmed.tests.intersection(own)
        state = frozenset(tests), sum(self._failures.values())
        if state in self._confirmations:  # another round would end as the last one did
            return set()
        self._confirmations.add(state)
        return tests

    def record(self, event: ev.Event) -> None:
        if isinstance(event, ev.Collected):
            self.collected = self._collections.setdefault(event.step, event)
        elif isinstance(event, ev.Problem) and event.blame != "note":
            self.problems += 1
        elif isinstance(event, ev.WrapperBegan):
            self._unconfirmed.begin()
        elif isinstance(event, ev.WrapperEnded):
            self._unconfirmed.end(event.has_judged)
        elif isinstance(event, ev.Loaded):
            self.loaded.update(path for path, digest in event.files.items() if not digest)
        elif isinstance(event, ev.Resolved):
            self.resolved.add(event.digest)
        elif isinstance(event, ev.Compared):
            self.changes.append(event.message)
        elif isinstance(event, ev.Driver):
            self.driver = event.version
        elif isinstance(event, ev.Finished) and event.set_aside:
            self._set_aside(event)
        elif isinstance(event, ev.Finished) and not event.script:
            self.set_aside.pop(event.test, None)
            self._finish(event)

    def _set_aside(self, event: ev.Finished) -> None:
        if event.set_aside == "import":  # This is no news, so its slot starts no further process.
            return
        self.set_aside[event.test] = event
        if event.needs_company and event.test not in self.failing:
            self.latest.pop(event.test, None)  # An earlier pass does not answer this failure.
        if self._is_slot:
            self._news += 1
            groups = self.collected.groups if self.collected else []
            mates = next((group for group in groups if event.test in group), [event.test])
            self.latest.update({test: event for test in mates if test not in self.latest})

    def _finish(self, event: ev.Finished) -> None:
        test, has_failed = event.test, event.outcome in FAILURES
        # A test that runs again only for another's sake is no news, or a job might never end.
        is_first = test in self.owed_a_trial or not (event.trial or test in self.latest)
        self._news += is_first or has_failed or test in self.round
        self.owed_a_trial.discard(test)
        self.unchecked.note(event)
        if event.trial and not (has_failed and self._is_expected(event)):
            return
        self.latest[test] = event
        self._unconfirmed.note(event)
        self.round.discard(test)
        if has_failed:
            self._failures[test] += 1
            self.failing.add(test)
        elif event.outcome == "passed":
            self.failing.discard(test)

    def _is_expected(self, failure: ev.Finished) -> bool:
        """A suspect that now fails in another way may only lack the tests that come before it."""
        suspect = self._job.suspects.get(failure.test)
        return not suspect or _VARYING.sub("", suspect.reason) == _VARYING.sub("", failure.reason)


class SharedCompanies:
    """The tests that ran before each failure that a slot has set aside. They may be its cause."""

    def __init__(self) -> None:
        self._running: dict[int, dict[str, int]] = {}  # by slot: each test's place in its process
        self._of_failure: dict[str, dict[str, int]] = {}

    def note(self, slot: int, event: ev.Event) -> None:
        started = self._running.setdefault(slot, {})
        if isinstance(event, ev.Collected):
            self._running[slot] = {}
        elif isinstance(event, ev.Started):
            started.setdefault(event.test, len(started))
        elif isinstance(event, ev.Finished) and event.needs_company and event.test in started:
            self._of_failure[event.test] = started

    def added_to(self, job: Job) -> Job:
        """Each of those failures becomes a suspect, unless it is one with more company."""
        suspects, companies = dict(job.suspects), list(job.companies)
        places: dict[int, int] = {}
        for test, started in self._of_failure.items():
            if started[test] > suspects.get(test, Suspect("")).before:
                if (place := places.setdefault(id(started), len(companies))) == len(companies):
                    companies.append(tuple(started))
                suspects[test] = Suspect("", place, started[test])
        return replace(job, suspects=suspects, companies=tuple(companies))


class Unchecked:
    """The tests that have run since CUDA last answered. They may have passed without it."""

    def __init__(self) -> None:
        self.tests: dict[str, bool] = {}  # whether each has failed

    def note(self, result: ev.Finished) -> None:
        if result.outcome not in UNTRIED:
            self.tests[result.test] = self.tests.get(result.test) or result.outcome in FAILURES


class Unconfirmed:
    """The passes that a `wrapper` has not confirmed by ending cleanly.

    A tool such as a sanitizer reports when its process ends. What it saw is lost if that process
    crashes or is ended, so those tests have not passed yet.
    """

    def __init__(self) -> None:
        self.tests: set[str] = set()
        self._of_process: set[str] | None = None  # while a wrapper runs

    def begin(self) -> None:
        self._of_process = set()

    def note(self, result: ev.Finished) -> None:
        if self._of_process is not None and result.outcome in ("passed", "xfailed"):
            self._of_process.add(result.test)
            self.tests.add(result.test)
        else:
            self.tests.discard(result.test)

    def end(self, has_judged: bool) -> None:
        if has_judged and self._of_process:
            self.tests -= self._of_process
        self._of_process = None
