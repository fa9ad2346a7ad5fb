"""The audit log: every change of a gate and every person's word. Entries are only ever added."""

from msgspec import Struct, structs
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
    names = AuditEntry.__struct_fields__
    query = select(*(audit.c[name] for name in names)).filter_by(**equal).order_by(audit.c.id)
    return [AuditEntry(**dict(zip(names, row, strict=True))) for row in connection.execute(query)]


def latest(
    connection: Connection, limit: int, before: int | None, **equal: object
) -> dict[int, AuditEntry]:
    """By their numbers, latest first."""
    query = select(audit).filter_by(**equal).where(audit.c.id < (before or 2**31 - 1))
    rows = connection.execute(query.order_by(audit.c.id.desc()).limit(limit)).mappings()
    return {
        r["id"]: AuditEntry(**{name: r[name] for name in AuditEntry.__struct_fields__})
        for r in rows
    }
