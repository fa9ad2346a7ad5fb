"""Takes a run's next step: reads the stored state, polls the jobs, and cancels or launches.

The run's owner ticks it. `state.py` says where the run stands, `jobs.py` makes each job, and an
executor launches it. When nothing is left to run, the verdict is made and stored.

It may be killed at any point. An attempt is stored before it is launched, and a job claims its
folder atomically, so nothing is lost and nothing runs twice.
"""

import re
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import structs

from testyard.core.engine import standing, working_tree
from testyard.core.engine.ending import save_ending
from testyard.core.engine.jobs import Supplier, Supplies
from testyard.core.engine.lost import lost_gpus
from testyard.core.engine.moving import Mover
from testyard.core.engine.outputs import RunOutputs
from testyard.core.engine.queueing import Queueing, is_drained
from testyard.core.engine.reuse.lending import Lender
from testyard.core.engine.reuse.offers import Offer, Reuser
from testyard.core.engine.reuse.outside import stamps_for_job
from testyard.core.engine.reuse.replay import idle_stream
from testyard.core.engine.reuse.variables import Variables
from testyard.core.engine.state import RunState, ShardState, wait_for_resume
from testyard.core.engine.unheard import unheard_failures
from testyard.core.engine.verdict import with_remarks
from testyard.core.executors import Executors, executor_of
from testyard.core.executors.base import Executor, JobStatus, Launch, Refused, Waiting
from testyard.core.model.results import Remark, Report, Severity, Verdict
from testyard.core.model.run import REUSED, Attempt, AttemptState, Pause, Run, folder_name
from testyard.core.model.stage import Pool
from testyard.core.store.database import Database, is_out_of_room
from testyard.core.store.pauses import load_pauses
from testyard.core.store.runs import Runs
from testyard.worker.events import Event, encode
from testyard.worker.folder import AttemptFolder, write_whole

AVOIDED_FOR = 3600  # seconds for which a node's faults count against it
_FAULTS_ALLOWED = 1
_NO_SLOT = Waiting("for a free slot")
_LAUNCHING_TIME = 3  # seconds a tick, so that the lease is renewed and a cancel is heard


