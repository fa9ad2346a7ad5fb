"""The audit log: every change of a gate and every person's word. Entries are only ever added."""

from msgspec import Struct, structs
from sqlalchemy import Connection, insert, select

from testyard.core.store.schema import audit


class Entry(Struct, frozen=True, kw_only=True):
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


def add(connection: Connection, entry: Entry) -> None:
    connection.execute(insert(audit).values(structs.asdict(entry)))


def entries(connection: Connection, **equal: object) -> list[Entry]:
    """Oldest first."""
    names = Entry.__struct_fields__
    query = select(*(audit.c[name] for name in names)).filter_by(**equal).order_by(audit.c.id)
    return [Entry(**dict(zip(names, row, strict=True))) for row in connection.execute(query)]


def latest(
    connection: Connection, limit: int, before: int | None, **equal: object
) -> dict[int, Entry]:
    """By their numbers, latest first."""
    query = select(audit).filter_by(**equal).where(audit.c.id < (before or 2**31 - 1))
    rows = connection.execute(query.order_by(audit.c.id.desc()).limit(limit)).mappings()
    return {r["id"]: Entry(**{name: r[name] for name in Entry.__struct_fields__}) for r in rows}
