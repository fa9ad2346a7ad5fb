"""Reads the events that a shard's attempts report, and keeps what they say of each test.

The worker writes them as lines in the attempt's folder. The run's state has one `ShardEvents` for
each shard, and reads on at every tick. `verdict` holds them against the plan.
"""

import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from testyard.core.engine.asides import Asides
from testyard.core.engine.liveness import last_sign, skew_of
from testyard.core.engine.needs import Readings
from testyard.core.model.metrics import Metric
from testyard.core.model.results import KeptFiles, LogSpan, Remark, Result, Severity
from testyard.core.model.run import Attempt
from testyard.core.store.upgrade import upgraded
from testyard.worker import events as ev
from testyard.worker.contents import manifest
from testyard.worker.crowding import shortage_in
from testyard.worker.folder import AttemptFolder
from testyard.worker.ids import inner_id
from testyard.worker.job import FAILURES, FORMAT, VERIFY, Launcher
from testyard.worker.progress import Unchecked, Unconfirmed
from testyard.worker.queue import MAX_SLOTS

_SEVERITY = {"failure": Severity.FAILURE, "misuse": Severity.MISUSE, "note": Severity.NOTE}
_DIGEST = re.compile("[0-9a-f]{64}")
_IMAGE_ID = re.compile(f"sha256:{_DIGEST.pattern}")


class _Kind(msgspec.Struct):
    event: str
    slot: int = 0


_KIND = msgspec.json.Decoder(_Kind)


@cache
def _decoder(kind: str) -> msgspec.json.Decoder[ev.Event]:
    return msgspec.json.Decoder(ev.KINDS[kind])


def decode_event(line: bytes) -> tuple[ev.Event, int]:
    """With its slot. The code under test can write these files, so each field's type is checked."""
    kind = _KIND.decode(line)
    event: ev.Event = _decoder(kind.event).decode(line)
    return event if type(event) is ev.Started else upgraded(event), kind.slot


class _Slot:
    """Where one of an attempt's processes stands. Without `processes` there is only slot 0."""

    def __init__(self) -> None:
        self.running = ""
        self.failing = ""
        self.sequence: list[str] = []
        self.has_lost_keeper = False
        self.may_have_killed_keeper = False
        self.has_exited = False
        self.inner: list[ev.Finished] = []  # of the script whose own result is yet to come


