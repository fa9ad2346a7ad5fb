"""Sees a stored run through to its end. One process at a time owns a run, by a lease.

A command calls `drive`, which ticks one owner until the run has ended. The server ticks many
owners in turn. Each tick of an owner is a tick of its reconciler.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from testyard.core.engine.liveness import is_dead, own_name
from testyard.core.engine.progress import progress_of
from testyard.core.engine.reconciler import Reconciler, Slots
from testyard.core.engine.state import RunState
from testyard.core.executors import Executors
from testyard.core.model.results import Report
from testyard.core.model.run import AttemptState, Progress, Run
from testyard.core.store.database import Database, StoreError, Unreachable, full_disk_as_outage
from testyard.core.store.results import load_report
from testyard.core.store.runs import Runs

_LEASE_SECONDS = 30
_TICK = 0.05
_TICKS_UNTIL_SLOW = 200  # a run that has taken this long does not mind a slower answer
_SLOW_TICK = 0.15
_OUTAGE_PATIENCE = 600
_SLOW_CANCEL = 3  # seconds


class RunOwner:
    """While another process holds the lease, this one only waits for the run's report."""

    def __init__(
        self,
        database: Database,
        run: Run,
        executors: Executors,
        slots: Slots,
        secrets: Mapping[str, str] | None = None,
        resumable: bool = True,
    ) -> None:
        """A run that is not `resumable` gives up its snapshot even if it is cancelled."""
        self.run = run
        self.reconciler: Reconciler | None = None
        self.other_owner = ""
        self._database, self._runs = database, Runs(database)
        self._new_reconciler = partial(Reconciler, database, run, executors, slots, secrets or {})
        self._resumable = resumable
        self._name = own_name()
        self._renewed = 0.0
        self._report: Report | None = None

    def tick(self) -> Report | None:
        """Returns the report once the run has ended. The run is finished only once."""
        if self._report:
            return self._report
        # After an error, or a spell without the lease, only the store knows where the run stands.
        reconciler, self.reconciler = self.reconciler, None
        is_owner = self._hold_lease()
        if not (is_owner and reconciler):
            self._report = load_report(self._database, self.run.id)
        if is_owner and not self._report:
            reconciler = reconciler or self._new_reconciler()
            self._report = reconciler.finish(self._resumable) if reconciler.tick() else None
            self.reconciler = reconciler
        return self._report

    def pools_held(self) -> list[str]:
        """The pool of each job that is launched."""
        if self.reconciler:
            return [one.pool.name for one in self.reconciler.state.launched]
        pools = {stage.name: stage.pool.name for stage in self.run.plan.stages}
        attempts = self._runs.attempts(self.run.id)
        launched = (one for one in attempts if one.state is AttemptState.LAUNCHED)
        return [one.pool or pools[one.stage] for one in launched]

    def release(self) -> None:
        self._runs.release(self.run.id, self._name)
        self._renewed = 0

    def _hold_lease(self) -> bool:
        if time.time() - self._renewed < _LEASE_SECONDS / 6:
            return True
        if other := self._runs.lease(self.run.id, self._name, _LEASE_SECONDS, is_dead):
            host, pid, _ = other.split()
            self.other_owner = f"process {pid} on {host}"
            return False
        self._renewed = time.time()
        return True


def _held_up(state: RunState, told: set[str]) -> Iterator[str]:
    """Says once for each shard why a cancel takes long."""
    for one in state.launched:
        if one.waiting and one.shard.name not in told:
            told.add(one.shard.name)
            yield f"{one.shard.name} cannot be stopped yet, and waits {one.waiting}"


@full_disk_as_outage()
def drive(
    database: Database,
    run: Run,
    show: Callable[[Progress], None],
    is_interrupted: Callable[[], bool],
    executors: Executors | None = None,
) -> Report:
    """Tick the run until it has ended. An interruption cancels it, and an outage is waited out."""
    slots = Slots(database)
    executors = executors or Executors(os.environ, root=run.root)
    owner = RunOwner(database, run, executors, slots)
    awaited: set[str] = set()
    cancelled_at, told_of, ticks, down_since = 0.0, "", 0, 0.0
    try:
        while True:
            try:
                if is_interrupted() and not cancelled_at:
                    Runs(database).request_cancel(run.id)
                    cancelled_at = time.monotonic()
                slots.recount(())  # No other run shares them, and this one counts its own jobs.
                report = owner.tick()
                if reconciler := owner.reconciler:
                    if cancelled_at and time.monotonic() - cancelled_at > _SLOW_CANCEL:
                        reconciler.news += _held_up(reconciler.state, awaited)
                    show(progress_of(reconciler.state, reconciler.news))
                elif not report:
                    news = (f"waiting for {owner.other_owner}, which owns the run",)
                    show(Progress((), None, news if told_of != owner.other_owner else ()))
                    told_of = owner.other_owner
            except Unreachable as error:
                if not down_since:
                    down_since = time.monotonic()
                    show(Progress((), None, ("waiting for the database; the jobs go on",)))
                if time.monotonic() - down_since > _OUTAGE_PATIENCE:
                    fix = f"When it is back, finish the run with: testyard resume {run.id}"
                    raise StoreError(error.message, fix) from None
                time.sleep(0.5)
                continue
            if report:
                return report
            ticks, down_since = ticks + 1, 0
            time.sleep(_TICK if reconciler and ticks < _TICKS_UNTIL_SLOW else _SLOW_TICK)
    finally:
        with contextlib.suppress(Unreachable):  # the lease then lapses by itself
            owner.release()
        executors.close()
