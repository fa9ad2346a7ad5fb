"""Bisections, with their samples."""

import msgspec
from msgspec import structs
from sqlalchemy import Connection, insert, select, update

from testyard.core.store.schema import bisections, runs
from testyard.slowdowns.bisection import Bisection


def save(connection: Connection, bisection: Bisection) -> Bisection:
    row = {
        "repository": bisection.repository,
        "slowdown": bisection.slowdown,
        "has_ended": bisection.answer is not None,
        "body": msgspec.json.encode(bisection).decode(),
    }
    if bisection.id:
        connection.execute(update(bisections).filter_by(id=bisection.id).values(row))
        return bisection
    new = insert(bisections).values(row).returning(bisections.c.id)
    return structs.replace(bisection, id=connection.execute(new).scalar_one())


def samples_under_way(connection: Connection) -> dict[int, str]:
    """The runs that a server must see through, each with its repository."""
    own = (one for one in find(connection, has_ended=False) if one.by_server)
    if not (pending := [one.pending_run for one in own if one.pending_run]):
        return {}
    query = select(runs.c.id, runs.c.repository).where(runs.c.id.in_(pending))
    return {row.id: row.repository for row in connection.execute(query.filter_by(verdict=None))}


def find(connection: Connection, **equal: object) -> list[Bisection]:
    """By `id`, `repository`, `slowdown` or `has_ended`. Oldest first."""
    query = select(bisections.c.id, bisections.c.body).filter_by(**equal).order_by(bisections.c.id)
    return [
        structs.replace(msgspec.json.decode(body, type=Bisection), id=number)
        for number, body in connection.execute(query)
    ]
