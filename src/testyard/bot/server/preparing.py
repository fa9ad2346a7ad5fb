"""Prepares one repository's waiting pipelines. Slow git holds up no command and no run."""

import threading

from testyard.bot.pipeline import Phase
from testyard.bot.prepare import prepare, refuse
from testyard.bot.served import Served
from testyard.bot.server.loops import Backoff
from testyard.bot.store import pipelines
from testyard.core.store.database import StoreError
from testyard.core.workspace.checkout import NotFetched
from testyard.forge.errors import ForgeError

_TRIES, _TRIES_TO_FETCH = 3, 15


class Preparer:
    def __init__(self, served: Served, has_runs: threading.Event) -> None:
        self._served = served
        self._has_runs = has_runs
        self._backoff = Backoff(f"{served.key}: a pipeline")
        self._waiting: set[int] = set()

    def step(self) -> float:
        served, backoff = self._served, self._backoff
        with served.database.read() as connection:
            waiting = pipelines.find(connection, [Phase.WAITING], repository=served.key)
            may_hold = any(one.order.reuses_pass for one in waiting)
            running = pipelines.find(connection, [Phase.RUNNING] * may_hold, repository=served.key)
        # Reuse must know how the run ended that it has stopped.
        busy = {one.order.pull for one in running}
        held = [one for one in waiting if one.order.reuses_pass and one.order.pull in busy]
        before, self._waiting = self._waiting, {one.id for one in waiting}
        for gone in before - self._waiting:
            backoff.forget(gone)
        pipeline = next(
            (one for one in waiting if one not in held and backoff.is_due(one.id)), None
        )
        if pipeline is None:
            return min(backoff.pause(), 0.2) if held else backoff.pause()
        try:
            prepare(served, pipeline)
        except (ForgeError, StoreError) as error:  # an outage is waited out, however long
            backoff.failed(pipeline.id, error)
        except NotFetched as error:
            if backoff.failed(pipeline.id, error) >= _TRIES_TO_FETCH:
                refuse(served, pipeline, str(error))
        except Exception as error:
            if backoff.failed(pipeline.id, error) >= _TRIES:
                refuse(served, pipeline, "the server failed to prepare it; its log says why")
        self._has_runs.set()
        return 0
