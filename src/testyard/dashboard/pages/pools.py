"""What runs and what waits on each pool, as a page and as `/metrics`."""

import time
from typing import get_args

from msgspec import Struct
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from sqlalchemy import Connection, func, select
from starlette.responses import Response

from testyard.bot.pipeline import Phase
from testyard.core.engine.liveness import JobState, job_state, last_sign
from testyard.core.engine.reconciler import avoided_nodes
from testyard.core.model.results import Verdict
from testyard.core.model.run import Attempt, AttemptState, Pause
from testyard.core.model.stage import Pool
from testyard.core.store.runs import Runs
from testyard.core.store.schema import inbox, outbox, pipelines
from testyard.dashboard.page import DAY, Page, PageRequest
from testyard.dashboard.queries import runs
from testyard.dashboard.queries.runs import RunRow
from testyard.dashboard.sources import Sources

_MOST_RUNS = 1000


class _ActiveAttempt(Struct, frozen=True):
    run: RunRow
    attempt: Attempt
    gpus: int
    state: JobState

    @property
    def last_sign(self) -> float | None:
        return last_sign(self.attempt.folder)


class _PoolActivity(Struct):
    name: str
    keys: Pool | None = None  # None if only runs know it
    pause: Pause | None = None
    jobs: list[_ActiveAttempt] = []
    waiting: list[tuple[RunRow, str, int]] = []  # shards not yet launched, with their GPUs
    gpu_seconds: float = 0  # these three: of the runs that began within a day and have ended
    queued: float = 0
    shards: int = 0

    def jobs_in(self, state: JobState) -> list[_ActiveAttempt]:
        return [job for job in self.jobs if job.state == state]

    @property
    def gpus_held(self) -> int:
        return sum(job.gpus for job in self.jobs_in("running"))


class _Activity(Struct, frozen=True):
    pools: list[_PoolActivity]
    running: list[RunRow]
    stalled: list[RunRow]


def _activity(sources: Sources) -> _Activity:
    paused = sources.pauses()
    pools = {n: _PoolActivity(n, keys, paused.get(n)) for n, keys in sources.pools().items()}

    def pool(name: str) -> _PoolActivity:
        return pools.setdefault(name, _PoolActivity(name))

    with sources.database.read() as connection:
        rows = runs.unended(connection, _MOST_RUNS)
        for name, used, queued, shards in runs.use_of_pools(connection, time.time() - DAY):
            pool(name).gpu_seconds, pool(name).queued, pool(name).shards = used, queued, shards
    running, stalled = list[RunRow](), list[RunRow]()
    for row in reversed(rows):
        (stalled if (is_stalled := row.state == "stalled") else running).append(row)
        latest = {one.shard: one for one in Runs(sources.database).attempts(row.id)}
        for shard, gpus in sources.places(row.id).items():
            attempt, first = latest.get(shard), next(iter(gpus))
            if attempt and attempt.is_active:
                name, state = attempt.pool or first, job_state(attempt, is_stalled)
                pool(name).jobs.append(_ActiveAttempt(row, attempt, gpus[name], state))
            elif not is_stalled and (not attempt or attempt.state is AttemptState.MOVED):
                name = (attempt and attempt.next_pool) or first
                pool(name).waiting.append((row, shard, gpus[name]))
    return _Activity(sorted(pools.values(), key=lambda one: one.name), running, stalled[::-1])


def listing(request: PageRequest) -> Page:
    avoided = avoided_nodes(Runs(request.database))
    return Page("pools.html", activity=_activity(request.sources), avoided=avoided)


def metrics(request: PageRequest) -> Response:
    """For Prometheus. Each figure is read from the store, so none is lost in a restart."""
    registry, database = CollectorRegistry(), request.database
    ProcessCollector(registry=registry)

    def gauge(name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, namespace="testyard", registry=registry)

    now = _activity(request.sources)
    unended = gauge("runs", "Runs that have not ended.", "state")
    unended.labels("running").set(len(now.running))
    unended.labels("stalled").set(len(now.stalled))
    shards = gauge("shards", "Shards that have not ended.", "pool", "state")
    held = gauge("gpus_held", "GPUs that running shards hold.", "pool")
    used = gauge("last_day_gpu_seconds", "GPU time of the last day's runs.", "pool")
    queued = gauge("last_day_queue_seconds", "Queue time of the last day's shards.", "pool")
    paused = gauge("paused", "1 while the pool is paused.", "pool")
    for pool in now.pools:
        paused.labels(pool.name).set(bool(pool.pause))
        for state in get_args(JobState):
            shards.labels(pool.name, state).set(len(pool.jobs_in(state)))
        shards.labels(pool.name, "waiting").set(len(pool.waiting))
        held.labels(pool.name).set(pool.gpus_held)
        used.labels(pool.name).set(pool.gpu_seconds)
        queued.labels(pool.name).set(pool.queued)
    avoided = avoided_nodes(Runs(database))
    gauge("avoided_nodes", "Nodes that are avoided for their faults.").set(len(avoided))
    ended = gauge("last_day_runs", "The last day's runs that have ended.", "repository", "verdict")
    waiting = gauge("backlog", "What the bot has stored and not yet done.", "kind")
    repositories = request.repositories
    with database.read() as connection:
        verdicts = runs.verdicts(connection, time.time() - DAY)
        for kind, number in _backlog(connection).items():
            waiting.labels(kind).set(number)
    for repository in repositories:
        for verdict in Verdict:
            ended.labels(repository, verdict.value).set(verdicts[repository, verdict.value])
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _backlog(connection: Connection) -> dict[str, int]:
    """What the bot has stored and not yet done."""
    queries = {
        "events": select(func.count()).select_from(inbox),
        "pipelines": select(func.count()).where(pipelines.c.phase == Phase.WAITING),
        "writes": select(func.count()).where(outbox.c.is_due),
    }
    return {kind: connection.execute(query).scalar_one() for kind, query in queries.items()}
