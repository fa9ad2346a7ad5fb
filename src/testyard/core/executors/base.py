"""What the engine asks of an executor, and the values that pass between the two.

The reconciler is the only caller for a stored run. An executor keeps no state that matters, since
the process that holds it may be killed at any point.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct

from testyard.core.model.plan import Shard, StagePlan
from testyard.core.model.run import Attempt
from testyard.core.model.stage import Pool

TIME_LIMIT = "its job reached the time limit"
Obstacle = tuple[str, str]  # what is wrong, and its fix


class Account(Struct, frozen=True):
    """The account under which jobs run."""

    prefix: tuple[str, ...] = ()  # a command, such as sudo, that runs the rest as another user

    def hand_over(self, folder: Path) -> None:
        """The folder's group may add files from now on, but not replace those that we wrote."""
        if self.prefix:
            folder.chmod(0o3770)


OWN_ACCOUNT = Account()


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
    """The attempt can never be launched."""

    reason: str


class JobStatus(Struct, frozen=True):
    state: Literal["queued", "running", "gone"]
    reason: str = ""
    node: str = ""  # or several, with commas
    is_nodes_fault: bool = False
    linger: float = 0  # how late its last events may arrive


class Executor(ABC):
    # What it can do. The rest of testyard asks these, and never an executor's name.
    is_local: ClassVar[bool] = False  # its jobs see this machine's files, packages and GPUs
    spans_nodes: ClassVar[bool] = False  # one job can have several nodes
    has_srun: ClassVar[bool] = False

    def __init__(self, env: Mapping[str, str], account: Account = OWN_ACCOUNT) -> None:
        self._env = env
        self._account = account

    @staticmethod
    def assigns_gpus(pool: Pool) -> bool:
        """Whether a job finds its GPUs named in CUDA_VISIBLE_DEVICES."""
        return True

    @staticmethod
    @abstractmethod
    def obstacles(stage: StagePlan) -> Iterator[Obstacle]:
        """Why it could not run the stage from this machine. It is asked before a run is stored."""

    @abstractmethod
    def launch(self, launch: Launch) -> str | Waiting | Refused:
        """Start the job, and return a handle for it. The job outlives the calling process."""

    @abstractmethod
    def find(self, attempt: Attempt) -> str | Waiting | None:
        """The handle of an attempt whose launch may not have been recorded."""

    @abstractmethod
    def poll(self, attempts: Sequence[Attempt]) -> list[JobStatus]:
        """Afterwards each attempt's folder holds the events, logs and artifacts so far."""

    @abstractmethod
    def cancel(self, attempts: Sequence[Attempt]) -> None:
        """Called at each tick until they are gone. They have already been told to stop."""
