"""What a job needs to share its tests with others: estimates for the queue, waves, and peers.

Under `-j` the shards of a local stage pull from one queue, and with `processes` so do the processes
of one job. The queue itself is the worker's. The reconciler asks here before it writes a job.
"""

import dataclasses
import hashlib
import shutil
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from testyard.core.engine.standing import holds
from testyard.core.engine.state import RunState, ShardState
from testyard.core.engine.verdict import left_in_queue
from testyard.core.executors import executor_of
from testyard.core.model.history import History
from testyard.core.model.plan import Shard, StagePlan
from testyard.core.model.run import AttemptState, folder_name
from testyard.core.store.database import Database
from testyard.core.store.history import load_history
from testyard.worker.folder import AttemptFolder
from testyard.worker.ids import EVERYTHING
from testyard.worker.job import Peers, PytestStep, Step

_ESTIMATED = ("tests", "fixtures")  # the fields of history that a queue goes by


class Sharing(Struct, frozen=True):
    waves: tuple[int, ...] = ()  # how many of a job's processes run at once in each
    estimates: bytes = b""  # from which the first process to collect forms the groups


def sharing_of(stage: StagePlan, history: History) -> Sharing:
    processes = stage.config.processes
    width = processes if isinstance(processes, int) else 1
    timed = ((test, one.seconds or one.hint, one.fixtures) for test, one in history.tests.items())
    prices = {key: one.seconds or 0 for key, one in history.fixtures.items()}
    tests = {
        test: (seconds, [key for key in fixtures if key in prices])
        for test, seconds, fixtures in timed
        if seconds is not None
    }
    shares = (share for shard in stage.shards for share in shard.entries if stage.measured)
    estimates = {
        "tests": tests,
        "entries": {one.id: one.seconds for one in shares if one.id not in tests},
        "fixtures": prices,
        "width": width,  # of the tests that have none of their own
        "widths": {},
    }
    return Sharing((width,) if width > 1 else (), msgspec.json.encode(estimates))


def queue_folder(stage: StagePlan) -> str:
    """Beside the attempts' folders, and relative to each."""
    return f"../{folder_name(stage.name)}.queue"


def steps_to_pull(stage: StagePlan, shard: Shard, suspects: Collection[str]) -> list[Step]:
    """All of them, as if the shard owned every test: those with suspects, and then the longest."""
    seconds = [0.0] * len(stage.steps)
    for share in (share for one in stage.shards for share in one.entries):
        seconds[share.step] += share.seconds
    steps = [_owned_by(step, shard) for step in stage.steps]
    has_suspect = [any(holds(step, shard.index, test) for test in suspects) for step in steps]
    order = sorted(range(len(steps)), key=lambda at: (not has_suspect[at], -seconds[at]))
    return [steps[at] for at in order]


def _owned_by(step: Step, shard: Shard) -> Step:
    if not isinstance(step, PytestStep):
        return step
    suite = dataclasses.replace(step.suite, owners={EVERYTHING: (shard.index,)})
    return dataclasses.replace(step, suite=suite)


def is_drained(shards: list[ShardState]) -> bool:
    """Whether a stage's shards that have not begun would find nothing in its queue."""
    stage, own = shards[0].stage, [one.events for one in shards]
    has_finished = any(one.last_state is AttemptState.FINISHED for one in shards)
    # A shard that was replayed has taken its tests from the plan, and the others will too.
    has_pulled = any(one.queued for one in own) or not stage.suites
    return stage.queued and has_finished and has_pulled and not any(left_in_queue(stage, own))


class _PeersOfJob(Struct):
    peers: Peers | None = None


class Queueing:
    """For the jobs of one run."""

    def __init__(self, database: Database, state: RunState) -> None:
        self._database = database
        self._state = state
        run = self._run = state.run
        self._uid = hashlib.sha256(f"{run.id} {run.created} {run.seed}".encode()).hexdigest()[:32]
        self._tmp = Path(tempfile.gettempdir(), f"testyard-{self._uid[:8]}")
        self._sharing: dict[str, Sharing] = {}
        local = [one for one in state.shards.values() if executor_of(one.stage.pool).is_local]
        self._local = {one.shard.name: one for one in local if one.stage.suites}
        # Without -j, only shards with GPUs run side by side. Private copies keep those apart.
        with_gpus = [one for one in self._local.values() if one.shard.resources.gpus]
        at_once = run.plan.request.slots or (1 if run.snapshot else len(with_gpus))
        self._at_once = min(at_once, len(self._local))

    def sharing(self, stage: StagePlan) -> Sharing:
        if not (stage.suites and (stage.queued or stage.config.processes != 1)):
            return Sharing()
        if stage.name not in self._sharing:
            repository = self._run.provenance.repository
            with self._database.read() as connection:
                history = load_history(connection, repository, stage.hardware, _ESTIMATED)
            self._sharing[stage.name] = sharing_of(stage, history)
        return self._sharing[stage.name]

    def peers(self, shard: ShardState) -> Peers | None:
        """A job gets the lowest numbers that no running job has."""
        if shard.shard.name not in self._local or self._at_once < 2:
            return peers_within(self.sharing(shard.stage), self._uid)
        stages = {one.stage.name: one.stage for one in self._local.values()}.values()
        width = max(max(self.sharing(stage).waves, default=1) for stage in stages)
        taken = set(self._first_numbers(one for one in self._local.values() if one is not shard))
        first = min(set(range(0, (len(taken) + 1) * width, width)) - taken)
        count = max(self._at_once * width, first + width)
        return Peers(first, count, self._uid, str(self._tmp))

    def _first_numbers(self, shards: Iterable[ShardState]) -> Iterable[int]:
        for attempt in filter(None, (one.active for one in shards)):
            file = AttemptFolder(attempt.folder).job
            job = (
                msgspec.json.decode(file.read_bytes(), type=_PeersOfJob) if file.exists() else None
            )
            if job and job.peers:
                yield job.peers.first

    def clean_up(self) -> None:
        shutil.rmtree(self._tmp, ignore_errors=True)


def peers_within(sharing: Sharing, uid: str) -> Peers | None:
    """For a job that shares its tree with no other."""
    return Peers(0, max(sharing.waves), uid) if sharing.waves else None
