"""The search for the commit that made a test slow, a metric worse or a test fail."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from testyard.core.model.metrics import Direction
from testyard.core.model.request import Request
from testyard.slowdowns.model import Difference, Kind, Subject

Symptom = Literal["duration", "metric", "failure"]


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
    run: int | None = None  # None if the commit could not even be planned
    is_pending: bool = False
    has_run: bool = False  # the test itself, and not only a build
    value: float | None = None  # for a failure 1 or 0; None if nothing could be measured
    reason: str = ""  # why not, or why it failed
    may_repeat: bool = False  # what kept it from a value need not be the commit's doing
    gpu_seconds: float = 0  # a stage without GPUs counts as one
    has_timed_out: bool = False  # so its value is only the least that it would have taken
    ended: float = 0

    def is_of(self, commit: str) -> bool:
        return self.commit == commit and not self.is_reverted


class Conclusion(StrEnum):
    CULPRIT = "culprit"
    ENVIRONMENT = "environment"
    INCONCLUSIVE = "inconclusive"


class Answer(Struct, frozen=True, kw_only=True):
    conclusion: Conclusion
    reason: str
    commit: str | None = None
    title: str = ""  # of that commit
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
    slowdown: int | None = None  # the finding that it explains
    created: float = 0
    by_server: bool = False  # which then carries it on

    @property
    def pending_run(self) -> int | None:
        return self.samples[-1].run if self.samples and self.samples[-1].is_pending else None

    @property
    def is_answer(self) -> bool:
        """To its finding. A suspect that was cleared leaves that as open as it was."""
        return bool(self.answer and (self.answer.commit or not self.question.suspect))

    @property
    def times_run(self) -> int:
        return sum(one.has_run for one in self.samples)

    @property
    def gpu_seconds(self) -> float:
        return sum(one.gpu_seconds for one in self.samples)
