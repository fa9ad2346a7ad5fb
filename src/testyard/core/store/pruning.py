"""What pruning reads of the runs, and what it takes out of them."""

import time
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
from msgspec import Struct, structs
from sqlalchemy import ColumnElement, Connection, Text, cast, delete, func, or_, select, update

from testyard.bot.pipeline import Phase
from testyard.core.model.plan import Plan, decode_step
from testyard.core.model.results import Remark, Severity, Verdict
from testyard.core.model.run import BISECTION_PREFIX, Gone, Purpose, Snapshot
from testyard.core.store.baselines import RUNS_READ
from testyard.core.store.reuse import withdraw_passes
from testyard.core.store.schema import (
    attempts,
    bisections,
    fixture_results,
    metrics,
    pipelines,
    plans,
    results,
    runs,
    standing_failures,
)

_BASELINES = (Purpose.BRANCH, Purpose.IMPORTED, Purpose.LOCAL, Purpose.MERGE)
_ABANDONED = 86400  # a bisection that has begun no sample for so long
_NOTES = {
    Gone.FILES: "its logs and artifacts have been pruned",
    Gone.RESULTS: "its tests' results, logs and artifacts have been pruned",
}


class StoredRun(Struct, frozen=True, kw_only=True):
    id: int
    created: float
    ended: float
    is_active: bool
    is_baseline: bool  # one of the latest of its branch
    pruned: Gone | None
    snapshot: Path | None
    folders: set[Path]  # that hold its attempts' folders
    images: set[str]


def stored_runs(connection: Connection, home: Path) -> list[StoredRun]:
    """Latest first."""
    folders: dict[int, set[str]] = defaultdict(set)
    images: dict[int, set[str]] = defaultdict(set)
    query = select(attempts.c.run, attempts.c.folder, attempts.c.image)
    for run, folder, image in connection.execute(query):
        folders[run].add(folder.rpartition("/")[0])
        images[run] |= {image} if image else set()
    later: Counter[object] = Counter()
    found = []
    every = select(runs, _is_active().label("is_active"))
    for row in connection.execute(every.order_by(runs.c.created.desc(), runs.c.id.desc())):
        line = (row.repository, row.purpose, row.branch)
        later[line] += row.verdict is not None
        snapshot = row.snapshot and msgspec.json.decode(row.snapshot, type=Snapshot)
        stored = StoredRun(
            id=row.id,
            created=row.created,
            ended=row.created + (row.seconds or 0),
            is_active=bool(row.is_active),
            is_baseline=row.purpose in _BASELINES and later[line] <= RUNS_READ,
            pruned=row.pruned and Gone(row.pruned),
            snapshot=Path(snapshot.archive) if snapshot else None,
            folders={home / folder for folder in folders[row.id]},
            images=images[row.id],
        )
        found.append(stored)
    return found


def _is_active() -> ColumnElement[bool]:
    """Its jobs may run, its owner is at work, the bot has yet to report it, or it holds
    builds for a bisection."""
    reporting = select(pipelines).where(
        pipelines.c.run == runs.c.id, pipelines.c.phase != Phase.ENDED
    )
    is_leased = func.coalesce(runs.c.lease_until, 0) > time.time()
    unanswered = select(BISECTION_PREFIX + cast(bisections.c.id, Text)).filter_by(has_ended=False)
    sample = runs.alias()
    under_way = select(sample.c.change).where(
        sample.c.change.in_(unanswered), sample.c.created > time.time() - _ABANDONED
    )
    is_sample = runs.c.change.is_not(None) & runs.c.change.in_(under_way)
    return or_(runs.c.verdict.is_(None), is_leased, reporting.exists(), is_sample)


def mark_pruned(connection: Connection, run_id: int, gone: Gone) -> bool:
    """To precede the deleting of its files. False if it has been resumed meanwhile."""
    run = connection.execute(select(runs).where(runs.c.id == run_id, ~_is_active())).first()
    if run is None or run.pruned in (gone, Gone.RESULTS):
        return run is not None
    withdraw_passes(connection, run_id)
    severity = Severity.NOTE
    if gone is Gone.RESULTS:
        _delete_results(connection, run_id)
        # Without its failures, its JUnit would read as green.
        severity = Severity.NOTE if run.verdict == Verdict.PASSED else Severity.INCOMPLETE
    remarks = msgspec.json.decode(run.remarks, type=list[Remark])
    remarks = [one for one in remarks if one.message not in _NOTES.values()]
    text = msgspec.json.encode([*remarks, Remark(severity, _NOTES[gone])]).decode()
    connection.execute(update(runs).filter_by(id=run_id).values(pruned=gone.value, remarks=text))
    return True


def _delete_results(connection: Connection, run_id: int) -> None:
    """All that grows with the number of tests. Pipelines and findings still refer to the rest."""
    for table in (results, metrics, fixture_results, standing_failures):
        connection.execute(delete(table).filter_by(run=run_id))
    packed = connection.execute(select(plans.c.plan).filter_by(run=run_id)).scalar_one()
    plan = msgspec.json.decode(zlib.decompress(packed), type=Plan, dec_hook=decode_step)
    stages = tuple(
        structs.replace(
            stage,
            shards=tuple(structs.replace(shard, entries=()) for shard in stage.shards),
            steps=(),
            left_out=(),
            listed=(),
        )
        for stage in plan.stages
    )
    packed = zlib.compress(msgspec.json.encode(structs.replace(plan, stages=stages)))
    connection.execute(update(plans).filter_by(run=run_id).values(plan=packed))
