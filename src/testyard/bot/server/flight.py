"""The runs that are under way: pipelines', and the samples of bisections."""

import time
from collections.abc import Mapping

from testyard.bot.outcome import conclude, tell_progress
from testyard.bot.pipeline import Pipeline
from testyard.bot.prepare import refuse
from testyard.bot.served import Served
from testyard.core.engine.lease import Lease
from testyard.core.engine.progress import progress_of
from testyard.core.engine.reconciler import Reconciler
from testyard.core.executors.protocol import Executor
from testyard.core.model.results import Report
from testyard.core.model.run import AttemptState
from testyard.core.store.disk import full_disk_as_outage
from testyard.core.store.results import load_report
from testyard.core.store.runs import Runs

# Seconds between edits of the comment: after a stage or a failure has changed it, and otherwise.
_SOONEST, _LATEST = 5, 300
_NEWS_KEPT = 10


class RunFlight:
    def __init__(self, served: Served, run: int, executors: Mapping[str, Executor]) -> None:
        self.served = served
        self.run = run
        self._reconciler: Reconciler | None = None
        self._executors = executors
        self._run = Runs(served.database).get(run)
        self._lease = Lease(Runs(served.database), run)
        self.plan = self._run.plan

    def pools_held(self) -> list[str]:
        """One name for each job that is launched."""
        if self._reconciler:
            shards = self._reconciler.state.shards.values()
            return [one.stage.pool.name for one in shards if one.is_launched]
        pools = {stage.name: stage.pool.name for stage in self.plan.stages}
        attempts = Runs(self.served.database).attempts(self._run.id)
        return [pools[one.stage] for one in attempts if one.state is AttemptState.LAUNCHED]

    def tick(self) -> bool:
        """True once the run has ended. After an error, the next tick starts from the store."""
        try:
            with full_disk_as_outage():
                return self._tick()
        except BaseException:
            self._reconciler = None
            raise

    def _tick(self) -> bool:
        served, run = self.served, self._run
        is_owner = self._lease.hold()
        report = None if is_owner and self._reconciler else load_report(served.database, run.id)
        if not (report or is_owner):
            self._reconciler = None
            return False
        if not report:
            self._reconciler = self._reconciler or Reconciler(
                served.database, run, self._executors, served.policy.secrets
            )
            if not self._reconciler.tick():
                self._tell(self._reconciler)
                return False
            report = self._reconciler.finish(resumable=False)
        self._lease.release()
        self._conclude(report)
        return True

    def _tell(self, reconciler: Reconciler) -> None:
        pass

    def _conclude(self, report: Report) -> None:
        self.served.has_results.set()

    def abandon(self) -> bool:
        """After many errors. False if it must be tried on, since nobody else would end it."""
        return False


class Flight(RunFlight):
    def __init__(
        self, served: Served, pipeline: Pipeline, executors: Mapping[str, Executor]
    ) -> None:
        assert pipeline.run
        super().__init__(served, pipeline.run, executors)
        self.pipeline = pipeline
        self._news: list[str] = []
        self._shown: object = None
        self._looked = self._told = -float("inf")

    def _conclude(self, report: Report) -> None:
        conclude(self.served, self.pipeline, self.plan, report)

    def abandon(self) -> bool:
        refuse(self.served, self.pipeline, "the server lost track of its run; its log says why")
        return True

    def _tell(self, reconciler: Reconciler) -> None:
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
            tell_progress(self.served, self.pipeline, self.plan, report, progress, self._news)
            self._shown, self._told = shown, now
