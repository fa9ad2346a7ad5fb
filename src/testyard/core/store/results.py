"""Stores the reports of ended runs, and the summaries of their stages.

The end of a run and the importers save them. `show`, the bot and the dashboard load them.
"""

from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs
from sqlalchemy import Connection, delete, insert, select, update

from testyard.core.model.metrics import Metric
from testyard.core.model.results import (
    FixtureResult,
    KeptFiles,
    LogSpan,
    Outcome,
    Remark,
    Report,
    Result,
    StageResult,
    StageStatus,
    Verdict,
)
from testyard.core.model.run import Run
from testyard.core.store.accounts import find_misses, load_units
from testyard.core.store.database import Database, batches, write_in_batches
from testyard.core.store.runs import portable
from testyard.core.store.schema import fixture_results, metrics, results, runs, stage_results, tests
from testyard.core.store.upgrade import upgraded
from testyard.worker.events import Caveat


class Details(msgspec.Struct, omit_defaults=True):
    """The fields of a result that have no column. Most passes have none of them."""

    reason: str = ""
    detail: str = ""
    leaked: tuple[str, ...] = ()
    output: tuple[LogSpan, ...] = ()
    gpu_memory: int | None = None
    retried: float = 0
    tmp_path: KeptFiles | None = None
    compiled: bool = False
    caveat: Caveat = ""
    rank: int | None = None
    reused_from: int = 0
    script: str = ""
    inner_seconds: float = 0


_NO_DETAILS = Details()
_details_of = attrgetter(*Details.__struct_fields__)


def save_report(connection: Connection, home: Path, run: Run, report: Report) -> None:
    ids = _test_ids(connection, run.provenance.repository, report.tests)
    rows = (
        {
            "run": run.id,
            "test": ids[result.stage, result.id],
            "position": position,
            "outcome": result.outcome.value,
            "seconds": result.seconds,
            "attempts": result.attempts,
            "shard": result.shard,
            "shared": result.shared,
            "details": _pack(result, home),
        }
        for position, result in enumerate(report.tests)
    )
    measured = [
        {"run": run.id, "test": ids[result.stage, result.id], **structs.asdict(metric)}
        for result in report.tests
        for metric in result.metrics
    ]
    for table in (results, metrics):
        connection.execute(delete(table).where(table.c.run == run.id))
    write_in_batches(connection, insert(results), rows)
    write_in_batches(connection, insert(metrics), measured)
    remarks = msgspec.json.encode(report.remarks).decode()
    ending = {"verdict": report.verdict.value, "seconds": report.seconds, "remarks": remarks}
    connection.execute(update(runs).where(runs.c.id == run.id).values(ending))


def save_stage_result(
    connection: Connection, run_id: int, result: StageResult, fixtures: Sequence[FixtureResult] = ()
) -> None:
    """Replaces what was stored for the stage before its run was resumed."""
    key = {"run": run_id, "stage": result.stage}
    for table in (stage_results, fixture_results):
        connection.execute(delete(table).filter_by(**key))
    row = structs.asdict(result) | key | {"verdict": result.verdict.value}
    connection.execute(insert(stage_results), row)
    if fixtures:
        connection.execute(insert(fixture_results), [structs.asdict(f) | key for f in fixtures])


def load_stage_results(
    connection: Connection, run_ids: Collection[int]
) -> dict[int, list[StageResult]]:
    """By run, and then by name."""
    names = StageResult.__struct_fields__
    query = select(stage_results.c.run, *(stage_results.c[name] for name in names))
    found: dict[int, list[StageResult]] = {run_id: [] for run_id in run_ids}
    for run_id, *values in connection.execute(query.where(stage_results.c.run.in_(run_ids))):
        found[run_id].append(msgspec.convert(dict(zip(names, values, strict=True)), StageResult))
    return {run: sorted(own, key=attrgetter("stage")) for run, own in found.items()}


def load_statuses(connection: Connection, run_id: int) -> tuple[StageStatus, ...]:
    return tuple(one.status for one in load_stage_results(connection, [run_id])[run_id])


def load_report(database: Database, run_id: int) -> Report | None:
    """None until the run has ended."""
    with database.read() as connection:
        run = connection.execute(select(runs).where(runs.c.id == run_id)).one()
        if run.verdict is None:
            return None
        measured: dict[int, tuple[Metric, ...]] = {}
        for one in connection.execute(select(metrics).where(metrics.c.run == run_id)):
            metric = Metric(one.name, one.value, one.unit, one.better)
            measured[one.test] = (*measured.get(one.test, ()), metric)
        query = select(results, tests.c.stage, tests.c.name).join(tests)
        rows = connection.execute(query.where(results.c.run == run_id).order_by(results.c.position))
        found = tuple(result_of(row, database.home, measured.get(row.test, ())) for row in rows)
        units, misses = load_units(connection, run_id), find_misses(connection, run=run_id)
        stages = load_statuses(connection, run_id)
    remarks = decode_remarks(run.remarks)
    verdict = Verdict(run.verdict)
    return Report(
        run=run_id,
        verdict=verdict,
        seconds=run.seconds,
        tests=found,
        remarks=remarks,
        seed=run.seed,
        units=units,
        misses=misses,
        stages=stages,
    )


def result_of(row: Any, home: Path, measured: tuple[Metric, ...] = ()) -> Result:
    """From a row of `results` with its test's stage and name."""
    details = decode_details(row.details)
    _move_paths(details, lambda path: str(home / path))
    result = Result(
        id=row.name,
        stage=row.stage,
        outcome=Outcome(row.outcome),
        seconds=row.seconds,
        attempts=row.attempts,
        shard=row.shard,
        shared=row.shared,
        metrics=measured,
        **structs.asdict(details),
    )
    return upgraded(result)


def decode_details(text: str | None) -> Details:
    """From the column of `results`. Its paths may be relative to the state's folder."""
    return msgspec.json.decode(text, type=Details) if text else Details()


def decode_remarks(text: str | None) -> tuple[Remark, ...]:
    """From the column of `runs`."""
    return tuple(map(upgraded, msgspec.json.decode(text or "[]", type=tuple[Remark, ...])))


def _test_ids(
    connection: Connection, repository: str, wanted: tuple[Result, ...]
) -> dict[tuple[str, str], int]:
    stages = {result.stage: result.stage for result in wanted}  # one string for all its rows
    query = select(tests.c.repository, tests.c.stage, tests.c.name, tests.c.id)
    # With the repository in the query, the database would read every test that a stage ever had.
    query = query.where(tests.c.stage.in_(stages))

    def known(some: Sequence[Result]) -> dict[tuple[str, str], int]:
        names = {one.id for one in some}
        parts = (query.where(tests.c.name.in_(batch)) for batch in batches(names))
        rows = (row for part in parts for row in connection.execute(part))
        return {(stages[stage], name): id for of, stage, name, id in rows if of == repository}

    ids = known(wanted)
    if new := [one for one in wanted if (one.stage, one.id) not in ids]:
        rows = ({"repository": repository, "stage": one.stage, "name": one.id} for one in new)
        write_in_batches(connection, insert(tests), rows)
        ids |= known(new)
    return ids


def _pack(result: Result, home: Path) -> str | None:
    details = Details(*_details_of(result))
    _move_paths(details, lambda path: portable(Path(path), home))
    return None if details == _NO_DETAILS else msgspec.json.encode(details).decode()


def _move_paths(details: Details, moved: Callable[[str], str]) -> None:
    details.output = tuple(structs.replace(one, path=moved(one.path)) for one in details.output)
    if kept := details.tmp_path:
        details.tmp_path = structs.replace(kept, path=moved(kept.path))
