"""Slowdowns and bisections, as values.

A `Slowdown`, which users know as a finding, holds the steps that share a range of commits. A
`Bisection` is the search for the commit that made a test slow, a metric worse or a test fail. Both
are stored as JSON and printed by `--json`, so the names of their fields are a format.
"""

from collections.abc import Container, Sequence
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from testyard.core.model.metrics import Direction
from testyard.core.model.request import Request
from testyard.worker.ids import file_of

Kind = Literal["test", "fixture", "stage", "metric"]
Symptom = Literal["duration", "metric", "failure"]


class Subject(Struct, frozen=True, kw_only=True, order=True):
    """What one series measures."""

    kind: Kind
    stage: str
    hardware: str
    name: str = ""  # of the test or the fixture
    metric: str = ""
    is_imported: bool = False  # of a stage: its time in another CI's reports, without its start

    @property
    def title(self) -> str:
        if self.is_imported:
            return f"stage {self.stage}, as imported"
        if self.kind == "metric":
            return f"{self.metric} of {self.name}"
        return self.name if self.kind == "test" else f"{self.kind} {self.name or self.stage}"


class Threat(Struct, frozen=True):
    """What a step has done to its stage's longest shard."""

    limit: Literal["budget"]
    seconds: float
    before: float  # how much of it was used, in seconds
    after: float


class SeriesChange(Struct, frozen=True, kw_only=True):
    """One subject's step."""

    subject: Subject
    good: str  # the last commit measured before it
    bad: str  # the first one measured after it
    before: float
    after: float
    unit: str = "s"
    better: Direction | None = "lower"
    hours_a_week: float = 0  # that it adds: of GPUs, or of a machine if the stage has none
    gpus: int = 0
    threat: Threat | None = None
    is_certain: bool = True  # False for a jump that has yet to be measured again
    has_recovered: bool = False


class Shift(Struct, frozen=True):
    """One run of a test, against the median of its base's."""

    test: str
    stage: str
    before: float
    after: float
    runs: int  # of the base


class Difference(Struct, frozen=True):
    """Something other than the commit that the two sides of a step do not share."""

    kind: Literal["image", "package", "driver", "node", "settings"]
    name: str
    before: str | None
    after: str | None


class SlowdownState(StrEnum):
    OPEN = "open"
    ACCEPTED = "accepted"
    RECOVERED = "recovered"
    DISMISSED = "dismissed"  # a jump that did not last, or did not come back when measured again


class Slowdown(Struct, frozen=True, kw_only=True):
    """The steps that share a range of commits."""

    id: int = 0  # until it is stored
    repository: str
    branch: str
    good: str
    bad: str
    suspects: int  # the commits after `good`, up to `bad`; 0 if one commit has both levels
    changes: tuple[SeriesChange, ...]  # the costliest first
    differences: tuple[Difference, ...] = ()
    image_changes: tuple[str, ...] = ()  # that the suspects make, a line each
    state: SlowdownState = SlowdownState.OPEN
    note: str = ""  # why it was accepted
    found: float = 0

    def is_on(self, commits: Container[str]) -> bool:
        """Whether a branch has all the commits that its steps lie between."""
        ends = [self.good, self.bad, *(end for c in self.changes for end in (c.good, c.bad))]
        return all(end in commits for end in ends)

    @property
    def hours_a_week(self) -> float:
        """A step of a stage or a script holds those inside it, so only the largest sum counts."""
        parts: dict[tuple[str, str], list[float]] = {}
        for one, level in levels_of(self.changes).items():
            sums = parts.setdefault((one.subject.stage, one.subject.hardware), [0, 0, 0, 0])
            sums[level] += one.hours_a_week
        return sum(map(max, parts.values()))


def levels_of(changes: Sequence[SeriesChange]) -> dict[SeriesChange, int]:
    """0 for a test or a fixture, 1 for a script that holds such a step, and more for a stage."""
    subjects = [one.subject for one in changes]
    holders = {(one.stage, file_of(one.name)) for one in subjects if "::" in one.name}
    with_fixture = {one.stage for one in subjects if one.kind == "fixture"}

    def level(one: Subject) -> int:
        if one.kind != "test":
            return 2 * (one.kind == "stage") + one.is_imported
        return (one.stage, one.name) in holders or (
            one.stage in with_fixture and "::" not in one.name
        )

    return {one: level(one.subject) for one in changes}


class Scan(Struct, frozen=True):
    """What one look at a branch's history found, and how much it read."""

    slowdowns: list[Slowdown]
    runs: int  # that were read
    elsewhere: int  # runs of commits that are not on the branch
    series: int
    longest: int  # of the series


class Breakage(Struct, frozen=True, kw_only=True):
    """The failure in a branch run that a bisection is to explain."""

    reason: str
    node: str = ""
    gpu_seconds: float = 0  # that the test took
    suspects: tuple[str, ...] = ()  # tried first, since they broke other tests
    former: str = ""  # the test's id at the good commit, if it seems to have been renamed since
    has_passed: bool = True  # at the good commit, where it may also have been left out
    outage: str = ""  # that its output names, and that is then the failure that is sought


