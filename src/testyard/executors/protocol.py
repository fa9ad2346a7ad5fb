"""What the engine asks of an executor."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from testyard.model.plan import StagePlan
from testyard.model.run import Attempt


class Waiting(Struct, frozen=True):
    """The attempt cannot be launched just now."""

    reason: str


class Status(Struct, frozen=True):
    state: Literal["queued", "running", "gone"]
    reason: str = ""


class Executor(Protocol):
    def launch(self, attempt: Attempt, stage: StagePlan) -> str | Waiting:
        """Returns a handle. The attempt outlives the calling process."""

    def find(self, attempt: Attempt) -> str | Waiting | None:
        """The handle of an attempt whose launch may not have been recorded."""

    def poll(self, attempts: Sequence[Attempt]) -> list[Status]:
        """An attempt is `gone` only once nothing of it runs."""

    def cancel(self, attempt: Attempt) -> None:
        """Called at each tick until the attempt is gone."""
