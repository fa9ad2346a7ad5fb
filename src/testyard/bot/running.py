"""Ticks the runs that are under way, reports their progress, and ends their pipelines.

These are the runs of pipelines and the samples of bisections, of all repositories, on one set of
executors. Each has an owner from the engine, as under a command. When a pipeline's run ends, its
`Conclusion` is stored, and the gate and the comment are updated in the same transaction.
"""

import logging
import threading
import time
from collections.abc import Sequence

from msgspec import structs
from sqlalchemy import Connection

from testyard.bot.actions import record, refresh_statuses, say, title_of
from testyard.bot.comment import CommentData, pipeline_comment, tally
from testyard.bot.context import RepoContext
from testyard.bot.gate import (
    OpenFault,
    failures_in,
    lifted_by,
    open_faults,
    rerun_command,
    skips_a_failure,
)
from testyard.bot.loops import Backoff
from testyard.bot.lost import accepted_in, faults_of, losses_of
from testyard.bot.pipeline import Conclusion, Phase, Pipeline, PipelineEnding
from testyard.bot.prepare import refuse
from testyard.bot.store import pipelines
from testyard.bot.triage import FailureGroup, triage
from testyard.core.engine.owner import RunOwner
from testyard.core.engine.progress import progress_of
from testyard.core.engine.reconciler import Reconciler, Slots
from testyard.core.executors import Executors
from testyard.core.model.plan import Plan
from testyard.core.model.results import Report, Verdict
from testyard.core.model.run import Progress, Purpose, Run
from testyard.core.model.units import count, some_of
from testyard.core.store.accounts import load_units
from testyard.core.store.branches import earlier_runs
from testyard.core.store.database import Database, StoreError, full_disk_as_outage
from testyard.core.store.runs import Runs
from testyard.slowdowns.comparison import BaseRuns
from testyard.slowdowns.model import Shift
from testyard.slowdowns.queries import stage_runs
from testyard.slowdowns.store import samples_under_way

_TICK, _IDLE = 0.1, 60
_TRIES_TO_CANCEL, _TRIES = 4, 8
# Seconds between edits of the comment: after a stage or a failure has changed it, and otherwise.
_SOONEST, _LATEST = 5, 300
_NEWS_KEPT = 10
_ENDINGS = {Verdict.PASSED: PipelineEnding.PASSED, Verdict.FAILED: PipelineEnding.FAILED}
_log = logging.getLogger(__name__)


class _ActiveRun:
    """A run under way, and who waits for it: its pipeline, or else a bisection."""

    def __init__(self, repo: RepoContext, owner: RunOwner, pipeline: Pipeline | None) -> None:
        self.repo, self.owner, self.pipeline = repo, owner, pipeline
        self.plan = owner.run.plan
        self._news: list[str] = []
        self._shown: object = None
        self._looked = self._told = -float("inf")

    @full_disk_as_outage()
    def tick(self) -> bool:
        """True once the run has ended."""
        if report := self.owner.tick():
            self.owner.release()
            if self.pipeline:
                _end_pipeline(self.repo, self.pipeline, self.owner.run, report)
            else:
                self.repo.has_results.set()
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
        shown = (
            [(one.state, one.failed) for one in progress.shards],
            waits,
            progress.pauses,
            self._news,
        )
        self._looked = now
        if shown != self._shown or now - self._told > _LATEST:
            self._report_progress(pipeline, reconciler.state.report(), progress)
            self._shown, self._told = shown, now

    def _report_progress(self, pipeline: Pipeline, report: Report, progress: Progress) -> None:
        repo, plan = self.repo, self.plan
        # Stored at once, so that they hold the gate even if the run never ends.
        so_far = Conclusion(faults=tuple(one for one in failures_in(plan, report) if one.tests))
        with repo.write() as connection:
            if pipelines.get(connection, pipeline.id).conclusion != so_far:
                now = pipelines.change(connection, pipeline.id, conclusion=so_far)
                refresh_statuses(connection, repo, now)
        if pull := pipeline.spec.pull:
            groups, page = _failure_groups(repo, self.owner.run, report), repo.page_of(pipeline.run)
            with repo.database.read() as connection:
                report = structs.replace(report, units=load_units(connection, self.owner.run.id))
            data = CommentData(pipeline, plan, report, groups, progress, self._news, page=page)
            text = pipeline_comment(data)
            with repo.write() as connection:
                say(connection, repo, pull, f"pipeline {pipeline.id}", text, can_wait=True)


