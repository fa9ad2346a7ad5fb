"""Reads the stored state, looks at the world, and takes the next step.

It may be killed at any point. An attempt is stored before it is launched, and a job claims its
folder atomically, so nothing is lost and nothing runs twice.
"""

from collections.abc import Mapping

from msgspec import structs

from testyard.engine.jobs import Setting, folder_name, write_job
from testyard.engine.state import RunState, ShardState
from testyard.executors.protocol import Executor, Status, Waiting
from testyard.model.run import Attempt, AttemptState, Run
from testyard.store.database import Database
from testyard.store.runs import Runs
from testyard.worker.folder import AttemptFolder


class Reconciler:
    """For the holder of the run's lease."""

    def __init__(self, database: Database, run: Run, executors: Mapping[str, Executor]) -> None:
        self._database = database
        self._runs = Runs(database)
        self._run = run
        self._executors = executors
        self._setting = Setting(run.root, run.python, run.seed)
        self.state = RunState(run, self._runs.attempts(run.id), cancelled=False)
        self.news: list[str] = []

    def tick(self) -> bool:
        """True once nothing runs and nothing is left to launch."""
        state = self.state
        state.cancelled = state.cancelled or self._runs.is_cancel_requested(self._run.id)
        self._observe()
        stops = state.stage_stops()
        for shard in state.shards.values():
            if shard.active and shard.stage.name in stops:
                self._cancel(shard, shard.active)
        for name, shards in state.by_stage.items():
            if name not in stops:
                self._advance(shards, stops)
        return state.is_finished(stops)

    def _executor(self, shard: ShardState) -> Executor:
        return self._executors[shard.stage.pool.executor]

    def _observe(self) -> None:
        for name, executor in self._executors.items():
            launched = [
                shard
                for shard in self.state.shards.values()
                if shard.stage.pool.executor == name
                if shard.active and shard.active.state is AttemptState.LAUNCHED
            ]
            statuses = executor.poll([shard.attempts[-1] for shard in launched])
            for shard, status in zip(launched, statuses, strict=True):
                shard.ledger.read()  # after the poll, so that an ended job's events are all there
                shard.is_running = status.state == "running"
                shard.waiting = status.reason if status.state == "queued" else ""
                if status.state == "gone":
                    self._close(shard, status)

    def _close(self, shard: ShardState, status: Status) -> None:
        attempt, ledger = shard.attempts[-1], shard.ledger
        state, reason = AttemptState.FINISHED, ""
        if not ledger.ended and AttemptFolder(attempt.folder).cancel.exists():
            state = AttemptState.CANCELLED
        elif not ledger.ended:
            state, reason = AttemptState.LOST, ledger.fault or status.reason
            if ledger.running:
                reason += f", during {ledger.running}"
            self.news.append(f"{shard.shard.name} lost an attempt: {reason}")
        shard.attempts[-1] = ledger.describe(structs.replace(attempt, state=state, reason=reason))
        self._runs.update_attempt(shard.attempts[-1], ledger.packages)

    def _cancel(self, shard: ShardState, attempt: Attempt) -> None:
        folder = AttemptFolder(attempt.folder)
        if not folder.cancel.exists():
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.cancel.touch()  # a job that begins after this ends at once
        if attempt.state is AttemptState.LAUNCHED:
            self._executor(shard).cancel(attempt)
        elif (found := self._executor(shard).find(attempt)) is None:
            self._close(shard, Status("gone"))
        else:
            self._record_launch(shard, found)

    def _advance(self, shards: list[ShardState], stops: dict[str, str]) -> None:
        idle = [one for one in shards if not one.is_over and not _is_launched(one)]
        awaited = idle and self.state.awaited(idle[0].stage, stops)
        for shard in sorted(idle, key=lambda one: -one.shard.seconds):
            if awaited:
                shard.waiting = f"for {awaited}"
            elif shard.active or self._has_room(shard):
                self._launch(shard)
            else:
                shard.waiting = "for a free slot"

    def _has_room(self, shard: ShardState) -> bool:
        active = [one for one in self.state.shards.values() if one.active]
        return len(active) < (self._run.plan.request.slots or 1)

    def _launch(self, shard: ShardState) -> None:
        executor = self._executor(shard)
        found = executor.find(shard.active) if shard.active else None
        attempt = shard.active or self._store_attempt(shard)
        if found is None:
            if not AttemptFolder(attempt.folder).job.exists():
                write_job(attempt.folder, self._setting, shard.stage, shard.shard, shard.ledger)
            found = executor.launch(attempt, shard.stage)
        self._record_launch(shard, found)

    def _store_attempt(self, shard: ShardState) -> Attempt:
        number = len(shard.attempts) + 1
        # With the seed, a folder left by a deleted database is never mistaken for this run's.
        run_folder = self._database.home / "runs" / f"{self._run.id}-{self._run.seed:x}"
        attempt = Attempt(
            run=self._run.id,
            stage=shard.stage.name,
            shard=shard.shard.name,
            number=number,
            folder=run_folder / f"{folder_name(shard.shard.name)}.{number}",
            hardware=shard.stage.hardware,
        )
        self._runs.add_attempt(attempt)
        shard.add(attempt)
        return attempt

    def _record_launch(self, shard: ShardState, handle: str | Waiting) -> None:
        if isinstance(handle, Waiting):
            shard.waiting = handle.reason
            return
        attempt = structs.replace(shard.attempts[-1], state=AttemptState.LAUNCHED, handle=handle)
        shard.attempts[-1], shard.waiting = attempt, ""
        self._runs.update_attempt(attempt)


def _is_launched(shard: ShardState) -> bool:
    return shard.active is not None and shard.active.state is AttemptState.LAUNCHED
