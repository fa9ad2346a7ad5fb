"""Ticks the runs that are under way: those of pipelines, and the samples of bisections.

All repositories share one set of executors. Each run has an owner from the engine, as under a
command, and a pipeline's comment follows its run.
"""

import threading
import time
from collections.abc import Mapping, Sequence

from testyard.bot.outcome import conclude, tell_progress
from testyard.bot.pipeline import Pipeline
from testyard.bot.prepare import refuse
from testyard.bot.served import Served
from testyard.bot.server.loops import Backoff
from testyard.bot.store import pipelines
from testyard.core.engine.owner import RunOwner
from testyard.core.engine.reconciler import Reconciler, Slots
from testyard.core.engine.state import progress_of
from testyard.core.executors.base import Executor
from testyard.core.store.database import Database, StoreError
from testyard.core.store.disk import full_disk_as_outage
from testyard.core.store.runs import Runs
from testyard.slowdowns import bisection_store

_TICK, _IDLE = 0.1, 60
_TRIES_TO_CANCEL, _TRIES = 4, 8
# Seconds between edits of the comment: after a stage or a failure has changed it, and otherwise.
_SOONEST, _LATEST = 5, 300
_NEWS_KEPT = 10


class _ActiveRun:
    """A run under way, and who waits for it: its pipeline, or else a bisection."""

    def __init__(self, served: Served, owner: RunOwner, pipeline: Pipeline | None) -> None:
        self.served, self.owner, self.pipeline = served, owner, pipeline
        self.plan = owner.run.plan
        self._news: list[str] = []
        self._shown: object = None
        self._looked = self._told = -float("inf")

    @full_disk_as_outage()
    def tick(self) -> bool:
        """True once the run has ended."""
        if report := self.owner.tick():
            self.owner.reconciler = None  # so that after an error below, the stored report is read
            self.owner.release()
            if self.pipeline:
                conclude(self.served, self.pipeline, self.plan, report)
            else:
                self.served.has_results.set()
        elif self.pipeline and self.owner.reconciler:
            self._update_comment(self.pipeline, self.owner.reconciler)
        return report is not None

    def _update_comment(self, pipeline: Pipeline, reconciler: Reconciler) -> None:
        now = time.monotonic()
        if now - self._looked < _SOONEST or reconciler.state.cancelled:
            return
        progress = progress_of(reconciler.state, reconciler.news)
        self._news = [*self._news, *progress.news][-_NEWS_KEPT:]
        waits = {one.activity for one in progress.shards if one.state == "waiting"}
        shown = ([(one.state, one.failed) for one in progress.shards], waits, self._news)
        self._looked = now
        if shown != self._shown or now - self._told > _LATEST:
            report = reconciler.state.report()
            tell_progress(self.served, pipeline, self.plan, report, progress, self._news)
            self._shown, self._told = shown, now


class Runner:
    def __init__(
        self, database: Database, repositories: Sequence[Served], executors: Mapping[str, Executor]
    ) -> None:
        self.has_runs = threading.Event()
        self._database = database
        self._served = {served.key: served for served in repositories}
        self._executors = executors
        self._slots = Slots()
        self._active: dict[int, _ActiveRun] = {}  # by run
        self._backoff = Backoff("a run")

    def step(self) -> float:
        began, older = time.monotonic(), list(self._active.values())
        fresh = self._take_up()
        self._slots.recount(p for one in self._active.values() for p in one.owner.pools_held())
        # A new run need not wait for a whole round, unless it could take an older one's slot.
        may_compete = any(s.pool.max_parallel or s.devices for f in fresh for s in f.plan.stages)
        for active in [*older, *fresh] if may_compete else [*fresh, *older]:
            if self._backoff.is_due(active.owner.run.id):
                self._tick(active)
        # Most of the time is left to the other threads, however many runs there are.
        return min(max(_TICK, 2 * (time.monotonic() - began)), 2) if self._active else _IDLE

    def _take_up(self) -> list[_ActiveRun]:
        known = {one.pipeline.id for one in self._active.values() if one.pipeline}
        with self._database.read() as connection:
            new = [one for one in pipelines.running(connection) if one not in known]
            found = [pipelines.get(connection, one) for one in new]
            samples = bisection_store.samples_under_way(connection)
        wanted: list[tuple[str, int, Pipeline | None]] = [
            *((one.repository, one.run, one) for one in found if one.run),
            *((repository, run, None) for run, repository in samples.items()),
        ]
        fresh = {
            run: _ActiveRun(served, self._owner_of(served, run), pipeline)
            for repository, run, pipeline in wanted
            if run not in self._active and (served := self._served.get(repository))
        }
        self._active |= fresh
        return list(fresh.values())

    def _owner_of(self, served: Served, run_id: int) -> RunOwner:
        run, secrets = Runs(self._database).get(run_id), served.policy.secrets
        return RunOwner(self._database, run, self._executors, self._slots, secrets, resumable=False)

    def _tick(self, active: _ActiveRun) -> None:
        run = active.owner.run.id
        try:
            has_ended = active.tick()
        except StoreError:
            raise
        except Exception as error:
            failures = self._backoff.failed(run, error)
            if failures == _TRIES_TO_CANCEL:
                Runs(self._database).request_cancel(run)
            # A sample is tried on and on, since nobody else would end it.
            if failures < _TRIES or not active.pipeline:
                return
            why = "the server lost track of its run; its log says why"
            refuse(active.served, active.pipeline, why)
            has_ended = True
        self._backoff.forget(run)
        if has_ended:
            del self._active[run]
