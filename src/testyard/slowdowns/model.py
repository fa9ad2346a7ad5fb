"""Steps in what tests cost or measure, and the findings that they make up."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from testyard.core.model.metrics import Direction

Kind = Literal["test", "fixture", "stage", "metric"]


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


class Change(Struct, frozen=True, kw_only=True):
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


class State(StrEnum):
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
    changes: tuple[Change, ...]  # the costliest first
    differences: tuple[Difference, ...] = ()
    image_changes: tuple[str, ...] = ()  # that the suspects make, a line each
    state: State = State.OPEN
    note: str = ""  # why it was accepted
    found: float = 0

    @property
    def hours_a_week(self) -> float:
        """A stage's step holds those of its tests and fixtures, so only the largest sum counts."""
        parts: dict[tuple[str, str], list[float]] = {}
        for one in self.changes:
            sums = parts.setdefault((one.subject.stage, one.subject.hardware), [0, 0, 0])
            sums[(one.subject.kind == "stage") + one.subject.is_imported] += one.hours_a_week
        return sum(map(max, parts.values()))
