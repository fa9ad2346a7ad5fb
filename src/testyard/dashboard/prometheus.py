"""`/metrics`. Each figure is read from the store, so none is lost in a restart."""

import time

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from starlette.responses import Response

from testyard.core.engine.reconciler import avoided_nodes
from testyard.core.model.results import Verdict
from testyard.core.store.runs import Runs
from testyard.dashboard.activity import DAY, activity
from testyard.dashboard.queries import backlog
from testyard.dashboard.queries import runs as run_lists
from testyard.dashboard.visit import Visit


def metrics(visit: Visit) -> Response:
    registry, database = CollectorRegistry(), visit.board.database
    ProcessCollector(registry=registry)

    def gauge(name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, namespace="testyard", registry=registry)

    now = activity(visit.board)
    runs = gauge("runs", "Runs that have not ended.", "state")
    runs.labels("running").set(len(now.running))
    runs.labels("stalled").set(len(now.stalled))
    shards = gauge("shards", "Shards of running runs that have not ended.", "pool", "state")
    held = gauge("gpus_held", "GPUs that running shards hold.", "pool")
    used = gauge("last_day_gpu_seconds", "GPU time of the last day's runs.", "pool")
    queued = gauge("last_day_queue_seconds", "Queue time of the last day's shards.", "pool")
    for pool in now.pools:
        shards.labels(pool.name, "running").set(len(pool.running))
        shards.labels(pool.name, "queued").set(len(pool.jobs) - len(pool.running))
        shards.labels(pool.name, "waiting").set(pool.waiting)
        held.labels(pool.name).set(pool.gpus_held)
        used.labels(pool.name).set(pool.gpu_seconds)
        queued.labels(pool.name).set(pool.queued)
    avoided = avoided_nodes(Runs(database))
    gauge("avoided_nodes", "Nodes that are avoided for their faults.").set(len(avoided))
    ended = gauge("last_day_runs", "The last day's runs that have ended.", "repository", "verdict")
    waiting = gauge("backlog", "What the bot has stored and not yet done.", "kind")
    repositories = visit.repositories
    with database.read() as connection:
        verdicts = run_lists.verdicts(connection, time.time() - DAY)
        for kind, number in backlog.sizes(connection).items():
            waiting.labels(kind).set(number)
    for repository in repositories:
        for verdict in Verdict:
            ended.labels(repository, verdict.value).set(verdicts[repository, verdict.value])
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
