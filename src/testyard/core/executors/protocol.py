"""What the engine asks of an executor."""

from collections.abc import Collection, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from testyard.core.model.plan import Shard, StagePlan
from testyard.core.model.run import Attempt

TIME_LIMIT = "its job reached the time limit"


class Launch(Struct, frozen=True):
    attempt: Attempt
    stage: StagePlan
    shard: Shard
    avoid: Collection[str] = ()  # nodes, if any other will do
    extra_seconds: float = 0  # to add to the time limit
    slots: int = 1
    secrets: dict[str, str] = {}  # for the job's environment, and never for a file


class Waiting(Struct, frozen=True):
    """The attempt cannot be launched just now."""

    reason: str  # completes "waiting ..."


class Refused(Struct, frozen=True):
    """It never can be."""

    reason: str


class Status(Struct, frozen=True):
    state: Literal["queued", "running", "gone"]
    reason: str = ""
    node: str = ""  # or several, with commas
    is_nodes_fault: bool = False
    linger: float = 0  # how late its last events may arrive


class Executor(Protocol):
    def launch(self, launch: Launch) -> str | Waiting | Refused:
        """Returns a handle. The attempt outlives the calling process."""

    def find(self, attempt: Attempt) -> str | Waiting | None:
        """The handle of an attempt whose launch may not have been recorded."""

    def poll(self, attempts: Sequence[Attempt]) -> list[Status]: ...

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        """Called at each tick until they are gone. Their folders already say to stop."""