class Reconciler:
    """Only the holder of the run's lease may tick it."""

    def __init__(
        self,
        database: Database,
        run: Run,
        executors: Executors,
        slots: "Slots",
        secrets: Mapping[str, str],
    ) -> None:
        """Of the `secrets`, a job gets those that its stage names."""
        self._slots, self._secrets = slots, secrets
        self._database = database
        self._runs = Runs(database)
        self._run = run
        self._executors = executors
        self._writes = working_tree.watch_writes(run)
        attempts = self._runs.attempts(run.id)
        self.state = RunState(run, attempts)
        variables = Variables(database.home, run, self._executors, secrets)
        self._supplier = Supplier(database.home, self.state, variables)
        self._is_taken_over = bool(attempts)
        variables.note_owner(database, is_first=not self._is_taken_over)
        self._queueing = Queueing(database, self.state)
        self._mover = Mover(self.state, executors.tries.answers, slots.taken)
        self._standing = standing.load_standing(database, run)
        self._reuser = Reuser(database, self.state, self._supplier, self._standing)
        with database.read() as connection:
            self._last_failures = standing.last_failures(connection, run)
        self._suspects_go_first = bool(run.provenance.change or run.plan.request.selection.reuses)
        names = {*self._standing, *self._last_failures} if self._suspects_go_first else ()
        failures = {n: {*self._standing.get(n, ()), *self._last_failures.get(n, ())} for n in names}
        for name, tests in standing.suspects_of(run.plan, failures).items():
            self.state.shards[name].suspects = tests
        self._cancelled: set[Path] = set()  # the folders of the attempts that we have told to stop
        stages = self.state.by_stage
        self._order = sorted(stages, key=lambda name: not any(s.suspects for s in stages[name]))
        self._avoided: dict[str, str] = {}
        self._ending: tuple[Report, working_tree.TreeChanges, RunOutputs] | None = None
        self.news: list[str] = []

    def tick(self) -> bool:
        """True once nothing runs and nothing is left to launch."""
        if self._ending:
            return self._ending[2].is_ready()
        state = self.state
        state.cancelled = state.cancelled or self._runs.is_cancel_requested(self._run.id)
        state.pauses = self._slots.pauses
        for executor, shards in self._by_executor().items():
            self._observe(executor, shards)
        stops = state.stage_stops()
        for shard, attempt in self._mover.moves(stops):
            self._runs.update_attempt(attempt)
            shard.attempts[-1] = attempt
        for executor, shards in self._by_executor().items():
            self._cancel(executor, shards, stops)
        self._deadline = time.monotonic() + _LAUNCHING_TIME
        for name in self._order:
            if name not in stops:
                self._advance(state.by_stage[name], stops)
        if not state.is_finished(stops):
            return False
        report, tree = self._judge()
        self._ending = report, tree, RunOutputs(self._run, state.shard_events, report)
        return self._ending[2].is_ready()

    def _judge(self) -> tuple[Report, working_tree.TreeChanges]:
        run, events = self._run, self.state.shard_events
        for shard in self.state.shards.values():
            shard.events.remarks += unheard_failures(shard)
        notes = (f"the node {n} is avoided for now: {why}" for n, why in self._avoided.items())
        tree = working_tree.changes_during(run, self._runs.attempts(run.id), events, self._writes)
        report = self.state.report(tuple(Remark(Severity.NOTE, note) for note in notes))
        remarks = [*self._reuser.remarks, *tree.remarks, *lost_gpus(self._database, run, report)]
        remarks += (borrowed := list(working_tree.borrowed_sources(run, events)))
        if borrowed:
            tree = working_tree.TreeChanges(has_changed=True, was_written=True)
        return with_remarks(run.plan, report, remarks), tree

    def finish(self, resumable: bool) -> Report:
        assert self._ending
        run, events, (report, tree, outputs) = self._run, self.state.shard_events, self._ending
        report = with_remarks(run.plan, report, outputs.remarks())
        if self._is_taken_over:  # It may have lain idle for days since.
            report = structs.replace(report, seconds=self.state.seconds_alive())
        lender = Lender(self._database, self._supplier, self._reuser.taken)
        records = lender.records(report, tree, outputs.unproved)
        was_debugged = any(one.asides.was_debugged for one in events.values())
        is_undisturbed = not (tree.has_changed or was_debugged)
        liftable = self._standing if is_undisturbed else {}
        units = lender.unit_records(report, records)
        audited = lender.audited(records) if is_undisturbed else ()
        if working_tree.has_used_untracked(run, events):
            run = self._runs.mark_edited(run)
        report = save_ending(self._database, run, events, report, records, liftable, audited, units)
        outputs.write_junit(report)
        if not (resumable and report.verdict is Verdict.CANCELLED):
            self._supplier.discard_snapshot(self._executors)
        for pool in run.plan.pools:
            self._executors.of(pool).leave(self._supplier.run_folder(pool))
        self._queueing.clean_up()
        return report

    def _by_executor(self) -> dict[Executor, list[ShardState]]:
        """The shards that have an attempt under way."""
        found = defaultdict(list)
        for shard in (one for one in self.state.shards.values() if one.active):
            found[self._executors.of(shard.pool)].append(shard)
        return found

    def _observe(self, executor: Executor, shards: list[ShardState]) -> None:
        launched = [shard for shard in shards if shard.is_launched]
        statuses = executor.poll([shard.attempts[-1] for shard in launched])
        for shard, status in zip(launched, statuses, strict=True):
            # A job on a node that was lost may still run, and would double the retry's tests.
            if status.state == "gone" and status.linger:
                executor.tell_to_stop(shard.attempts[-1])
            shard.events.read()  # after the poll, so that an ended job's events are all there
            shard.is_running = status.state in ("running", "gone")
            shard.waiting = status.reason if status.state == "queued" else ""
            shard.is_unreachable = status.is_unreachable
            if status.state == "gone":
                self._end_attempt(shard, status)
            elif status.state == "refused":
                self._record_launch(shard, Refused(status.reason))
                executor.clean_up(shard.attempts[-1], was_lost=False)
            elif status.state == "unsent":
                shard.attempts[-1] = structs.replace(shard.attempts[-1], state=AttemptState.STORED)

    def _end_attempt(self, shard: ShardState, status: JobStatus) -> None:
        """The job is gone. Say whether its attempt finished, or was moved, cancelled or lost."""
        events, folder = shard.events, AttemptFolder(shard.attempts[-1].folder)
        # The tests can write that file too, so it counts only if we had reason to.
        was_cancelled = folder.path in self._cancelled or (
            folder.cancel.exists() and shard.stage.name in self.state.stage_stops()
        )
        lacking = self._supplier.take_artifacts(shard) if events.ended else []
        shard.gone_since = shard.gone_since or time.monotonic()
        has_last_word = (events.ended and not lacking) or events.fault or was_cancelled
        if not has_last_word and time.monotonic() - shard.gone_since < status.linger:
            return
        attempt = structs.replace(shard.attempts[-1], node=status.node, timed_out=status.timed_out)
        if events.ended and not lacking:
            self._close(shard, attempt, AttemptState.FINISHED)
        elif attempt.next_pool and not events.ended:
            self._close(shard, attempt, AttemptState.MOVED, attempt.reason)
        elif was_cancelled and not events.ended:
            self._close(shard, attempt, AttemptState.CANCELLED)
        else:
            reason = f"its artifact {lacking[0]} did not arrive" if lacking else events.fault
            reason = (reason or status.reason) + f", during {events.running}" * bool(events.running)
            if status.is_nodes_fault and re.fullmatch(r"[^,\[]+", status.node):
                attempt = structs.replace(attempt, faulty_node=status.node)
            self.news.append(f"{shard.shard.name} lost an attempt: {reason}")
            self._close(shard, attempt, AttemptState.LOST, reason)
        # A job that was moved may only be out of sight, like one that was lost.
        was_lost = shard.last_state in (AttemptState.LOST, AttemptState.MOVED)
        self._executors.of(shard.pool).clean_up(attempt, was_lost)

    def _close(
        self, shard: ShardState, attempt: Attempt, state: AttemptState, reason: str = ""
    ) -> None:
        attempt = shard.events.describe(structs.replace(attempt, state=state, reason=reason))
        self._runs.update_attempt(attempt, shard.events.packages)
        shard.close(attempt)

    def _cancel(self, executor: Executor, shards: list[ShardState], stops: dict[str, str]) -> None:
        stopped = [s for s in shards if s.stage.name in stops and not self.state.is_spared(s)]
        self._cancelled.update(one.attempts[-1].folder for one in stopped)
        doomed = list(dict.fromkeys([*stopped, *(one for one in shards if one.is_leaving)]))
        for shard in doomed:
            attempt = shard.attempts[-1]
            executor.tell_to_stop(attempt)
            if shard.is_launched:
                continue
            if (found := executor.find(attempt)) is not None:
                self._record_launch(shard, found)
            elif attempt.next_pool:
                self._close(shard, attempt, AttemptState.MOVED, attempt.reason)
            else:
                self._close(shard, attempt, AttemptState.CANCELLED)
        executor.cancel([one.attempts[-1] for one in doomed if one.is_launched])

    def _advance(self, shards: list[ShardState], stops: dict[str, str]) -> None:
        """Launch a stage's shards: first those that failed last time, then the longest."""
        idle = [one for one in shards if not (one.is_over or one.is_launched or one.is_leaving)]
        awaited = idle and self.state.awaited(idle[0].stage, stops)
        is_late = bool(idle) and is_drained(shards)
        for shard in sorted(idle, key=lambda one: (not one.suspects, -one.shard.seconds)):
            if awaited:
                shard.waiting = f"for {awaited}"
            elif time.monotonic() > self._deadline:
                return
            elif is_late and len(shard.attempts) == bool(shard.active) and self._pass_over(shard):
                continue
            elif not shard.attempts and (sign := self._reuser.awaited_sign(shard)):
                shard.waiting = f"for another job to show {sign}"
            elif not shard.attempts and (stream := self._reuser.stream_for(shard)):
                self._replay(shard, stream)
            elif not shard.active and (pauses := self.state.holding_pauses(shard.stage)):
                shard.waiting = wait_for_resume(pauses)
            elif shard.stage.fallbacks and not shard.active:
                self._place(shard)
            elif shard.active or self._slots.is_next(shard, self.state):
                self._launch(shard)
            else:
                shard.waiting = _NO_SLOT.reason

    def _place(self, shard: ShardState) -> None:
        """Its attempt is stored even if it gets no slot, since its wait is counted from then."""
        if not (pool := self._mover.next_pool(shard)):
            shard.waiting = "for a pool that answers"
            return
        self._store(shard, pool)
        self.news += filter(None, [shard.moves().get(len(shard.attempts))])
        if moved := self._mover.from_pause(shard):  # The attempt remains, to say why it moved.
            self._close(shard, moved, AttemptState.MOVED, moved.reason)
            self._place(shard)
        else:
            self._launch(shard)

    def _store(self, shard: ShardState, pool: Pool) -> None:
        attempt = self._next_attempt(shard, AttemptState.STORED, pool)
        self._runs.add_attempt(attempt)
        shard.add(attempt)

    def _replay(self, shard: ShardState, stream: list[Event], reason: str = REUSED) -> None:
        """A shard with nothing left to run gets an attempt that is never launched."""
        attempt = self._next_attempt(shard, AttemptState.FINISHED, shard.pool)
        attempt = structs.replace(attempt, reason=reason)
        attempt.folder.mkdir(parents=True, exist_ok=True)
        write_whole(AttemptFolder(attempt.folder).events, b"".join(map(encode, stream)))
        self._runs.add_attempt(attempt)
        shard.add(attempt)
        shard.events.read()

    def _pass_over(self, shard: ShardState) -> bool:
        """A shard need not wait for a slot or a GPU once the others have emptied the queue."""
        if not shard.active:
            self._replay(shard, idle_stream(), reason="")
            return True
        attempt, folder = shard.active, AttemptFolder(shard.active.folder)
        # An owner that then died may have launched it.
        if not (folder.job.exists() and folder.claim(host=socket.gethostname(), pid=0, born=0)):
            return False
        write_whole(folder.events, b"".join(map(encode, idle_stream())))
        shard.events.read()
        self._close(shard, attempt, AttemptState.FINISHED)
        return True

    def _launch(self, shard: ShardState) -> None:
        """An attempt that is already stored may have been launched by an owner that then died."""
        executor = self._executors.of(shard.pool)
        found: str | Waiting | Refused | None = None
        if shard.active and AttemptFolder(shard.active.folder).job.exists():
            found = executor.find(shard.active)
        if found is None and (not shard.active or self._slots.is_next(shard, self.state)):
            found = self._submit(shard, executor)
        self._record_launch(shard, found or _NO_SLOT)

    def _submit(self, shard: ShardState, executor: Executor) -> str | Waiting | Refused:
        if not shard.active:
            self._store(shard, shard.pool)
        attempt, (stage, placed) = shard.attempts[-1], shard.placed()
        try:
            if not AttemptFolder(attempt.folder).job.exists():
                self._supplier.write(executor, shard, self._supplies(shard))
        except OSError as error:
            if is_out_of_room(error):
                return Waiting("for room on the disk")
            return Refused(f"cannot write the job to {attempt.folder}: {error.strerror}")
        avoided = avoided_nodes(self._runs) if not executor_of(stage.pool).is_local else {}
        self.news += (f"avoiding {n}: {avoided[n]}" for n in avoided.keys() - self._avoided.keys())
        self._avoided |= avoided
        losses = (one for one in shard.losses if one.pool in ("", attempt.pool))
        # Where it has lost attempts: the node at fault if that is known, and else all of them.
        avoid = {*avoided, *filter(None, (one.faulty_node or one.node for one in losses))}
        slots = self._run.plan.request.slots or 1
        extra = self._supplier.hold(stage)
        if any(one.timed_out for one in shard.losses):
            extra += standing.seconds_of_company(shard.events)  # or it would get no further
        secrets = {k: v for k, v in self._secrets.items() if k in stage.config.secrets}
        launch = Launch(attempt, stage, placed, avoid, extra, slots, secrets)
        return self._slots.launch(executor, launch)

    def _supplies(self, shard: ShardState) -> Supplies:
        stage = shard.stage
        offer, graphs = self._reuser.offer(stage), self._reuser.taken[stage.name].graphs
        if shard.is_away:  # They rest on the inputs of the stage's own pool.
            offer, graphs = Offer(), ""
        # With passes on offer the tree is unchanged, and what does not stand needs no trial.
        last = {} if offer.passed else self._last_failures.get(stage.name, {})
        suspects = {test: standing.EarlierFailure(0, reason) for test, reason in last.items()}
        stands, plan = self._standing.get(stage.name, {}), self._run.plan
        # A test that needs another to run before it would fail each trial, and never get its turn.
        in_turn = (
            standing.needs_usual_turn(plan, stands) or plan.request.selection.disable_reuse_test
        )
        return Supplies(
            reuse=offer.passed,
            reused_inner=offer.inner,
            reused_units=offer.units,
            reuse_driver=offer.driver,
            reuse_packages=offer.packages,
            reuse_outside=stamps_for_job(offer.outside),
            reuse_image=offer.image,
            replay=() if shard.is_away else self._reuser.replay_for(shard),
            graphs=graphs or None,
            failed_before=offer.failed,
            suspects=suspects | stands,
            suspects_first=self._suspects_go_first and not in_turn,
            sharing=self._queueing.sharing(shard.placed()[0]).without(offer.passed),
            peers=self._queueing.peers(shard),
        )

    def _next_attempt(self, shard: ShardState, state: AttemptState, pool: Pool) -> Attempt:
        number = len(shard.attempts) + 1
        name = f"{folder_name(shard.shard.name)}.{number}"
        return Attempt(
            run=self._run.id,
            stage=shard.stage.name,
            shard=shard.shard.name,
            number=number,
            folder=self._supplier.run_folder(pool) / name,
            state=state,
            hardware=shard.stage.hardware,
            stored=time.time(),
            pool=pool.name,
        )

    def _record_launch(self, shard: ShardState, answer: str | Waiting | Refused) -> None:
        attempt = shard.attempts[-1]
        shard.is_unreachable = isinstance(answer, Waiting) and answer.is_unreachable
        if isinstance(answer, Waiting):
            shard.waiting = answer.reason
        elif isinstance(answer, Refused):
            self._close(shard, attempt, AttemptState.REFUSED, answer.reason)
        else:
            attempt = structs.replace(attempt, state=AttemptState.LAUNCHED, handle=answer)
            self._runs.update_attempt(attempt)
            shard.attempts[-1], shard.waiting = attempt, ""