class ShardEvents:
    """Call `open` for each attempt in turn, and then `read` as often as needed."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self.collections: dict[str, ev.Collected] = {}  # the first of each step
        self.queued: dict[
            str, list[str]
        ] = {}  # by step: all its tests, if this shard has listed them
        self.taken: dict[str, set[str]] = defaultdict(set)  # by step, from the stage's queue
        self.sessions = 0  # of pytest
        self.digests: dict[str, set[str]] = defaultdict(set)
        self.tries: dict[str, list[ev.Finished]] = {}
        self.trials: dict[str, ev.Finished] = {}  # that did not fail, and so prove nothing
        # The tests that each process started, or an attempt's commands.
        self.sequences: list[list[str]] = []
        self.loaded: dict[str, set[str]] = defaultdict(set)  # each file's digests
        self.loaded_since: dict[str, int] = {}  # the start of the last process that loaded it
        self.footprints: dict[str, list[ev.Footprint]] = defaultdict(list)  # by step
        self.launches: Counter[str] = Counter()  # by step: the processes that have collected
        self._names: dict[tuple[str, ...], list[str]] = {}  # the lists that footprints share
        self.stamped: dict[str, set[ev.Seen]] = defaultdict(set)  # by fact, over all its nodes
        self.unstamped: set[Path] = set()  # the attempts whose footprints no stamps have followed
        self.other_copies: dict[str, str] = {}  # of the project, each with its node
        self.compared: list[str] = []  # what its nodes found changed; "" for nothing
        self.narrowed_by: set[str] = set()
        self.kept: dict[str, KeptFiles] = {}
        self.output: dict[str, list[LogSpan]] = defaultdict(list)
        self.leaks: dict[str, list[str]] = defaultdict(list)
        self.fixtures: list[ev.FixtureTimed] = []
        self.fixture_seconds: dict[str, float] = defaultdict(float)  # by the script that had them
        self.coverings: list[tuple[Path, ev.Covering]] = []  # each with its attempt's folder
        self.junits: dict[tuple[Path, str], ev.JunitAsked] = {}  # the last of each process
        self.remarks: list[Remark] = []
        self.peaks: dict[str, ev.GpuMemory] = {}
        self.readings = Readings()
        self.capacity: ev.Capacity | None = None
        self.width = 0  # of the latest wave
        self.set_aside: dict[str, ev.Finished] = {}  # shared tries that do not count
        self.metrics: dict[str, dict[str, Metric]] = {}  # of each test's latest try
        self.cut_short: dict[str, ev.Failing] = {}  # failures whose attempt ended in teardown
        self.bad_endings: dict[str, ev.Problem] = {}  # by the last pass of their process
        self.need_company: set[str] = set()  # interrupted, perhaps by the earlier tests' fault
        self.keepers_lost: Counter[str] = Counter()  # by the test that was running
        self.unconfirmed = Unconfirmed()
        self.asides = Asides()
        self.withdrawn_seconds: dict[str, float] = {}  # of the tests that are owed again
        self.has_other_python = False
        self.resolved: dict[str, ev.Resolved] = {}  # by digest, over all its attempts and nodes
        self.is_unresolved = False
        self.other_model = ""  # of GPU than the pool's
        self.has_had_children = False
        self.has_hidden_files = False  # that it imported, and whose paths hold a secret
        self.failing: set[str] = set()  # tests whose latest try failed
        self.fresh_failures: list[ev.Finished] = []  # for whoever shows progress to take
        # A cache of the results that no event has touched. A caller that asks often turns it on.
        self.unchanged: dict[str, Result] | None = None
        self._tail: ev.Tail | None = None
        self._begin()

    def _begin(self) -> None:
        """Forget what holds for one attempt only."""
        self.unconfirmed.end(has_judged=False)
        self.began: ev.Began | None = None
        self.ended: ev.Ended | None = None
        self.environment: ev.Environment | None = None
        self.image: str | None = None
        self.image_digest = ""  # in the registry to which it was pushed
        self.driver: str | None = None
        self.artifacts: dict[str, ev.Artifact] = {}
        self.holding: ev.Holding | None = None
        self._slots: dict[int, _Slot] = {}
        self._is_lost = False
        self._unchecked: Unchecked | None = None  # None until CUDA has been asked
        self.fault = ""  # of the infrastructure
        self.faulty_node: str | None = None

    @property
    def made(self) -> list[ev.Artifact]:
        """The artifacts, but for testyard's own list of an image's files."""
        return [one for one in self.artifacts.values() if one.path != manifest.PATH]

    @property
    def running(self) -> str:
        """A test that is under way, if any is."""
        return next((slot.running for slot in self._slots.values() if slot.running), "")

    @property
    def busy_slots(self) -> set[int]:
        return {number for number, slot in self._slots.items() if slot.running}

    def is_through(self, step: str) -> bool:
        """Whether the shard has all the step's tests, and no later attempt owes one a try."""
        found = self.collections.get(step)
        tests = set(found.tests) if found and 0 < len(found.tests) == found.total else None
        owed = (self.failing, self.unconfirmed.tests, self.need_company)
        is_tried = tests is not None and tests <= self.tries.keys()
        return is_tried and all(one.isdisjoint(tests or ()) for one in owed)

    def lacks_footprint(self, step: str, launcher: Launcher | None) -> bool:
        """Each rank leaves one, also where only the first runs pytest."""
        each = launcher.ranks if launcher and launcher.first_tests_alone else 1
        return len(self.footprints.get(step, ())) < self.launches[step] * each

    def open(self, folder: Path, end: int | None = None) -> None:
        """Turn to the shard's next attempt."""
        self.keepers_lost.update(
            slot.running
            for slot in self._slots.values()
            if slot.running and slot.may_have_killed_keeper
        )
        self._begin()
        self._folder = folder
        self._tail = ev.Tail(AttemptFolder(folder).events, end)

    def lose(self) -> None:
        """Notes that the attempt was lost.

        That may have hidden a hang or a crash which comes only after the earlier tests.
        """
        is_abrupt = self.began and not self.ended and not self._is_lost
        self.ended = None  # it may have ended, but not all that it made has arrived
        self._is_lost = True
        self._withdraw(self._unchecked.tests if self._unchecked else ())
        for number, slot in self._slots.items():
            is_unexplained = is_abrupt and (not self.fault or slot.has_lost_keeper)
            if slot.running:
                self.need_company.add(slot.running)
            elif is_unexplained and not (number and slot.has_exited):
                for test in slot.sequence[-1:]:  # perhaps at exit, so its last test is owed again
                    self._owe_in_company(test)
        if self.unchanged:
            self.unchanged.clear()

    def _owe_in_company(self, test: str) -> None:
        self.need_company.add(test)
        if all(one.outcome not in FAILURES for one in self.tries.get(test, ())):
            self.tries.pop(test, None)

    def read(self) -> None:
        try:
            for line in self._tail.lines() if self._tail else ():
                self._apply(*decode_event(line))
        except (OSError, KeyError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            assert self._tail
            self._remark(Severity.INCOMPLETE, f"{self._tail.path} is damaged: {error}")
            self._tail = None

    @property
    def packages(self) -> dict[str, str] | None:
        built = next(reversed(self.resolved.values()), None)
        if not (found := self.environment or built):
            return None
        digest = {"digest of packages": built.digest} if built else {}
        return {"python": found.python, **found.packages, **digest}

    def describe(self, attempt: Attempt) -> Attempt:
        """The current attempt, with what its events say of it."""
        return msgspec.structs.replace(
            attempt,
            node=attempt.node or (self.began.node if self.began else ""),
            image=self.image,
            driver=self.driver,
            faulty_node=attempt.faulty_node or self.faulty_node,
            events_end=self._tail.offset if self._tail else None,
            began=self.began.at if self.began else None,
            ended=self.last_alive or time.time(),
        )

    @property
    def last_alive(self) -> float | None:
        """Until when the current attempt is known to have held its GPUs. None before it begins."""
        if self.ended and not self.holding:
            return self.ended.at
        return max(self.began.at, last_sign(self._folder) or 0) if self.began else None

    def _apply(self, event: ev.Event, number: int) -> None:
        if not (slot := self._slots.get(number)):
            slot = self._slots[number] = _Slot()
            self._begin_sequence(slot)
        if self.unchanged:
            self.unchanged.pop(getattr(event, "test", slot.running), None)
        match event:
            case ev.Finished() if event.script:
                slot.inner.append(event)
            case ev.Finished():
                event.shared = self.width if number else 0
                event.inner = _inside(event.test, slot.inner) if slot.inner else ()
                self._finish(event, slot)
            case ev.Started():
                slot.running = event.test
                if event.test == VERIFY:  # whose company is its whole stage
                    self._begin_sequence(slot)
                slot.sequence.append(event.test)
                self.metrics.pop(event.test, None)
            case ev.Took():
                self._take(event)
            case ev.Output() if Path(event.log).name == event.log:
                span = LogSpan(str(self._folder / event.log), event.offset, event.length)
                self.output[event.test].append(span)
            case ev.FixtureTimed():
                event.shared = self.width if number else 0
                self.fixtures.append(event)
                self.fixture_seconds[slot.running] += event.seconds
            case ev.Collected():
                self.sessions += 1
                self.launches[event.step] += bool(event.seconds)  # None if it is only reused.
                self.readings.begin_process()
                self._begin_sequence(slot)
                self.collections.setdefault(event.step, event)
                self.digests[event.step].add(event.digest)
            case ev.Queued():
                self.queued[event.step] = event.tests
            case ev.Exited():
                slot.has_exited = True
                self.asides.debuggers.discard(number)  # It may have died with one open.
            case ev.Loaded():
                self.has_had_children |= event.has_children
                self.has_hidden_files |= event.has_hidden
                self.loaded_since |= dict.fromkeys(event.files, event.since)
                for path, digest in event.files.items():
                    self.loaded[path].add(digest)
            case ev.Footprint():
                self.footprints[event.step].append(self._compact(event))
                self.unstamped.add(self._folder)
            case ev.OtherCopies():
                self.other_copies |= dict.fromkeys(event.paths, event.node)
            case ev.Stamped():
                self.unstamped.discard(self._folder)
                for fact, seen in event.facts.items():
                    self.stamped[fact].add(seen)
            case ev.Compared():
                self.compared.append(event.message)
            case ev.Kept() if "/" not in event.name and _is_inside(event.name):
                path = str(AttemptFolder(self._folder).tmp / event.name)
                self.kept.setdefault(event.test, KeptFiles(path, event.original, event.whole))
            case ev.Covering():
                self.coverings.append((self._folder, event))
            case ev.JunitAsked():
                self.junits[self._folder, event.records] = event
            case ev.Narrowed():
                self.narrowed_by.add(event.cause)
            case ev.Leaked():
                self.leaks[event.test].append(event.command)
            case ev.Problem(blame="infrastructure"):
                said = " ".join(event.detail.split())[-300:]
                if not self.fault:
                    self.fault = event.message + (f" ({said})" if said else "")
                    slot.has_lost_keeper = event.keeper_lost
                    slot.may_have_killed_keeper = event.keeper_lost and not event.disk_full
                self.faulty_node = self.faulty_node or event.node or None
            case ev.Failing() if number and shortage_in(event.reason):
                pass  # It would have been set aside, had its teardown ended.
            # A cancel's interrupt is no failure. One that a test raises itself gets a `Finished`.
            case ev.Failing() if slot.running and not event.interrupted:
                self.cut_short.setdefault(slot.running, event)
                slot.failing = slot.running
            case ev.TeardownFailed() if slot.running:
                self.need_company.add(slot.running)
            case ev.WrapperBegan():
                self.unconfirmed.begin()
            case ev.WrapperEnded():
                self.unconfirmed.end(event.has_judged)
                if self.unchanged:
                    self.unchanged.clear()
            case ev.OtherPython():
                self.has_other_python = True
            case ev.Resolved():
                self.resolved[event.digest] = event
            case ev.Unresolved():
                self.is_unresolved = True
            case ev.OtherModel():
                self.other_model = event.name
            case ev.CudaAnswered():
                self._unchecked = Unchecked()
            case ev.CudaLost():
                self._withdraw(event.tests, f" (then CUDA could not be used on {event.node})")
            case ev.GpuMemory():
                self.peaks[event.test] = event
                self.readings.note(event)
            case ev.Used() | ev.OutsideTorch():
                self.readings.note(event)
            case ev.Capacity():
                self.capacity = event
            case ev.Wave():
                self.width = min(max(1, event.width), MAX_SLOTS)
            case ev.Measured():
                metric = Metric(event.name, event.value, event.unit, event.better)
                self.metrics.setdefault(event.test, {})[event.name] = metric
            case ev.Driver():
                self.driver = event.version
            case ev.Image() if _IMAGE_ID.fullmatch(event.id):
                self.image = event.id
                self.image_digest = event.digest if _IMAGE_ID.fullmatch(event.digest) else ""
            case ev.Artifact():
                if not _DIGEST.fullmatch(event.digest) or not _is_inside(event.path):
                    raise ValueError(f"{event.path!r} cannot be an artifact")
                self.artifacts[event.path] = event
            case ev.Holding():
                self.holding = event
            case ev.Problem():
                self._remark(_SEVERITY[event.blame], event.message, event.detail)
                if event.after:
                    self.bad_endings[event.after] = event
            case ev.Environment():
                self.environment = event
            case ev.Began() if event.format > FORMAT:
                raise ValueError("a newer testyard wrote it")
            case ev.Began():
                self.began = replace(event, at=event.at - skew_of(self._folder))
            case ev.Ended():
                self.ended = replace(event, at=event.at - skew_of(self._folder))
            case _:
                self.asides.note(event, number)

    def _begin_sequence(self, slot: _Slot) -> None:
        slot.sequence, slot.has_exited = [], False
        self.sequences.append(slot.sequence)

    def _compact(self, footprint: ev.Footprint) -> ev.Footprint:
        """Thousands of units may each name the same modules and functions."""

        def shared(names: list[str]) -> list[str]:
            key = tuple(map(sys.intern, names))
            return self._names.setdefault(key, list(key))

        code = {sys.intern(path): shared(names) for path, names in footprint.code.items()}
        lists = {key: shared(to) for key, to in vars(footprint).items() if isinstance(to, list)}
        vars(footprint).update(lists, code=code)
        return footprint

    def _take(self, event: ev.Took) -> None:
        """A process that follows another says again what that one had left undone."""
        taken, collected = self.taken[event.step], self.collections.get(event.step)
        if collected and collected.queued:
            collected.tests += (test for test in event.tests if test not in taken)
        taken.update(event.tests)

    def _finish(self, event: ev.Finished, slot: _Slot) -> None:
        earlier = self.tries.get(event.test) if event.shared and not slot.running else None
        if earlier and earlier[-1].outcome == event.outcome:
            return  # Each slot tells of a file that it could not collect.
        if event.test == slot.failing:
            self.cut_short.pop(event.test, None)
        slot.running = slot.failing = ""
        if event.set_aside:
            self.set_aside[event.test] = event
            self.metrics.pop(event.test, None)
            if event.needs_company and event.set_aside != "import":
                self._owe_in_company(event.test)
            return
        if self._unchecked is not None:
            self._unchecked.note(event)
        if event.trial and event.outcome not in FAILURES:
            self.trials[event.test] = event
            return
        self.tries.setdefault(event.test, []).append(event)
        self.unconfirmed.note(event)
        if event.outcome in FAILURES:
            self.failing.add(event.test)
            self.fresh_failures.append(event)
        elif event.outcome == "passed":
            self.failing.discard(event.test)

    def _withdraw(self, tests: Iterable[str], remark: str = "") -> None:
        """The tests are owed again, but no failure is lifted: it may be what broke the GPU."""
        for test in tests:
            self.trials.pop(test, None)
            self.metrics.pop(test, None)
            self.unconfirmed.tests.discard(test)
            tries = self.tries.pop(test, [])
            if failures := [one for one in tries if one.outcome in FAILURES]:
                reason = failures[-1].reason + remark
                self.tries[test] = [*failures[:-1], replace(failures[-1], reason=reason)]
                self.failing.add(test)
            elif tries:
                self.withdrawn_seconds[test] = tries[-1].seconds
        if self.unchanged:
            self.unchanged.clear()

    def _remark(self, severity: Severity, message: str, detail: str = "") -> None:
        self.remarks.append(Remark(severity, message, self._stage, detail))


EventsByShard = Mapping[str, ShardEvents]


def _inside(script: str, reported: list[ev.Finished]) -> tuple[ev.Finished, ...]:
    """Takes the results. A script speaks only for the tests under its own name."""
    own = tuple(one for one in reported if one.test.startswith(inner_id(script, "")))
    reported.clear()
    return own


def _is_inside(path: str) -> bool:
    return "\0" not in path and not {"", ".", "..", ".git"}.intersection(path.split("/"))