class Question(Struct, frozen=True, kw_only=True):
    test: str
    stage: str
    hardware: str
    good: str
    bad: str
    symptom: Symptom = "duration"
    may_be_failure: bool = False  # none was named, so it is a failure if the bad commit fails
    fixture: str = ""  # whose duration is measured, instead of the test's own
    metric: str = ""
    unit: str = "s"
    better: Direction | None = "lower"  # None until a sample tells
    suspect: str | None = None  # given: only the revert experiment is done
    request: Request = Request()  # its interpreter, site, timeout and pytest arguments
    max_samples: int | None = None  # None: as many as the symptom usually needs at most
    max_gpu_hours: float | None = None
    breakage: Breakage | None = None  # given: `good` is empty if no such commit is known

    def test_in(self, sample: "Sample") -> str:
        return self.breakage.former if self.breakage and sample.is_former else self.test

    @property
    def subject(self) -> Subject:
        kind: Kind = "metric" if self.metric else "fixture" if self.fixture else "test"
        name = self.fixture or self.test
        return Subject(
            kind=kind, stage=self.stage, hardware=self.hardware, name=name, metric=self.metric
        )


class Sample(Struct, frozen=True, kw_only=True):
    """One run of the test."""

    commit: str
    # check: good or bad again. with, without: the two sides of the revert experiment.
    role: Literal["check", "search", "with", "without"]
    suspect: str | None = None  # in the experiment
    is_reverted: bool = False  # the suspect was reverted on top of `commit`
    applied: str | None = None  # a later commit, whose change was made on top of `commit`
    is_reseeded: bool = False  # it has a seed of its own, and not the question's
    is_former: bool = False  # it runs the test under the breakage's former id
    run: int | None = None  # None if the commit could not even be planned
    is_pending: bool = False
    has_run: bool = False  # the test itself, and not only a build
    value: float | None = None  # for a failure 1 or 0; None if nothing could be measured
    reason: str = ""  # why not, or why it failed
    fault: Literal["", "failed", "uncollected"] = ""  # of the test, if that is why not
    may_repeat: bool = False  # what kept it from a value need not be the commit's doing
    gpu_seconds: float = 0  # a stage without GPUs counts as one
    has_timed_out: bool = False  # so its value is only the least that it would have taken
    ended: float = 0
    node: str = ""
    is_absent: bool = False  # of a breakage: it did not fail, since the commit does not run it

    def is_of(self, commit: str) -> bool:
        return self.commit == commit and not (self.is_reverted or self.applied)

    @property
    def as_asked(self) -> "Sample":
        """Without what became of it."""
        return Sample(
            commit=self.commit,
            role=self.role,
            suspect=self.suspect,
            is_reverted=self.is_reverted,
            applied=self.applied,
            is_reseeded=self.is_reseeded,
            is_former=self.is_former,
        )


class Cause(StrEnum):
    CULPRIT = "culprit"
    PAIR = "pair"  # two commits that break the test only together
    FLAKY = "flaky"
    ENVIRONMENT = "environment"
    INCONCLUSIVE = "inconclusive"


class Answer(Struct, frozen=True, kw_only=True):
    conclusion: Cause
    reason: str
    commit: str | None = None
    title: str = ""  # of that commit
    partner: str | None = None  # of a pair: the earlier commit, while `commit` is the later
    partner_title: str = ""
    reverts: bool = False  # reverting `commit` on top of the bad commit mends the test
    left: tuple[str, ...] = ()  # the commits that are still suspect
    before: float | None = None
    after: float | None = None
    image_changes: tuple[str, ...] = ()  # that the culprit makes, a line each
    differences: tuple[Difference, ...] = ()


class Bisection(Struct, frozen=True, kw_only=True):
    id: int = 0  # until it is stored
    repository: str
    question: Question
    commits: tuple[str, ...]  # from good to bad, along first parents
    samples: tuple[Sample, ...] = ()
    answer: Answer | None = None  # None while it goes on
    slowdown: int | None = None  # the one that it explains
    created: float = 0
    by_server: bool = False  # which then carries it on
    is_stopped: bool = False  # No process carries it on, as the store found when it loaded it.

    @property
    def state(self) -> str:
        """Its conclusion, or else "running", "waiting" or "stopped"."""
        if self.answer:
            return self.answer.conclusion.value
        if self.is_stopped:
            return "stopped"
        return "waiting" if self.by_server and not self.pending_run else "running"

    @property
    def pending_run(self) -> int | None:
        return self.samples[-1].run if self.samples and self.samples[-1].is_pending else None

    @property
    def is_answer(self) -> bool:
        """Whether it answers its slowdown. Clearing a suspect leaves that open."""
        return bool(self.answer and (self.answer.commit or not self.question.suspect))

    @property
    def times_run(self) -> int:
        return sum(one.has_run for one in self.samples)

    @property
    def gpu_seconds(self) -> float:
        return sum(one.gpu_seconds for one in self.samples)

    @property
    def costliest_sample(self) -> float:
        """In GPU seconds."""
        first = self.question.breakage.gpu_seconds if self.question.breakage else 0
        return max([first, *(one.gpu_seconds for one in self.samples)])
