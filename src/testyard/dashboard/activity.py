"""What each pool is doing now, and what it did of late."""

import time

from msgspec import Struct

from testyard.core.model.run import Attempt
from testyard.core.model.stage import Pool
from testyard.core.store.runs import Runs
from testyard.dashboard.board import Board
from testyard.dashboard.queries import runs
from testyard.dashboard.queries.runs import RunRow
from testyard.dashboard.run_view import state_of
from testyard.worker.folder import AttemptFolder

_MOST_RUNS = 1000
DAY = 86400


class Job(Struct, frozen=True):
    run: RunRow
    attempt: Attempt
    gpus: int
    is_running: bool


class PoolActivity(Struct):
    name: str
    keys: Pool | None = None  # None if only runs know it
    jobs: list[Job] = []
    waiting: int = 0  # shards that have not been launched
    gpu_seconds: float = 0  # these three: of the runs that began within a day and have ended
    queued: float = 0
    shards: int = 0

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if job.is_running]

    @property
    def gpus_held(self) -> int:
        return sum(job.gpus for job in self.running)


class Activity(Struct, frozen=True):
    pools: list[PoolActivity]
    running: list[RunRow]
    stalled: list[RunRow]


def activity(board: Board) -> Activity:
    pools = {name: PoolActivity(name, keys) for name, keys in board.pools().items()}

    def pool(name: str) -> PoolActivity:
        return pools.setdefault(name, PoolActivity(name))

    with board.database.read() as connection:
        rows = runs.unended(connection, _MOST_RUNS)
        for name, used, queued, shards in runs.use_of_pools(connection, time.time() - DAY):
            pool(name).gpu_seconds, pool(name).queued, pool(name).shards = used, queued, shards
    running = [row for row in rows if state_of(row) == "running"]
    for row in reversed(running):
        latest = {one.shard: one for one in Runs(board.database).attempts(row.id)}
        for shard, (name, gpus) in board.places(row.id).items():
            if not (attempt := latest.get(shard)):
                pool(name).waiting += 1
            elif attempt.is_active:
                has_begun = AttemptFolder(attempt.folder).events.exists()
                pool(name).jobs.append(Job(row, attempt, gpus, has_begun))
    stalled = [row for row in rows if state_of(row) == "stalled"]
    return Activity(sorted(pools.values(), key=lambda one: one.name), running, stalled)
