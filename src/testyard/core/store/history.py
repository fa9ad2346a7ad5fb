"""Estimates and collections, for each repository and kind of hardware."""

from collections.abc import Collection
from typing import Any, get_args

import msgspec
from sqlalchemy import Connection, select

from testyard.core.model.history import History
from testyard.core.store.bulk import insert_rows
from testyard.core.store.schema import history

_LONGEST_NAME = 2000  # PostgreSQL cannot index much more
_DECODERS = {
    field.name: msgspec.json.Decoder(get_args(field.type)[1]).decode
    for field in msgspec.structs.fields(History)
}


def load_history(
    connection: Connection, repository: str, hardware: str, only: Collection[str] = _DECODERS
) -> History:
    """`only` names the fields to fill."""
    query = select(history.c.field, history.c.name, history.c.value).where(
        history.c.repository == repository,
        history.c.hardware == hardware,
        history.c.field.in_(only),
    )
    fields: dict[str, dict[str, Any]] = {field: {} for field in _DECODERS}
    for rows in connection.execute(query).partitions(1000):
        for field, name, value in rows:
            fields[field][name] = _DECODERS[field](value)
    return History(**fields)


def save_history(connection: Connection, repository: str, hardware: str, changes: History) -> None:
    """Replaces the items that `changes` holds, and leaves the others."""
    encode = msgspec.json.Encoder().encode
    rows = (
        (repository, hardware, field, name, encode(value).decode())
        for field, items in msgspec.structs.asdict(changes).items()
        for name, value in items.items()
        if len(name.encode()) <= _LONGEST_NAME
    )
    columns = ("repository", "hardware", "field", "name", "value")
    insert_rows(connection, history, columns, rows, replace="value")
