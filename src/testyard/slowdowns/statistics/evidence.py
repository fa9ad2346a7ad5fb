"""What a bisection knows, and the moves that it can make."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct


class Symptom(StrEnum):
    HIGHER = "higher"  # a higher value is worse, as of a duration
    LOWER = "lower"
    FAILURE = "failure"  # a value is 1.0 for failed and 0.0 for passed

    @property
    def default_limit(self) -> int:
        """Far above the usual need, for a step no larger than the noise or a rare failure."""
        return 250 if self is Symptom.FAILURE else 150


class Measure(Struct, frozen=True, tag=True):
    """Run the test once at this commit."""

    position: int


class Trial(Struct, frozen=True, tag=True):
    """Run the bad commit once, as it is or with the suspect at `position` reverted.

    If that cannot be built, run the suspect and, for `reverted`, its parent.
    """

    position: int
    reverted: bool


class Sample(Struct, frozen=True):
    move: Measure | Trial
    value: float


class Evidence(Struct, frozen=True, kw_only=True):
    commits: int  # position 0 is the good one, and the last is the bad one
    symptom: Symptom
    limit: int  # of samples and commits that do not build, together
    samples: Sequence[Sample] = ()  # in the order taken
    # Old values by position. Those below 0 precede the good commit, and so on at the other end.
    history: Mapping[int, Sequence[float]] = {}
    broken: frozenset[int] = frozenset()  # positions that do not build
    suspect: int | None = None  # if given, only the revert experiment is done


class Cause(StrEnum):
    CULPRIT = "culprit"
    ENVIRONMENT = "environment"
    INCONCLUSIVE = "inconclusive"


class Conclusion(Struct, frozen=True, kw_only=True):
    kind: Cause
    reason: str  # a sentence that names no commit
    position: int | None = None  # of the culprit
    suspects: tuple[int, int] | None = None  # the first and last position left, if any is
    probability: float = 0.0  # of the culprit, of the range, or that good and bad are alike
    # Medians or failure rates: without and with the culprit, or else of the good and bad commit.
    before: float | None = None
    after: float | None = None


Move = Measure | Trial | Conclusion
