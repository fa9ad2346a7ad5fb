"""Stores runs with their plans, leases and attempts.

The engine creates a run here, and its owner reads it back at each tick. `results` holds what it
came to once it has ended.
"""

import hashlib
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, bindparam, false, insert, select, update

from testyard.core.executors import sized
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, decode_step
from testyard.core.model.request import Request
from testyard.core.model.run import Attempt, Provenance, Purpose, Run, Snapshot
from testyard.core.store.database import Database
from testyard.core.store.schema import attempts, environments, plans, runs
from testyard.core.store.upgrade import upgraded

Packages = dict[str, str]  # name to version
# Gets a new run's id, and stores what must be stored with it. If it raises, there is no run.
Alongside = Callable[[Connection, int], None]
# Built once, since each tick of each run asks.
_CANCEL_REQUESTED = select(runs.c.cancel_requested).where(runs.c.id == bindparam("run"))
# The number of an imported run says nothing of its age.
LATEST_FIRST = (runs.c.created.desc(), runs.c.id.desc())
RUNS_READ = 50  # the latest of a branch, which serve as its baseline and which pruning spares


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        plan: Plan,
        provenance: Provenance,
        root: Path,
        python: str,
        seed: int,
        snapshot: Snapshot | None = None,
        alongside: Alongside | None = None,
    ) -> Run:
        values = {"python": python, "seed": seed, "created": time.time(), "root": str(root)}
        values |= msgspec.structs.asdict(provenance) | {"scope": plan.request.scope}
        values["snapshot"] = msgspec.json.encode(snapshot).decode() if snapshot else None
        with self._database.write() as connection:
            new = insert(runs).values(**values, cancel_requested=False).returning(runs.c.id)
            run_id = connection.execute(new).scalar_one()
            packed = zlib.compress(msgspec.json.encode(plan), 1)
            connection.execute(insert(plans).values(run=run_id, plan=packed))
            if alongside:
                alongside(connection, run_id)
        return self.get(run_id)

    def get(self, run_id: int) -> Run:
        with self._database.read() as connection:
            query = select(runs, plans.c.plan).join(plans).where(runs.c.id == run_id)
            row = connection.execute(query).mappings().first()
        if row is None:
            raise UsageError(f"there is no run {run_id}", "List them with: testyard show --list")
        plan = msgspec.json.decode(zlib.decompress(row["plan"]), type=Plan, dec_hook=decode_step)
        fields = _fields(row) | {
            "plan": sized(upgraded(plan)),
            "provenance": msgspec.convert(_fields(row), Provenance),
            "snapshot": row["snapshot"] and msgspec.json.decode(row["snapshot"]),
        }
        return msgspec.convert(fields, Run, dec_hook=lambda _, path: Path(path))

    def latest(self, repository: str, root: Path, limit: int, by_time: bool) -> list[int]:
        """Those that began last, or else those that were stored last, which an import may be."""
        order = LATEST_FIRST if by_time else (runs.c.id.desc(),)
        ours = (runs.c.repository == repository) | (runs.c.root == str(root))
        ours &= runs.c.purpose != Purpose.BISECTION
        with self._database.read() as connection:
            return list(
                connection.scalars(select(runs.c.id).where(ours).order_by(*order).limit(limit))
            )

    def holder(self, run_id: int) -> tuple[str | None, float | None]:
        """Who has the lease, and until when."""
        with self._database.read() as connection:
            query = select(runs.c.owner, runs.c.lease_until).filter_by(id=run_id)
            owner, until = connection.execute(query).one()
        return owner, until

    def lease(
        self, run_id: int, owner: str, seconds: float, is_dead: Callable[[str], bool]
    ) -> str | None:
        """Take or renew the lease. Returns the other owner who holds it, if one does."""
        with self._database.write() as connection:
            query = select(runs.c.owner, runs.c.lease_until).where(runs.c.id == run_id)
            holder, until = connection.execute(query).one()
            if holder not in (None, owner) and until > time.time() and not is_dead(holder):
                return str(holder)
            _set(connection, run_id, owner=owner, lease_until=time.time() + seconds)
        return None

    def release(self, run_id: int, owner: str) -> None:
        with self._database.write() as connection:
            mine = update(runs).where(runs.c.id == run_id, runs.c.owner == owner)
            connection.execute(mine.values(owner=None, lease_until=None))

    def request_cancel(self, run_id: int) -> None:
        with self._database.write() as connection:
            request_cancel(connection, run_id)

    def is_cancel_requested(self, run_id: int) -> bool:
        with self._database.read() as connection:
            return bool(connection.scalar(_CANCEL_REQUESTED, {"run": run_id}))

    def mark_edited(self, run: Run) -> Run:
        with self._database.write() as connection:
            _set(connection, run.id, edited=True)
        origin = msgspec.structs.replace(run.provenance, edited=True)
        return msgspec.structs.replace(run, provenance=origin)

    def reopen(self, run_id: int) -> None:
        with self._database.write() as connection:
            if connection.scalar(select(runs.c.pruned).where(runs.c.id == run_id)):
                raise UsageError(f"the files of run {run_id} have been pruned", "Start a new run.")
            _set(connection, run_id, cancel_requested=False, verdict=None)

    def attempts(self, run_id: int) -> list[Attempt]:
        with self._database.read() as connection:
            query = select(attempts).where(attempts.c.run == run_id).order_by(attempts.c.number)
            rows = connection.execute(query).mappings().all()
        home = self._database.home
        return [msgspec.convert(_fields(r), Attempt, dec_hook=lambda _, p: home / p) for r in rows]

    def faults_by_node(self, since: float) -> dict[str, list[str]]:
        """Why attempts were lost through each node's fault, in all runs."""
        query = select(attempts.c.faulty_node, attempts.c.reason).where(
            attempts.c.faulty_node > "",  # SQLite uses no index for IS NOT NULL
            attempts.c.ended > since,
        )
        faults: dict[str, list[str]] = {}
        with self._database.read() as connection:
            for node, reason in connection.execute(query.order_by(attempts.c.ended)):
                faults.setdefault(node, []).append(reason)
        return faults

    def add_attempt(self, attempt: Attempt, packages: Packages | None = None) -> None:
        with self._database.write() as connection:
            connection.execute(insert(attempts).values(self._row(connection, attempt, packages)))

    def update_attempt(self, attempt: Attempt, packages: Packages | None = None) -> None:
        with self._database.write() as connection:
            row = self._row(connection, attempt, packages)
            key = (attempts.c[name] == row[name] for name in ("run", "shard", "number"))
            connection.execute(update(attempts).where(*key).values(row))

    def _row(
        self, connection: Connection, attempt: Attempt, packages: Packages | None
    ) -> dict[str, object]:
        return msgspec.structs.asdict(attempt) | {
            "folder": portable(attempt.folder, self._database.home),
            "state": attempt.state.value,
            "environment": _environment(connection, packages) if packages else None,
        }


