"""What the units of a stage used in one run, and how that is stored.

All that they used is one list of *facts*, and each unit has a bit for each. Most facts are common
to many units, so a record is small, and one mask says for all of them what has changed.
"""

import dataclasses
import enum
import posixpath
import zlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, insert, select, update

from testyard.core.engine.affected.outline import Outline, Version
from testyard.core.engine.affected.trees import Files
from testyard.core.engine.reuse.inputs import digest_of
from testyard.core.engine.reuse.record import ReuseRecord
from testyard.core.model.run import Run
from testyard.core.store.runs import usable_by
from testyard.core.store.schema import runs, unit_records
from testyard.worker import events as ev
from testyard.worker.ids import covers, file_of, may_cover_part, scopes_of
from testyard.worker.job import Suite

DOCSTRINGS = "docstrings"
_RUNS_READ = 100
_Stored = TypeVar("_Stored")


class Use(enum.IntEnum):
    """How a unit used a path. Where several have changed, the first is told."""

    FUNCTION = 0  # It entered or read the function with the fact's name.
    MODULE = 1  # The name is `DOCSTRINGS` if those matter too.
    READ = 2
    PROBED = 3
    LISTED = 4
    SOUGHT = 5  # An import looked for a module or a package there.
    ABOVE = 6  # pytest looked in that folder for its config and for a `conftest.py`.
    SEARCHED = 7  # pytest looked in that folder for tests that no other unit has.
    SCANNED = 8  # It looked there for any tests.
    LEFT = 9  # It left that file to another unit.
    OUTSIDE = 10  # The path is a fact of `outside`, and the name is its stamp.


Fact = tuple[Use, str, str]  # with a path and a name


class UnitRecord(Struct, frozen=True, array_like=True):
    keys: list[str]
    packed_facts: bytes
    tests: list[str]
    unpassed: list[tuple[str, ev.Ending, str, ev.Caveat]]  # each with its reason
    seconds: float
    unknown: str  # why any change may matter to it
    is_void: bool  # It must run even if nothing has changed.

    @property
    def facts(self) -> int:
        return int.from_bytes(zlib.decompress(self.packed_facts), "little")


class StageRecord(Struct, frozen=True, kw_only=True):
    tree: str
    products: Files
    python: Version
    outlines: dict[str, Outline]  # by object id, of the sources that git does not have
    facts: list[Fact]
    units: list[UnitRecord]
    shared: ReuseRecord  # what holds for the whole stage


class Summary(Struct, frozen=True):
    """By their keys. It tells whether the record is worth reading."""

    passed: set[str] = set()
    not_passed: set[str] = set()
    unseen: str = ""  # why the run left no record


class FactTable:
    def __init__(self) -> None:
        self.numbers: dict[Fact, int] = {}

    def pack(self, facts: Iterable[Fact]) -> bytes:
        numbers = [self.numbers.setdefault(fact, len(self.numbers)) for fact in facts]
        return zlib.compress(bits_of(numbers))


def bits_of(numbers: list[int]) -> bytearray:
    bits = bytearray(max(numbers, default=0) // 8 + 1)
    for number in numbers:
        bits[number >> 3] |= 1 << (number & 7)
    return bits


def numbers_of(bits: int) -> Iterator[int]:
    digits, at = bin(bits)[:1:-1], -1
    while (at := digits.find("1", at + 1)) >= 0:
        yield at


def keys_of(suite: Suite) -> list[str]:
    """For each of a unit's files, a digest of what the plan asks of it. The rest has one too."""
    return [_key(suite, file) for file in suite.only] or [_key(suite, "")]


def _key(suite: Suite, file: str) -> str:
    around = set(scopes_of(file))

    def matters(scope: str) -> bool:
        return not file or file_of(scope) in around

    # A waiver's reason holds the number of its line.
    marks = [
        dataclasses.replace(mark, waived=mark.waived and "waived")
        for mark in suite.marks
        if matters(mark.scope)
    ]
    unfit = [
        one for one in suite.unfit if not file or covers(one, file) or may_cover_part(one, file)
    ]
    own = set(suite.paths) & {scope for one in suite.only for scope in scopes_of(one)}
    folders = {posixpath.dirname(path) for path in suite.paths if path not in own}
    scopes = [scope for scope in suite.scopes if matters(scope)]
    required = [scope for scope in suite.required if matters(scope)]
    command = (suite.root, suite.cwd, suite.args, suite.variant, suite.isolate, suite.ordered)
    return digest_of((file, command, sorted(folders), scopes, required, marks, unfit))[:20]


def note_units(connection: Connection, run: int, stage: str, inputs: str) -> None:
    """Before the stage runs, since its run may be ended by another process."""
    if not connection.scalar(select(unit_records.c.run).filter_by(run=run, stage=stage)):
        row = {"run": run, "stage": stage, "inputs": inputs, "summary": _pack(Summary())}
        connection.execute(insert(unit_records).values(row))


def save_unit_record(
    connection: Connection, run: int, stage: str, summary: Summary, record: StageRecord | None
) -> None:
    values = {"summary": _pack(summary), "record": _pack(record) if record else None}
    connection.execute(update(unit_records).filter_by(run=run, stage=stage).values(values))


def withdraw_units(connection: Connection, run: int) -> None:
    """What did not pass stays, or an older pass of the same unit would count again."""
    connection.execute(update(unit_records).filter_by(run=run).values(record=None))


def summaries(connection: Connection, run: Run, inputs: str) -> Iterator[tuple[int, Summary]]:
    """Of the runs that this one may go by, latest first."""
    query = (
        select(unit_records.c.run, unit_records.c.summary)
        .join(runs)
        .where(unit_records.c.inputs == inputs, usable_by(run))
        .order_by(runs.c.id.desc())
    )
    rows = connection.execute(
        query.where(unit_records.c.summary != _pack(Summary())).limit(_RUNS_READ)
    ).all()
    return ((number, _unpack(packed, Summary)) for number, packed in rows)


def load_record(connection: Connection, run: int, inputs: str) -> StageRecord | None:
    packed = connection.scalar(select(unit_records.c.record).filter_by(run=run, inputs=inputs))
    return _unpack(packed, StageRecord) if packed else None


def _pack(value: Struct) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 3)


def _unpack(packed: bytes, kind: type[_Stored]) -> _Stored:
    return msgspec.msgpack.decode(zlib.decompress(packed), type=kind)
