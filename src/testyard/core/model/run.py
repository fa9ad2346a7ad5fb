"""Stored runs and their attempts, and how far they have come.

The engine makes these values, the store keeps them, and the executors launch the attempts.
"""

import hashlib
import re
import secrets
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from testyard.core.model.plan import Plan
from testyard.core.model.results import Verdict

REUSED = "reused"  # stored in place of an attempt's reason
BISECTION_PREFIX = "bisection "  # with its id, the `change` of a bisection's runs
WAIVER_TRIAL = "waived tests"  # the `change` of the runs in which the server tries those
PIPELINE_ENDED = "ended"  # the phase of the bot's pipeline from which its run may be pruned


class Purpose(StrEnum):
    """Why a run was made."""

    LOCAL = "local"  # by a command
    MERGE = "merge"  # from the results of shards that another CI ran
    IMPORTED = "imported"  # from another CI's reports
    BISECTION = "bisect"
    PULL_REQUEST = "pull_request"
    BRANCH = "branch"  # after a push, or on a schedule
    MERGE_GROUP = "merge_group"


class Provenance(Struct, frozen=True, kw_only=True):
    repository: str
    commit: str | None = None
    branch: str | None = None
    base: str | None = None
    tree: str | None = None  # digest of the files, uncommitted changes included
    sources: str | None = None  # the same, without untracked files that tests may write
    purpose: Purpose = Purpose.LOCAL
    trusted: bool = True
    change: str | None = None  # the pull request, whose results serve no other
    edited: bool = False  # tracked files differ from the commit, or the tests used untracked ones


class Snapshot(Struct, frozen=True):
    archive: str
    prefix: str  # the project's folder within it
    original: str | None = None  # the working tree that it was made from


class Gone(StrEnum):
    """What pruning has removed of a run."""

    FILES = "files"
    RESULTS = "results"  # and its files


class Run(Struct, frozen=True, kw_only=True):
    id: int
    plan: Plan
    provenance: Provenance
    root: Path
    python: str  # for the stages that name none
    seed: int
    created: float
    snapshot: Snapshot | None = None  # None: the working tree is tested in place
    verdict: Verdict | None = None
    pruned: Gone | None = None


class AttemptState(StrEnum):
    STORED = "stored"  # perhaps launched too, if the owner died just then
    LAUNCHED = "launched"
    FINISHED = "finished"
    LOST = "lost"
    CANCELLED = "cancelled"
    REFUSED = "refused"  # by the executor, for good
    MOVED = "moved"  # stopped, so that the next attempt could be made on another pool


class Attempt(Struct, frozen=True, kw_only=True):
    run: int
    stage: str
    shard: str
    number: int
    folder: Path
    state: AttemptState = AttemptState.STORED
    handle: str = ""  # the executor's name for it
    reason: str = ""  # why it was lost, refused or moved
    hardware: str = ""
    image: str | None = None
    node: str = ""
    faulty_node: str | None = None
    events_end: int | None = None  # a lost job may write on, and that must not count
    began: float | None = None
    ended: float | None = None
    stored: float | None = None  # from then until it began, it was queued
    driver: str | None = None  # of its GPUs
    timed_out: bool = False  # Its executor ended it at its time limit.
    pool: str = ""  # Where this is empty, it is the stage's own.
    next_pool: str = ""  # Once this is stored, the attempt is stopped, and the shard goes there.

    @property
    def is_reused(self) -> bool:
        """It was never launched, since all its results were reused."""
        return self.reason == REUSED

    @property
    def is_active(self) -> bool:
        return self.state in (AttemptState.STORED, AttemptState.LAUNCHED)


class Pause(Struct, frozen=True):
    """No job begins on the pool while it lasts."""

    pool: str
    reason: str  # the operator's own text
    who: str = ""  # these two are empty if the pool's key `paused` is the cause
    since: float = 0

    def __str__(self) -> str:
        return f"{self.pool} is paused: {self.reason}"


class ShardProgress(Struct, frozen=True):
    name: str
    state: str  # "waiting", "running" or "done"
    activity: str  # the running test, or why it waits
    done: int
    total: int
    failed: int


class Progress(Struct, frozen=True):
    shards: tuple[ShardProgress, ...]
    seconds_left: float | None
    news: tuple[str, ...]  # these two: since the last time
    failures: tuple[str, ...] = ()
    pauses: tuple[Pause, ...] = ()  # those that keep a shard waiting


def folder_name(shard: str) -> str:
    """Distinct for distinct names, and safe in a path, a mount option or an sbatch pattern."""
    plain = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", shard)
    return plain if plain == shard else f"{plain}-{hashlib.sha256(shard.encode()).hexdigest()[:8]}"


def run_folder_name(run_id: int, created: float) -> str:
    """With the time, a folder of another database's run is never mistaken for this one's."""
    return f"{run_id}-{int(created * 1e6):x}"


def new_seed(tree: str | None = None) -> int:
    """One tree has one seed: an id such as `test[obj0]` must mean the same when it is reused."""
    return (int(tree[:8], 16) if tree else secrets.randbits(32)) % (2**31 - 1) + 1
