"""Stores why each unit of a run had to run, what became of it, and the failures that reuse missed.

The engine saves them. They come back with a run's report, and `misses` lists and clears the latter.
"""

import time
import zlib
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import structs
from sqlalchemy import Connection, delete, insert, select, update

from testyard.core.model.results import Miss, UnitResult
from testyard.core.store.database import write_in_batches
from testyard.core.store.schema import misses, unit_choices


def save_units(connection: Connection, run: int, stage: str, units: Sequence[UnitResult]) -> None:
    connection.execute(delete(unit_choices).filter_by(run=run, stage=stage))
    body = zlib.compress(msgspec.json.encode(units), 1)
    connection.execute(insert(unit_choices).values(run=run, stage=stage, body=body))


def load_units(connection: Connection, run: int, **which: str) -> tuple[UnitResult, ...]:
    query = select(unit_choices.c.body).filter_by(run=run, **which).order_by(unit_choices.c.stage)
    bodies = map(zlib.decompress, connection.scalars(query))
    return tuple(one for body in bodies for one in msgspec.json.decode(body, type=list[UnitResult]))


def add_misses(connection: Connection, found: Iterable[Miss]) -> None:
    write_in_batches(connection, insert(misses), map(structs.asdict, found))


def find_misses(connection: Connection, **which: object) -> tuple[Miss, ...]:
    """Oldest first."""
    names = Miss.__struct_fields__
    query = select(*(misses.c[name] for name in names)).filter_by(**which).order_by(misses.c.id)
    return tuple(Miss(**dict(zip(names, row, strict=True))) for row in connection.execute(query))


def clear_misses(connection: Connection, repository: str, file: str, who: str) -> None:
    still_open = update(misses).filter_by(repository=repository, file=file, cleared=None)
    connection.execute(still_open.values(cleared=time.time(), cleared_by=who))


def missed_files(connection: Connection, repository: str) -> set[str]:
    """As ids. What one stage's record has overlooked, any other's may overlook too."""
    query = select(misses.c.file).filter_by(repository=repository, cleared=None)
    return set(connection.scalars(query))
