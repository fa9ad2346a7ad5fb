"""Where a run stands: its stored attempts, their events, and what follows from both.

The reconciler keeps one `RunState` up to date and acts on it. `show` and the dashboard build one
only to read it. Its report comes from the verdict.
"""

import graphlib
import itertools
import time
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from msgspec import structs

from testyard.core.engine.asides import with_asides
from testyard.core.engine.events import EventsByShard, ShardEvents
from testyard.core.engine.halting import halts_by_itself, why_halted, with_halt
from testyard.core.engine.liveness import is_driven, job_state
from testyard.core.engine.verdict import Stop, by_stage, judge, judge_stage, shard_results
from testyard.core.executors import gpus_held, on_pool
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, Shard, StagePlan
from testyard.core.model.results import Remark, RemarkKind, Report, Severity, StageStatus, Verdict
from testyard.core.model.run import (
    Attempt,
    AttemptState,
    Pause,
    Run,
    folder_name,
)
from testyard.core.model.stage import Pool
from testyard.core.store.accounts import load_units
from testyard.core.store.artifacts import Artifacts
from testyard.core.store.database import Database
from testyard.core.store.results import load_report
from testyard.core.store.runs import Runs

MAX_LOSSES = 3  # the first attempt and two more
_HALT_GRACE = 2  # seconds for a test that runs beside the one which stopped its shard
CANCELLED = "the run was cancelled"


def silence_of(pool: str) -> str:
    """As the reason for a move."""
    return f"{pool} did not answer"


def pause_of(pool: str) -> str:
    """As the reason for a move."""
    return f"{pool} was paused"


