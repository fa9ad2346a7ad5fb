"""The search for the commit that made a test slow, a metric worse or a test fail."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from testyard.model.metric import Direction
from testyard.model.slowdown import Difference

PURPOSE = "bisect"  # of its runs


class Question(Struct, frozen=True, kw_only=True):
    test: str
    stage: str
    hardware: str
    good: str
    bad: str
    symptom: Literal["duration", "metric", "failure"] = "duration"
    metric: str = ""
    unit: str = "s"
    better: Direction = "lower"
    suspect: str | None = None  # given: only the revert experiment is done
    max_samples: int = 40
    max_gpu_hours: float | None = None


class Sample(Struct, frozen=True, kw_only=True):
    """One run of the test."""

    commit: str
    # check: good or bad again. with, without: the two sides of the revert experiment.
    role: Literal["check", "search", "with", "without"]
    suspect: str | None = None  # in the experiment
    is_reverted: bool = False  # the suspect was reverted on top of `commit`
    run: int | None = None  # None if the commit could not even be planned
    is_pending: bool = False
    value: float | None = None  # for a failure 1 or 0; None if the commit cannot be measured
    reason: str = ""  # why it cannot
    gpu_seconds: float = 0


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
