"""Findings of slowdowns."""

import msgspec
from msgspec import structs
from sqlalchemy import Connection, insert, select, update

from testyard.core.store.schema import slowdowns
from testyard.slowdowns.model import Slowdown


def save(connection: Connection, slowdown: Slowdown) -> Slowdown:
    row = {"repository": slowdown.repository, "state": slowdown.state.value}
    row["body"] = msgspec.json.encode(slowdown).decode()
    if slowdown.id:
        connection.execute(update(slowdowns).filter_by(id=slowdown.id).values(row))
        return slowdown
    new = insert(slowdowns).values(row).returning(slowdowns.c.id)
    return structs.replace(slowdown, id=connection.execute(new).scalar_one())


def find(connection: Connection, **equal: object) -> list[Slowdown]:
    """By `id`, `repository` or `state`. Oldest first."""
    query = select(slowdowns.c.id, slowdowns.c.body).filter_by(**equal).order_by(slowdowns.c.id)
    return [
        structs.replace(msgspec.json.decode(body, type=Slowdown), id=number)
        for number, body in connection.execute(query)
    ]
