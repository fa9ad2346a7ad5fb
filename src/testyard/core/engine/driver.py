"""Sees a run through from a command: holds its lease and ticks its reconciler."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import structs

from testyard.core.engine.jobs import folder_name
from testyard.core.engine.lease import Lease
from testyard.core.engine.progress import progress_of
from testyard.core.engine.reconciler import Reconciler
from testyard.core.engine.state import RunState
from testyard.core.executors.account import OWN_ACCOUNT, Account
from testyard.core.executors.local import LocalExecutor
from testyard.core.executors.protocol import Executor
from testyard.core.executors.slurm import SlurmExecutor
from testyard.core.model.errors import UsageError
from testyard.core.model.results import Report, Verdict
from testyard.core.model.run import Progress, Run
from testyard.core.store.artifacts import Artifacts
from testyard.core.store.database import Database, StoreError, Unreachable
from testyard.core.store.disk import full_disk_as_outage
from testyard.core.store.results import load_report
from testyard.core.store.runs import Runs

_TICK = 0.05
_TICKS_UNTIL_SLOW = 200  # a run that has taken this long does not mind a slower answer
_SLOW_TICK = 0.15
_OUTAGE_PATIENCE = 600


def executors(env: Mapping[str, str], account: Account = OWN_ACCOUNT) -> dict[str, Executor]:
    """`env` is what their jobs inherit."""
    return {"local": LocalExecutor(env, account), "slurm": SlurmExecutor(env, account=account)}


def report_of(database: Database, run: Run) -> Report:
    """The stored report, or else how things stand. Changes nothing."""
    if stored := load_report(database, run.id):
        return stored
    return _so_far(RunState(run, Runs(database).attempts(run.id), cancelled=False))


def export_artifacts(database: Database, run: Run, folder: Path) -> int:
    store = Artifacts(database.home)
    ledgers = RunState(run, Runs(database).attempts(run.id), cancelled=False).ledgers
    found = [(name, one) for name in ledgers for one in ledgers[name].artifacts.values()]
    kept = [(name, one) for name, one in found if store.has(one.digest)]
    try:
        for name, one in kept:
            store.copy(one.digest, one.executable, folder / folder_name(name) / one.path)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    return len(kept)


def _so_far(state: RunState) -> Report:
    seconds = time.time() - state.run.created
    report = state.report()
    return structs.replace(report, verdict=Verdict.INCOMPLETE, finished=False, seconds=seconds)


@full_disk_as_outage()
def drive(
    database: Database,
    run: Run,
    show: Callable[[Progress], None],
    is_interrupted: Callable[[], bool],
) -> Report:
    """Returns when the run has ended. While another process owns it, this one only follows."""
    lease, down_since = Lease(Runs(database), run.id), 0.0

    def show_and_note_life(progress: Progress) -> None:
        nonlocal down_since
        down_since = 0
        show(progress)

    try:
        while True:
            try:
                return _drive(database, run, lease, show_and_note_life, is_interrupted)
            except Unreachable as error:
                if not down_since:
                    down_since = time.monotonic()
                    show(Progress((), None, ("waiting for the database; the jobs go on",)))
                if time.monotonic() - down_since > _OUTAGE_PATIENCE:
                    fix = f"When it is back, finish the run with: testyard resume {run.id}"
                    raise StoreError(error.message, fix) from None
                time.sleep(0.5)
    finally:
        with contextlib.suppress(Unreachable):  # the lease then lapses by itself
            lease.release()


def _drive(
    database: Database,
    run: Run,
    lease: Lease,
    show: Callable[[Progress], None],
    is_interrupted: Callable[[], bool],
) -> Report:
    runs = Runs(database)
    reconciler: Reconciler | None = None
    asked_to_cancel, told_of, ticks = False, "", 0
    while True:
        if is_interrupted() and not asked_to_cancel:
            asked_to_cancel = True
            runs.request_cancel(run.id)
        is_owner = lease.hold()
        if not (is_owner and reconciler) and (stored := load_report(database, run.id)):
            return stored
        if is_owner:
            # Made anew after each spell without the lease, since the other owner moved on.
            reconciler = reconciler or Reconciler(database, run, executors(os.environ))
            is_finished = reconciler.tick()
            show(progress_of(reconciler.state, reconciler.news))
            if is_finished:
                return reconciler.finish()
        else:
            news = (f"waiting for {lease.holder}, which owns the run",)
            show(Progress((), None, news if told_of != lease.holder else ()))
            reconciler, told_of = None, lease.holder
        ticks += 1
        time.sleep(_TICK if is_owner and ticks < _TICKS_UNTIL_SLOW else _SLOW_TICK)
