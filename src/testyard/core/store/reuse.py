"""Each stage's inputs, and what it left for later runs with equal ones."""

import zlib

import msgspec
from sqlalchemy import ColumnElement, Connection, and_, false, insert, or_, select, update

from testyard.core.model.run import Purpose, Run
from testyard.core.store.schema import runs, stage_inputs
from testyard.worker.events import Artifact

_RECORDS_READ = 20


class Record(msgspec.Struct, frozen=True):
    passed: dict[str, int]  # the run in which each test really ran
    not_passed: dict[str, bool]  # whether each failed
    collections: dict[str, dict[str, str | None]]  # by suite: each test, and its waiver if any
    artifacts: dict[str, tuple[Artifact, ...]]  # by shard
    image: str | None
    groups: dict[str, list[list[str]]] = {}  # by suite: the tests that depend on each other
    targets: tuple[str, ...] = ()  # its passes lacked the other tests, so they serve only these
    loaded: dict[str, str] = {}  # the stamps of the files beyond the tree that its tests imported
    driver: str | None = None
    unseen: str = ""  # why it lends no pass

    def without_passes(self) -> "Record":
        """What did not pass stays, or an older pass of the same test would count again."""
        return Record({}, self.not_passed, {}, {}, None, driver=self.driver)


def note_inputs(connection: Connection, run: int, stage: str, digest: str | None) -> bool:
    """False if they differ from those with which the stage began, and so are now unknown."""
    this = (stage_inputs.c.run == run, stage_inputs.c.stage == stage)
    before = connection.execute(select(stage_inputs.c.digest).where(*this)).first()
    if before is None:
        connection.execute(insert(stage_inputs).values(run=run, stage=stage, digest=digest))
    elif before.digest != digest:
        connection.execute(update(stage_inputs).where(*this).values(digest=None))
    return before is None or before.digest == digest


def save_record(connection: Connection, run: int, stage: str, record: Record) -> None:
    this = (stage_inputs.c.run == run, stage_inputs.c.stage == stage)
    packed = zlib.compress(msgspec.json.encode(record), 1)
    known = stage_inputs.c.digest.is_not(None)
    connection.execute(update(stage_inputs).where(*this, known).values(record=packed))


def withdraw_passes(connection: Connection, run: int) -> None:
    query = select(stage_inputs.c.stage, stage_inputs.c.record).where(stage_inputs.c.run == run)
    for stage, packed in connection.execute(query.where(stage_inputs.c.record.is_not(None))).all():
        save_record(connection, run, stage, _unpack(packed).without_passes())


def serves(run: Run) -> ColumnElement[bool]:
    """The other runs that this one may go by. A pull request's serve only that pull request."""
    origin = run.provenance
    # A bisection takes only its own: an older build would hide what has changed outside the tree.
    may_serve = (
        false() if origin.purpose == Purpose.BISECTION else runs.c.change.is_(None) & runs.c.trusted
    )
    own = runs.c.change == origin.change if origin.change else false()
    return and_(runs.c.repository == origin.repository, runs.c.id != run.id, or_(may_serve, own))


def records(connection: Connection, run: Run, digest: str, only_run: int | None) -> list[Record]:
    """Latest first."""
    query = (
        select(stage_inputs.c.record)
        .join(runs)
        .where(stage_inputs.c.digest == digest, stage_inputs.c.record.is_not(None), serves(run))
        .order_by(runs.c.id.desc())
    )
    if not only_run:
        return list(map(_unpack, connection.scalars(query.limit(_RECORDS_READ))))
    # Naming an old run must not lift what has failed or skipped since.
    later = map(_unpack, connection.scalars(query.where(runs.c.id > only_run)))
    since = {test: is_red for one in later for test, is_red in one.not_passed.items()}
    named = map(_unpack, connection.scalars(query.where(runs.c.id == only_run)))
    return [msgspec.structs.replace(one, not_passed=one.not_passed | since) for one in named]


def _unpack(packed: bytes) -> Record:
    return msgspec.json.decode(zlib.decompress(packed), type=Record)


def previous_inputs(connection: Connection, run: Run, stage: str) -> str | None:
    """Those with which the stage last began in the same working tree."""
    query = (
        select(stage_inputs.c.digest)
        .join(runs)
        .where(stage_inputs.c.stage == stage, runs.c.root == str(run.root), runs.c.id != run.id)
        .order_by(runs.c.id.desc())
    )
    digest: str | None = connection.scalar(query.limit(1))
    return digest