class _Asked(msgspec.Struct):
    """A plan without its stages, which may be large."""

    request: Request


def request_of(connection: Connection, run_id: int) -> Request:
    packed = connection.execute(select(plans.c.plan).filter_by(run=run_id)).scalar_one()
    return msgspec.json.decode(zlib.decompress(packed), type=_Asked).request


def request_cancel(connection: Connection, run_id: int) -> None:
    _set(connection, run_id, cancel_requested=True)


def portable(path: Path, home: Path) -> str:
    """Relative to the state's folder if inside it, so that the folder can be moved."""
    return str(path.relative_to(home) if path.is_relative_to(home) else path)


def _fields(row: Mapping[Any, Any]) -> dict[str, Any]:
    # SQLAlchemy's keys are a subclass of str, which msgspec refuses.
    return {str(name): value for name, value in row.items()}


def _set(connection: Connection, run_id: int, **values: object) -> None:
    connection.execute(update(runs).where(runs.c.id == run_id).values(values))


def _environment(connection: Connection, packages: Packages) -> str:
    text = msgspec.json.encode(packages, order="sorted")
    digest = hashlib.sha256(text).hexdigest()[:32]
    if not connection.scalar(select(environments.c.digest).where(environments.c.digest == digest)):
        connection.execute(insert(environments).values(digest=digest, packages=text.decode()))
    return digest


def usable_by(run: Run) -> ColumnElement[bool]:
    """The other runs that this one may go by. A pull request's serve only that pull request."""
    origin = run.provenance
    counts = runs.c.change == origin.change if origin.change else false()
    # A bisection takes only its own: an older build would hide what has changed outside the tree.
    if origin.purpose != Purpose.BISECTION:
        counts |= runs.c.change.is_(None) & runs.c.trusted
    return (runs.c.repository == origin.repository) & (runs.c.id != run.id) & counts