class RunTicker:
    def __init__(
        self, database: Database, repos: Sequence[RepoContext], executors: Executors
    ) -> None:
        self.has_runs = threading.Event()
        self._database = database
        self._repos = {repo.key: repo for repo in repos}
        self._executors = executors
        self._slots = Slots(database, repos[0].server.pools.values())
        self._active: dict[int, _ActiveRun] = {}  # by run
        self._backoff = Backoff("a run")

    def step(self) -> float:
        began, older = time.monotonic(), list(self._active.values())
        fresh = self._take_up()
        self._slots.recount(p for one in self._active.values() for p in one.owner.pools_held())
        # A new run need not wait for a whole round, unless it could take an older one's slot.
        places = ((s, pool) for one in fresh for s in one.plan.stages for pool in s.pools)
        may_compete = any(pool.max_parallel or stage.devices for stage, pool in places)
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
            samples = samples_under_way(connection)
        wanted: list[tuple[str, int, Pipeline | None]] = [
            *((one.repository, one.run, one) for one in found if one.run),
            *((repository, run, None) for run, repository in samples.items()),
        ]
        fresh = {
            run: _ActiveRun(repo, self._owner_of(repo, run), pipeline)
            for repository, run, pipeline in wanted
            if run not in self._active and (repo := self._repos.get(repository))
        }
        self._active |= fresh
        return list(fresh.values())

    def _owner_of(self, repo: RepoContext, run_id: int) -> RunOwner:
        run, secrets = Runs(self._database).get(run_id), repo.policy.secrets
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
            refuse(active.repo, active.pipeline, why)
            has_ended = True
        self._backoff.forget(run)
        if has_ended:
            del self._active[run]


def _end_pipeline(repo: RepoContext, pipeline: Pipeline, stored: Run, report: Report) -> None:
    spec, run, plan = pipeline.spec, pipeline.run, stored.plan
    groups = _failure_groups(repo, stored, report) if spec.pull else []
    moved = _shifts(repo, pipeline, plan, report) if spec.pull else []
    losses, uncompared = losses_of(repo, pipeline, plan, report)
    conclusion = Conclusion(
        *_ending(pipeline, plan, report),
        faults=(*failures_in(plan, report), *faults_of(spec, losses)),
        accepted=accepted_in(spec, losses),
    )
    with repo.write() as connection:
        faults = open_faults(spec, pipelines.around(connection, repo.key, spec.head))
        lifts = tuple(lifted_by(pipeline, plan, report, faults))
        conclusion = structs.replace(conclusion, lifts=lifts)
        # Read again, since a command may have stopped it this very moment.
        now = pipelines.change(connection, pipeline.id, phase=Phase.ENDED, conclusion=conclusion)
        if spec.selection.accept_lost:
            _record_acceptance(connection, repo, now, faults)
        gate = refresh_statuses(connection, repo, now)
        if spec.pull:
            faults = open_faults(spec, pipelines.around(connection, repo.key, spec.head))
            data = CommentData(
                now,
                plan,
                report,
                groups,
                shifts=moved,
                page=repo.page_of(run),
                losses=losses,
                uncompared=uncompared,
                faults=faults,
                command=rerun_command(faults, now),
                excuse=rerun_command(faults, now, True) if skips_a_failure(report, faults) else "",
                held=gate.text if gate and not gate.ground and gate.run != run else "",
            )
            say(connection, repo, spec.pull, f"pipeline {now.id}", pipeline_comment(data))
    if spec.purpose is Purpose.BRANCH or conclusion.faults:
        repo.has_results.set()
    if not (spec.pull and gate and gate.run == run):
        _log.info("%s: %s", title_of(repo, spec), conclusion.text)


def _record_acceptance(
    connection: Connection, repo: RepoContext, pipeline: Pipeline, before: Sequence[OpenFault]
) -> None:
    """A stage that is gone is in no run, so only its old fault names its tests."""
    spec, conclusion = pipeline.spec, pipeline.conclusion
    lifted = [one for one in before if (one.pipeline.id, one.fault.stage) in conclusion.lifts]
    lost = {one.fault.stage: one.fault.tests for one in lifted if one.fault.is_loss}
    number = sum(map(len, (lost | conclusion.accepted).values()))
    text = f"{spec.writer} accepted the loss of {count(number, 'test')} that the base runs"
    if spec.may_override and (runs := {s.pipeline.run for s in lifted if not s.fault.is_loss}):
        text += f", and any skip of what failed in run {', '.join(sorted(map(str, runs)))}"
    record(connection, repo, spec, "accepted", text, run=pipeline.run, ground="approval")


def _ending(pipeline: Pipeline, plan: Plan, report: Report) -> tuple[PipelineEnding, str]:
    verdict, run = report.verdict, pipeline.run
    if pipeline.is_full and plan.was_partial(report):  # only its jobs could tell
        return PipelineEnding.ERROR, f"Run {run} is partial, so it cannot pass the gate"
    how = "is incomplete" if verdict is Verdict.INCOMPLETE else verdict
    text = f"Run {run} {how}: {tally(report.tests)}"
    if missed := some_of((one.file for one in report.misses), 1):
        text += f". Reuse would have missed {missed}"
    return _ENDINGS.get(verdict, PipelineEnding.ERROR), text


def _shifts(repo: RepoContext, pipeline: Pipeline, plan: Plan, report: Report) -> list[Shift]:
    with repo.database.read() as connection:
        of_base = stage_runs(connection, repo.key, branch=pipeline.spec.branch)
        return BaseRuns(connection, repo.key, of_base, plan).shifts(report.tests)


def _failure_groups(repo: RepoContext, run: Run, report: Report) -> list[FailureGroup]:
    if not any(one.outcome.is_failure for one in report.tests):
        return []
    with repo.database.read() as connection:
        of_base = earlier_runs(connection, repo.mirror.path, run.provenance, time.time())
        return triage(connection, of_base, report.tests)
