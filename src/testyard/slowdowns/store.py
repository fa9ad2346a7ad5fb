"""Stores slowdowns and bisections. Each is one JSON value, beside the columns that find it."""

import time
from typing import TypeVar

import msgspec
from msgspec import structs
from sqlalchemy import Connection, Select, Table, insert, select, update

from testyard.core.engine.liveness import is_driven
from testyard.core.model.errors import UsageError
from testyard.core.model.results import Verdict
from testyard.core.model.run import WAIVER_TRIAL
from testyard.core.store.schema import bisections, runs, slowdowns
from testyard.slowdowns.model import Bisection, Slowdown, SlowdownState

T = TypeVar("T", Slowdown, Bisection)
_BETWEEN_SAMPLES = 120  # seconds in which the next one is checked out and planned
_SLOWDOWNS = select(slowdowns.c.id, slowdowns.c.body)
_BISECTIONS = select(bisections.c.id, bisections.c.body)


def save_slowdown(connection: Connection, slowdown: Slowdown) -> Slowdown:
    return _save(connection, slowdowns, slowdown, state=slowdown.state.value)


def find_slowdowns(connection: Connection, **equal: object) -> list[Slowdown]:
    """By `id`, `repository` or `state`. Oldest first."""
    return _load(connection, Slowdown, _SLOWDOWNS.filter_by(**equal).order_by(slowdowns.c.id))


def get_slowdown(connection: Connection, number: int) -> Slowdown:
    if not (found := find_slowdowns(connection, id=number)):
        raise UsageError(f"there is no slowdown {number}", "List them with: testyard slowdowns")
    return found[0]


def latest_slowdowns(
    connection: Connection,
    repository: str,
    limit: int,
    *,
    is_open: bool | None = None,
    before: int | None = None,
) -> list[Slowdown]:
    query = _SLOWDOWNS.filter_by(repository=repository).order_by(slowdowns.c.id.desc())
    query = query.where(slowdowns.c.id < (before or 2**31 - 1))
    if is_open is not None:
        query = query.where((slowdowns.c.state == SlowdownState.OPEN.value) == is_open)
    return _load(connection, Slowdown, query.limit(limit))


def save_bisection(connection: Connection, bisection: Bisection) -> Bisection:
    columns = {"slowdown": bisection.slowdown, "has_ended": bisection.answer is not None}
    return _save(connection, bisections, bisection, **columns)


def find_bisections(connection: Connection, **equal: object) -> list[Bisection]:
    """By `id`, `repository`, `slowdown` or `has_ended`. Oldest first."""
    return _load(connection, Bisection, _BISECTIONS.filter_by(**equal).order_by(bisections.c.id))


def latest_bisections(connection: Connection, repository: str, limit: int) -> list[Bisection]:
    query = _BISECTIONS.filter_by(repository=repository).order_by(bisections.c.id.desc())
    return _load(connection, Bisection, query.limit(limit))


def samples_under_way(connection: Connection) -> dict[int, str]:
    """The runs that a server must see through, each with its repository."""
    own = (one for one in find_bisections(connection, has_ended=False) if one.by_server)
    pending = runs.c.id.in_([one.pending_run for one in own if one.pending_run])
    query = select(runs.c.id, runs.c.repository).where(pending | (runs.c.change == WAIVER_TRIAL))
    return {row.id: row.repository for row in connection.execute(query.filter_by(verdict=None))}


def _save(connection: Connection, table: Table, value: T, **columns: object) -> T:
    row = {"repository": value.repository, "body": msgspec.json.encode(value).decode(), **columns}
    if value.id:
        connection.execute(update(table).filter_by(id=value.id).values(row))
        return value
    new = insert(table).values(row).returning(table.c.id)
    return structs.replace(value, id=connection.execute(new).scalar_one())


def _load(connection: Connection, kind: type[T], query: Select[int, str]) -> list[T]:
    rows = connection.execute(query).all()
    found = (structs.replace(msgspec.json.decode(body, type=kind), id=at) for at, body in rows)
    return [_as_it_stands(connection, _upgraded(one)) for one in found]


def _as_it_stands(connection: Connection, value: T) -> T:
    if not isinstance(value, Bisection):
        return value
    return structs.replace(value, is_stopped=not value.answer and _is_stopped(connection, value))


def _is_stopped(connection: Connection, bisection: Bisection) -> bool:
    """The server comes back to its own. A command that is interrupted cancels its sample."""
    last = max([bisection.created, *(one.ended for one in bisection.samples)])
    query = select(runs).filter_by(id=bisection.pending_run)
    run = connection.execute(query).first() if bisection.pending_run else None
    if run and not run.verdict:
        return not is_driven(run.created, run.owner, run.lease_until)
    if bisection.by_server:
        return False
    last = run.created + run.seconds if run else last
    return bool(run and run.verdict == Verdict.CANCELLED) or time.time() - last > _BETWEEN_SAMPLES


def _upgraded(value: T) -> T:
    """Earlier releases told a sample's fault only by the words of its reason."""
    if not isinstance(value, Bisection):
        return value
    faults = {"it failed": "failed", "it cannot be collected": "uncollected"}
    samples = (
        structs.replace(one, fault=one.fault or faults.get(one.reason.partition(":")[0], ""))
        for one in value.samples
    )
    return structs.replace(value, samples=tuple(samples))
