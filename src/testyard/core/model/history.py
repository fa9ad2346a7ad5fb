"""What earlier runs on one kind of hardware have taught: timings, collections and memory peaks.

The end of a run adds to it, the store keeps it, and the planner sizes shards by it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, json

from testyard.worker.ids import EVERYTHING, scopes_of
from testyard.worker.job import Suite

SAMPLES_KEPT = 5
NEGLIGIBLE = 0.005  # a shared fixture of fewer seconds is not worth a row
_WHOLE = {EVERYTHING}
Groups = tuple[tuple[str, ...], ...]


class Timing(Struct, frozen=True, gc=False):
    samples: tuple[float, ...] = ()  # the latest passes
    hint: float | None = None  # a failure's or a skip's time, for a test that never passed
    fixtures: tuple[str, ...] = ()

    @property
    def seconds(self) -> float | None:
        """The median. `statistics` takes three times as long, and a plan asks for each test's."""
        ordered, middle = sorted(self.samples), len(self.samples) // 2
        return (ordered[middle] + ordered[~middle]) / 2 if ordered else None

    def with_sample(self, seconds: float, fixtures: tuple[str, ...] = ()) -> "Timing":
        return Timing((*self.samples, seconds)[-SAMPLES_KEPT:], None, fixtures)


class Peak(Struct, frozen=True):
    """The most GPU memory seen on a test's fullest GPU, in its latest runs."""

    samples_mib: tuple[int, ...]
    total_mib: int


class Need(Struct, frozen=True, array_like=True, gc=False):
    """Upper bounds of what a test took in its latest run, with the process around it."""

    outside_mib: int | None = None  # on its fullest GPU, apart from torch's allocator
    tensors_mib: int = 0
    host_mib: int = 0
    cpu: float = 0  # seconds
    alone: int = 0  # for how many more runs it must not share

    @property
    def gpu_mib(self) -> int:
        return (self.outside_mib or 0) + self.tensors_mib


class Room(Struct, frozen=True):
    """What a job of a stage last had for its processes."""

    cores: float = 1
    host_mib: int = 0
    gpu_mib: int = 0  # on its tightest GPU, or 0 if the GPUs cannot be shared by measurement


class History(Struct, frozen=True):
    tests: dict[str, Timing] = {}
    fixtures: dict[str, Timing] = {}
    startups: dict[str, Timing] = {}  # by `startup_key`: the time to start and collect
    members: dict[str, tuple[str, ...]] = {}  # by `collection_key`: the tests last found there
    groups: dict[str, Groups] = {}  # by `startup_key`: the files that form one unit
    peaks: dict[str, Peak] = {}
    needs: dict[str, Need] = {}
    skipped_files: dict[str, bool] = {}  # whether each skips for lack of memory even alone
    rooms: dict[str, Room] = {}  # by stage
    savings: dict[str, float] = {}  # by stage: the share of its time that sharing would save
    out_of_memory: dict[str, int] = {}  # runs that a test has failed so since its last pass
    flakes: dict[str, tuple[float, ...]] = {}  # when it last failed and then passed in one company


def startup_key(stage: str, step: str) -> str:
    return f"{stage}: {step}"


def job_key(stage: str) -> str:
    """Among the startups: what a shard spends outside pytest's collection, fixtures and tests."""
    return startup_key(stage, "")


def collection_key(suite: Suite, scope: str) -> str:
    """Names all that decides which tests one entry stands for, but not the other entries."""
    # Without a scope of its own, the command line says what is collected.
    where = (suite.cwd, suite.paths) if scope == EVERYTHING else None
    where = ((suite.cwd, ("the rest",))) if suite.others else where
    return hashlib.sha256(json.encode((suite.root, suite.args, scope, where))).hexdigest()[:32]


def inner_key(script: str) -> str:
    """Among the members: the tests that a script or a command last ran."""
    return hashlib.sha256(json.encode(script)).hexdigest()[:32]


def members_by_key(suite: Suite, tests: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """A whole collection, filed under each broad entry of its suite."""
    scopes = set(suite.scopes or [EVERYTHING])
    members = defaultdict(list)
    for test in tests:
        for scope in scopes.intersection(scopes_of(test)) if scopes != _WHOLE else _WHOLE:
            members[scope].append(test)
    return {
        collection_key(suite, scope): tuple(found)
        for scope, found in members.items()
        if found != [scope]
    }
