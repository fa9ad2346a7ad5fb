"""The latest slowdowns and bisections, a page at a time."""

from typing import TypeVar

import msgspec
from msgspec import structs
from sqlalchemy import ColumnElement, Connection, Table, select

from testyard.core.store.schema import bisections, slowdowns
from testyard.slowdowns.bisection import Bisection
from testyard.slowdowns.model import Slowdown, State

T = TypeVar("T", Slowdown, Bisection)


def latest_slowdowns(
    connection: Connection,
    repository: str,
    limit: int,
    *,
    is_open: bool | None = None,
    before: int | None = None,
) -> list[Slowdown]:
    where = [slowdowns.c.repository == repository, slowdowns.c.id < (before or 2**31 - 1)]
    if is_open is not None:
        where.append((slowdowns.c.state == State.OPEN.value) == is_open)
    return _latest(connection, slowdowns, Slowdown, limit, where)


def latest_bisections(connection: Connection, repository: str, limit: int) -> list[Bisection]:
    where = [bisections.c.repository == repository]
    return _latest(connection, bisections, Bisection, limit, where)


def _latest(
    connection: Connection,
    table: Table,
    kind: type[T],
    limit: int,
    where: list[ColumnElement[bool]],
) -> list[T]:
    query = select(table.c.id, table.c.body).where(*where).order_by(table.c.id.desc())
    rows = connection.execute(query.limit(limit))
    return [structs.replace(msgspec.json.decode(body, type=kind), id=at) for at, body in rows]