class ShardState:
    def __init__(self, stage: StagePlan, shard: Shard) -> None:
        self.stage = stage
        self.shard = shard
        self.pool = stage.pool  # of its latest attempt
        self.entries_by_step = Counter(share.step for share in shard.entries)
        self.attempts: list[Attempt] = []
        self.events = ShardEvents(stage.name)
        self.waiting = ""  # why it is not running yet
        self.suspects: tuple[str, ...] = ()  # its tests that failed last time
        self.done_before = 0  # tests with a result when its latest attempt began
        self.is_running = False
        self.is_unreachable = False  # It waits for a pool that does not answer.
        self.has_told_of_hold = False
        self.gone_since: float | None = None  # while its last events are awaited
        self.halted_at: float | None = None
        self._has_failed: bool | None = None

    def add(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self.pool, self.is_unreachable = self.stage.pool_named(attempt.pool), False
        self.done_before = len(self.events.tries)
        self.events.open(attempt.folder, attempt.events_end)

    def close(self, attempt: Attempt) -> None:
        self.attempts[-1], self.is_running, self.gone_since = attempt, False, None
        if attempt.state in (AttemptState.LOST, AttemptState.MOVED):
            self.events.lose()

    @property
    def is_away(self) -> bool:
        return self.pool is not self.stage.pool

    @property
    def is_leaving(self) -> bool:
        return bool(self.active and self.active.next_pool)

    @property
    def has_run_away(self) -> bool:
        """Whether any of its results may be from a fallback."""
        return any(
            one.began and one.pool not in ("", self.stage.pool.name) for one in self.attempts
        )

    def placed(self) -> tuple[StagePlan, Shard]:
        """The two as the pool of its latest attempt runs them."""
        if not self.is_away:
            return self.stage, self.shard
        stage = on_pool(self.stage, self.pool)
        return stage, next(one for one in stage.shards if one.name == self.shard.name)

    def moves(self) -> dict[int, str]:
        """By the number of each attempt that was made on another pool than the one before."""
        if not self.stage.fallbacks:
            return {}
        found, first = {}, self.stage.pools[0].name
        for before, one in itertools.pairwise([None, *self.attempts]):
            if one and one.pool != (left := before.pool if before else first) and not one.is_reused:
                was_moved = before and before.state is AttemptState.MOVED
                why = before.reason if before and was_moved else silence_of(left)
                found[one.number] = f"{self.shard.name} moved from {left} to {one.pool}: {why}"
        return found

    @property
    def last_state(self) -> AttemptState | None:
        return self.attempts[-1].state if self.attempts else None

    @property
    def is_launched(self) -> bool:
        return self.last_state is AttemptState.LAUNCHED

    @property
    def active(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].is_active else None

    @property
    def losses(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.state is AttemptState.LOST]

    @property
    def departures(self) -> list[Attempt]:
        """Without those for a pause, which says nothing against a pool once it is over."""
        moved = (one for one in self.attempts if one.state is AttemptState.MOVED)
        return [one for one in moved if one.reason != pause_of(one.pool)]

    @property
    def is_over(self) -> bool:
        """It has finished, or has had all its attempts."""
        is_final = self.last_state in (AttemptState.FINISHED, AttemptState.REFUSED)
        return is_final or len(self.losses) >= MAX_LOSSES

    def spans(self) -> list[tuple[Attempt, float, float]]:
        """From when until when each attempt that has begun is known to have held its GPUs."""
        known = (self.events.describe(one) if one is self.active else one for one in self.attempts)
        return [(one, one.began, one.ended) for one in known if one.began and one.ended]

    @property
    def has_failed(self) -> bool:
        """For good: until the shard is over, a retry may lift the failure."""
        if self._has_failed is None and self.is_over:
            results = shard_results(self.stage, self.shard, self.events, "")
            self._has_failed = any(result.outcome.is_failure for result in results)
        return bool(self._has_failed)


class RunState:
    def __init__(self, run: Run, attempts: list[Attempt]) -> None:
        self.run = run
        self.cancelled = False
        self.is_stalled = False  # to a reader: no process drives the run
        self.pauses: Mapping[str, Pause] = {}  # by pool
        stages = {stage.name: stage for stage in run.plan.stages}
        self.by_stage = {
            name: [ShardState(stage, shard) for shard in stage.shards]
            for name, stage in stages.items()
        }
        self.shards = {one.shard.name: one for group in self.by_stage.values() for one in group}
        self.shard_events = {name: one.events for name, one in self.shards.items()}
        self.catch_up(attempts)
        graph = {name: stage.needs for name, stage in stages.items()}
        self._ordered = [stages[name] for name in graphlib.TopologicalSorter(graph).static_order()]
        self._verdicts: dict[str, Verdict] = {}

    def catch_up(self, attempts: list[Attempt]) -> None:
        """Take in the stored attempts, and the events that have come since the last call."""
        for attempt in attempts:
            shard = self.shards[attempt.shard]
            if attempt.number > len(shard.attempts):
                shard.add(attempt)
            if attempt.number == len(shard.attempts):
                shard.events.read()
                shard.close(attempt)

    def _verdict(self, stage: StagePlan) -> Verdict | None:
        """None while any of its shards could still run."""
        if stage.name not in self._verdicts and all(s.is_over for s in self.by_stage[stage.name]):
            judged = judge_stage(self.run.plan, stage, self.shard_events, {})
            self._verdicts[stage.name] = judged.verdict
        return self._verdicts.get(stage.name)

    def stage_stops(self) -> dict[str, str]:
        """For each stage that must not run, or not go on: why."""
        if all(one.is_over for one in self.shards.values()):
            return {}
        plan = self.run.plan
        verdicts = {stage.name: self._verdict(stage) for stage in plan.stages}
        failed = [
            stage.name
            for stage in plan.stages
            if plan.fail_fast and not stage.config.allow_failure
            if not all(s.events.is_unresolved for s in self.by_stage[stage.name])
            if verdicts[stage.name] is Verdict.FAILED
            or (not verdicts[stage.name] and any(s.has_failed for s in self.by_stage[stage.name]))
        ]
        stops: dict[str, str] = {}
        halted = why_halted(plan, self.shard_events)
        for stage in self._ordered:
            unmet = [n for n in stage.needs if n in stops or verdicts[n] not in (None, "passed")]
            if verdicts[stage.name]:
                continue
            if self.cancelled:
                stops[stage.name] = CANCELLED
            elif halted:
                stops[stage.name] = halted
            elif unmet:
                stops[stage.name] = f"it needs {unmet[0]}, which did not pass"
            elif failed and stage.name not in failed:
                stops[stage.name] = f"{failed[0]} failed first (see --disable-fail-fast)"
        return stops

    def is_spared(self, shard: ShardState) -> bool:
        """Its stage must stop, but the user is debugging in it, or it is ending by itself."""
        events = shard.events
        if self.cancelled or not shard.is_launched:
            return False
        if events.asides.debuggers:
            return True
        if not halts_by_itself(self.run.plan, shard.stage, events):
            return False
        shard.halted_at = shard.halted_at or time.monotonic()
        is_overdue = time.monotonic() - shard.halted_at > _HALT_GRACE
        return not is_overdue or events.busy_slots <= events.asides.quitters

    def awaited(self, stage: StagePlan, stops: dict[str, str]) -> str | None:
        """A stage that this one must still wait for."""
        for name in (*stage.needs, *stage.after):
            shards = self.by_stage[name]
            if any(one.active or not (one.is_over or name in stops) for one in shards):
                return name
        return None

    def open_pools(self, stage: StagePlan) -> list[Pool]:
        """Those on which its jobs may begin now, from the first choice on."""
        return [pool for pool in stage.pools if pool.name not in self.pauses]

    def holding_pauses(self, stage: StagePlan) -> list[Pause]:
        """The pauses of its pools, if they leave it none."""
        return [] if self.open_pools(stage) else [self.pauses[pool.name] for pool in stage.pools]

    def infer_waits(self, pauses: Mapping[str, Pause], is_stalled: bool) -> None:
        """For a reader, who has the attempts and their events, and cannot ask the executors."""
        self.pauses, self.is_stalled = {} if is_stalled else pauses, is_stalled
        for shard in self.shards.values():
            is_alive = shard.active and job_state(shard.active, is_stalled) == "running"
            is_through = is_stalled and shard.events.ended and not shard.events.holding
            shard.is_running = bool(is_alive and shard.events.began and not is_through)
            if is_stalled:
                shard.waiting = "for the run to be resumed"
            elif shard.active:
                shard.waiting = "in the queue"
            elif awaited := self.awaited(shard.stage, {}):
                shard.waiting = f"for {awaited}"
            else:
                shard.waiting = wait_for_resume(self.holding_pauses(shard.stage)) or "for a slot"

    @property
    def launched(self) -> list[ShardState]:
        return [one for one in self.shards.values() if one.is_launched]

    def is_finished(self, stops: dict[str, str]) -> bool:
        shards = self.shards.values()
        return all(not s.active and (s.is_over or s.stage.name in stops) for s in shards)

    def seconds_alive(self) -> float:
        """From the run's start to the last launch or sign of life of any of its jobs."""
        signs = [end for shard in self.shards.values() for *_, end in shard.spans()]
        signs += (one.stored or 0 for shard in self.shards.values() for one in shard.attempts)
        return max(0, max(signs, default=0) - self.run.created)

    def report_so_far(self) -> Report:
        """For a reader, after `infer_waits`. The clock of a stalled run stops with its jobs."""
        report, stops = self.report(), self.stage_stops()
        reports = cache(lambda: by_stage(self.run.plan, report))

        def status(name: str, shards: list[ShardState]) -> StageStatus:
            held = sum(
                gpus_held(one.stage, attempt.shard, attempt.pool) * max(0, ended - began)
                for one in shards
                for attempt, began, ended in one.spans()
            )
            if any(one.is_running for one in shards):
                return StageStatus(name, "running", held)
            # The job of a stalled run may have ended without anyone noting it.
            if all(s.is_over or s.events.ended or (name in stops and not s.active) for s in shards):
                return StageStatus(name, reports()[name].state, held)
            return StageStatus(name, "stalled" if self.is_stalled else "waiting", held)

        return structs.replace(
            report,
            verdict=Verdict.INCOMPLETE,
            finished=False,
            stalled=self.is_stalled,
            seconds=self.seconds_alive() if self.is_stalled else time.time() - self.run.created,
            stages=tuple(itertools.starmap(status, sorted(self.by_stage.items()))),
        )

    def report(self, remarks: tuple[Remark, ...] = ()) -> Report:
        stage_stops = self.stage_stops()
        stops, notes = {}, list(remarks)
        for name, one in self.shards.items():
            stage = one.stage.name
            for lost in one.losses:
                message = f"attempt {lost.number} of {name} was lost: {lost.reason}"
                notes.append(Remark(Severity.NOTE, message, stage, kind=RemarkKind.LOST_ATTEMPT))
            notes += (Remark(Severity.NOTE, move, stage) for move in one.moves().values())
            if one.last_state is AttemptState.REFUSED:
                stops[name] = Stop("its job was refused")
                notes.append(Remark(Severity.MISUSE, one.attempts[-1].reason, stage))
            elif len(one.losses) >= MAX_LOSSES:
                message = f"{name} lost all {MAX_LOSSES} attempts to the infrastructure"
                stops[name] = Stop(message, RemarkKind.OUT_OF_ATTEMPTS)
            elif not one.events.ended:
                stops[name] = Stop(stage_stops.get(stage, "the run has not ended"))
            has_suite = any(step.reports_tests for step in one.stage.steps)
            is_again = any(a.began or a.state is not AttemptState.MOVED for a in one.attempts[:-1])
            may_lack = one.stage.config.artifacts and any(a.began for a in one.attempts[:-1])
            if is_again and has_suite and (one.events.artifacts or may_lack) and self.run.snapshot:
                message = f"the artifacts of {name} are those of its last attempt alone"
                notes.append(Remark(Severity.NOTE, message, stage))
            if one.events.ended and one.events.fault:
                notes.append(Remark(Severity.NOTE, one.events.fault, stage))
        report = judge(self.run.plan, self.shard_events, stops, self.cancelled)
        report = for_whole_run(self.run.plan, report, self.shard_events, self.run.seed)
        return structs.replace(report, run=self.run.id, remarks=(*report.remarks, *notes))


def wait_for_resume(pauses: list[Pause]) -> str:
    return f"while {'; '.join(map(str, pauses))}" if pauses else ""


def for_whole_run(plan: Plan, report: Report, shard_events: EventsByShard, seed: int) -> Report:
    """Adds what a single pytest would have said of its session."""
    asides = {one.name: [shard_events[s.name].asides for s in one.shards] for one in plan.stages}
    report = with_halt(plan, structs.replace(report, seed=seed), shard_events)
    return with_asides(plan, report, asides)


def report_of(database: Database, run: Run) -> Report:
    """The stored report, or else how things stand. Changes nothing."""
    if stored := load_report(database, run.id):
        return stored
    runs = Runs(database)
    state = RunState(run, runs.attempts(run.id))
    state.infer_waits({}, is_stalled=not is_driven(run.created, *runs.holder(run.id)))
    with database.read() as connection:
        return structs.replace(state.report_so_far(), units=load_units(connection, run.id))


def export_artifacts(database: Database, run: Run, folder: Path) -> int:
    store = Artifacts(database.home)
    shard_events = RunState(run, Runs(database).attempts(run.id)).shard_events
    found = [(name, one) for name in shard_events for one in shard_events[name].made]
    kept = [(name, one) for name, one in found if store.has(one.digest)]
    try:
        for name, one in kept:
            store.copy(one.digest, one.executable, folder / folder_name(name) / one.path)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    return len(kept)
