"""Events that have been acknowledged and not yet acted on."""

import time
from collections.abc import Sequence

from msgspec import Struct
from sqlalchemy import Connection, delete, insert, select

from testyard.core.store.schema import inbox


class StoredEvent(Struct, frozen=True):
    id: int
    event: bytes
    received: float


def add(connection: Connection, events: Sequence[tuple[str, bytes]]) -> None:
    """Each with its repository."""
    if rows := [{"repository": to, "event": one, "received": time.time()} for to, one in events]:
        connection.execute(insert(inbox), rows)


def waiting(connection: Connection, repository: str) -> list[StoredEvent]:
    query = select(inbox.c.id, inbox.c.event, inbox.c.received).order_by(inbox.c.id)
    rows = connection.execute(query.filter_by(repository=repository))
    return [StoredEvent(*row) for row in rows]


def remove(connection: Connection, ids: Sequence[int]) -> None:
    connection.execute(delete(inbox).where(inbox.c.id.in_(ids)))
