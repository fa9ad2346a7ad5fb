"""Keeps each stage's `ReuseRecord` in the database, under the digest of its inputs."""

import zlib

import msgspec
from msgspec import structs
from sqlalchemy import Connection, select, update

from testyard.core.engine.affected.records import withdraw_units
from testyard.core.engine.reuse.record import ReuseRecord
from testyard.core.model.run import Run
from testyard.core.store.runs import usable_by
from testyard.core.store.schema import runs, stage_inputs

_RECORDS_READ = 20


def save_record(connection: Connection, run: int, stage: str, record: ReuseRecord) -> None:
    this = (stage_inputs.c.run == run, stage_inputs.c.stage == stage)
    packed = zlib.compress(msgspec.json.encode(record), 1)
    known = stage_inputs.c.digest.is_not(None)
    connection.execute(update(stage_inputs).where(*this, known).values(record=packed))


def withdraw_passes(connection: Connection, run: int) -> None:
    withdraw_units(connection, run)
    query = select(stage_inputs.c.stage, stage_inputs.c.record).where(stage_inputs.c.run == run)
    for stage, packed in connection.execute(query.where(stage_inputs.c.record.is_not(None))).all():
        save_record(connection, run, stage, unpack(packed).without_passes())


def load_records(
    connection: Connection, run: Run, digest: str, only_run: int | None
) -> list[ReuseRecord]:
    """Latest first."""
    query = (
        select(stage_inputs.c.record)
        .join(runs)
        .where(stage_inputs.c.digest == digest, stage_inputs.c.record.is_not(None), usable_by(run))
        .order_by(runs.c.id.desc())
    )
    if not only_run:
        return list(map(unpack, connection.scalars(query.limit(_RECORDS_READ))))
    # Naming an old run must not lift what has failed or skipped since.
    later = map(unpack, connection.scalars(query.where(runs.c.id > only_run)))
    since = {test: is_red for one in later for test, is_red in one.not_passed.items()}
    named = map(unpack, connection.scalars(query.where(runs.c.id == only_run)))
    return [structs.replace(one, not_passed=one.not_passed | since) for one in named]


def unpack(packed: bytes) -> ReuseRecord:
    return msgspec.json.decode(zlib.decompress(packed), type=ReuseRecord)
