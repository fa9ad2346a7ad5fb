"""Ticks the runs of all repositories, on one set of executors."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from testyard.bot.served import Served
from testyard.bot.server.flight import Flight, RunFlight
from testyard.bot.server.loops import Backoff
from testyard.bot.store import pipelines
from testyard.core.executors.protocol import Executor, Launch, Refused, Status, Waiting
from testyard.core.model.run import Attempt
from testyard.core.store.database import Database, StoreError
from testyard.core.store.runs import Runs
from testyard.slowdowns import bisection_store

_TICK, _IDLE = 0.1, 60
_TRIES_TO_CANCEL, _TRIES = 4, 8


class _Rationed:
    """Holds a pool's `max_parallel` across runs, each of which knows only its own jobs."""

    def __init__(self, executor: Executor, launched: Counter[str]) -> None:
        self._executor = executor
        self._launched = launched

    def launch(self, launch: Launch) -> str | Waiting | Refused:
        pool = launch.stage.pool
        if pool.max_parallel and self._launched[pool.name] >= pool.max_parallel:
            return Waiting("for a free slot")
        answer = self._executor.launch(launch)
        self._launched[pool.name] += isinstance(answer, str)
        return answer

    def find(self, attempt: Attempt) -> str | Waiting | None:
        return self._executor.find(attempt)

    def poll(self, attempts: Sequence[Attempt]) -> list[Status]:
        return self._executor.poll(attempts)

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        self._executor.cancel(attempts)


class Runner:
    def __init__(
        self, database: Database, repositories: Sequence[Served], executors: Mapping[str, Executor]
    ) -> None:
        self.has_runs = threading.Event()
        self._database = database
        self._served = {served.key: served for served in repositories}
        self._launched: Counter[str] = Counter()  # by pool
        self._executors = {name: _Rationed(one, self._launched) for name, one in executors.items()}
        self._flights: dict[int, RunFlight] = {}  # by run
        self._backoff = Backoff("a run")

    def step(self) -> float:
        began = time.monotonic()
        fresh = self._take_up()
        self._launched.clear()
        self._launched.update(pool for one in self._flights.values() for pool in one.pools_held())
        older = [one for one in self._flights.values() if one not in fresh]
        # A new run need not wait for a whole round, unless it could take an older one's slot.
        is_rationed = any(s.pool.max_parallel or s.devices for f in fresh for s in f.plan.stages)
        for flight in [*older, *fresh] if is_rationed else [*fresh, *older]:
            if self._backoff.is_due(flight.run):
                self._tick(flight)
        # Most of the time is left to the other threads, however many runs there are.
        return min(max(_TICK, 2 * (time.monotonic() - began)), 2) if self._flights else _IDLE

    def _take_up(self) -> list[RunFlight]:
        known = {one.pipeline.id for one in self._flights.values() if isinstance(one, Flight)}
        with self._database.read() as connection:
            new = [one for one in pipelines.running(connection) if one not in known]
            found = [pipelines.get(connection, one) for one in new]
            samples = bisection_store.samples_under_way(connection)
        fresh: list[RunFlight] = [
            Flight(self._served[one.repository], one, self._executors)
            for one in found
            if one.repository in self._served
        ]
        fresh += (
            RunFlight(self._served[repository], run, self._executors)
            for run, repository in samples.items()
            if repository in self._served and run not in self._flights
        )
        self._flights |= {flight.run: flight for flight in fresh}
        return fresh

    def _tick(self, flight: RunFlight) -> None:
        try:
            has_ended = flight.tick()
        except StoreError:
            raise
        except Exception as error:
            failures = self._backoff.failed(flight.run, error)
            if failures == _TRIES_TO_CANCEL:
                Runs(self._database).request_cancel(flight.run)
            if not (has_ended := failures >= _TRIES and flight.abandon()):
                return
        self._backoff.forget(flight.run)
        if has_ended:
            del self._flights[flight.run]