class Slots:
    """Admits shards within `-j` and each pool's `max_parallel`. Free GPUs are the executor's part.

    The runs of one server share one of these, so that a pool's limit holds across them. It also
    knows which pools are paused, in the database or among the server's `pools`.
    """

    def __init__(self, database: Database, pools: Iterable[Pool] = ()) -> None:
        self._database, self._pools = database, list(pools)
        self._taken: Counter[str] = Counter()  # by pool
        self.pauses: dict[str, Pause] = {}  # by pool

    def recount(self, pools: Iterable[str]) -> None:
        """Once a round, so that a freed slot goes to the run that is ticked first."""
        self._taken = Counter(pools)
        with self._database.read() as connection:
            self.pauses = load_pauses(connection, self._pools)

    def taken(self, pool: Pool) -> int:
        return self._taken[pool.name]

    def is_next(self, shard: ShardState, state: RunState) -> bool:
        """Whether its own run leaves room for it. From then on it counts as queued."""
        pool, is_local = shard.pool, executor_of(shard.pool).is_local
        if not (is_local or pool.max_parallel):
            return True
        if pool.is_full(sum(one.pool.name == pool.name for one in state.launched)):
            return False
        if not is_local:
            return True
        here = [one.shard for one in state.launched if executor_of(one.pool).is_local]
        if slots := state.run.plan.request.slots:
            return len(here) < slots
        return bool(shard.shard.resources.gpus) or all(one.resources.gpus for one in here)

    def launch(self, executor: Executor, launch: Launch) -> str | Waiting | Refused:
        pool = launch.stage.pool
        if pool.is_full(self.taken(pool)) or pool.name in self.pauses:
            return _NO_SLOT
        answer = executor.launch(launch)
        self._taken[pool.name] += isinstance(answer, str)
        return answer


def avoided_nodes(runs: Runs) -> dict[str, str]:
    """Those that have failed again and again of late, each with its last fault."""
    faults = runs.faults_by_node(since=time.time() - AVOIDED_FOR)
    return {
        node: reasons[-1].removeprefix(f"{node}: ")
        for node, reasons in faults.items()
        if len(reasons) > _FAULTS_ALLOWED
    }
