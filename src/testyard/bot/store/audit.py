"""The audit log: every change of a gate and every person's word. Entries are only ever added."""

from msgspec import Struct, convert, structs
from sqlalchemy import Connection, insert, select

from testyard.core.store.schema import audit


class AuditEntry(Struct, frozen=True, kw_only=True):
    at: float
    repository: str
    pull: int | None
    sha: str
    branch: str  # that the commit is to be merged into
    state: str  # the gate's, or "approved", "accepted" or "overridden"
    ground: str  # "run", "reuse", "override" or "approval"; empty if the gate is not green
    who: str | None
    run: int | None
    text: str


def add(connection: Connection, entry: AuditEntry) -> None:
    connection.execute(insert(audit).values(structs.asdict(entry)))


def entries(connection: Connection, **equal: object) -> list[AuditEntry]:
    """Oldest first."""
    rows = connection.execute(select(audit).filter_by(**equal).order_by(audit.c.id))
    return [convert(row, AuditEntry, from_attributes=True) for row in rows]


def latest(
    connection: Connection, limit: int, before: int | None, **equal: object
) -> dict[int, AuditEntry]:
    """By their numbers, latest first."""
    query = select(audit).filter_by(**equal).where(audit.c.id < (before or 2**31 - 1))
    rows = connection.execute(query.order_by(audit.c.id.desc()).limit(limit))
    return {row.id: convert(row, AuditEntry, from_attributes=True) for row in rows}
