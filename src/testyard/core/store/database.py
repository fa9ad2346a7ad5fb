"""Opens the database, brings its schema up to date, and hands out transactions.

Every other module of the store takes a `Database` or one of its connections. A full disk or a
database that does not answer raises `StoreError`: such an outage passes, and is never the fault of
the change under test.
"""

import contextlib
import errno
import importlib
import itertools
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import Connection, Table
from sqlalchemy.exc import ArgumentError, DatabaseError, OperationalError

from testyard.core.model.errors import UsageError
from testyard.core.model.units import MIB
from testyard.core.store import DATABASE_FILE
from testyard.core.store.schema import REVISION, metadata

_PATIENCE = 120  # seconds to wait for another process's write
_BATCH = 5000  # rows in one write
_MOST_ASKED = 500  # values in one `IN`
_T = TypeVar("_T")
_POSTGRES_READ = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
_POSTGRES_WRITE = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'testyard')})"
_version = sa.Table(  # as Alembic makes it
    "alembic_version",
    sa.MetaData(),
    sa.Column("version_num", sa.String(32)),
    sa.PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)
LEAST_ROOM = 32 * MIB
_MAKE_ROOM = "Make room, for instance with: testyard prune"


class StoreError(UsageError):
    """The database cannot be used just now."""


class Unreachable(StoreError):
    """PostgreSQL does not answer, and may well be restarting."""


class Database:
    """Writes take turns on either database, so that none acts on what another has changed."""

    def __init__(self, home: Path, url: str | None = None) -> None:
        """`home` holds the files, and without a PostgreSQL `url` the database too."""
        self.home = home
        file = home / DATABASE_FILE
        self._engine = _postgres(url) if url else _sqlite(file)
        self._name = self._engine.url.set(query={}).render_as_string() if url else file
        self._is_sqlite = not url
        # Threads queue here, since SQLite would have them sleep and try again.
        self._turn = threading.RLock() if self._is_sqlite else contextlib.nullcontext()
        with self.read() as connection:
            is_current = _revision(connection) == REVISION
        if not is_current and not self._create():
            self._migrate()

    def read(self) -> contextlib.AbstractContextManager[Connection]:
        return self._transaction("BEGIN" if self._is_sqlite else _POSTGRES_READ)

    def write(self) -> contextlib.AbstractContextManager[Connection]:
        # Takes the lock at once: a reader that turns writer would fail instead of waiting.
        return self._transaction("BEGIN IMMEDIATE" if self._is_sqlite else _POSTGRES_WRITE)

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        try:
            with self._turn, self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except DatabaseError as error:
            if type(error) not in (DatabaseError, OperationalError):  # the rest are our own faults
                raise
            fix = "Check its disk's space and permissions. Moving it away loses only the history."
            if self._is_sqlite and not self.home.exists():
                fix = "Its folder is gone, as after `git clean -x`. Set TESTYARD_HOME to another."
            elif not self._is_sqlite:
                fix = "Check that PostgreSQL runs, and the URL's host, account and database."
            kind = StoreError if self._is_sqlite else Unreachable
            raise kind(f"cannot use {self._name}: {error.orig}", fix) from None

    def _create(self) -> bool:
        """A new database needs no migrations, nor the time to import Alembic."""
        with self.write() as connection:
            if sa.inspect(connection).has_table(_version.name):
                return False
            metadata.create_all(connection, checkfirst=False)
            _version.create(connection)
            connection.execute(_version.insert().values(version_num=REVISION))
        return True

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        from testyard.core.store.cost_totals import count_if_empty

        config = Config()
        config.set_main_option("script_location", "testyard.core.store:migrations")
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        with self.write() as connection:
            if _revision(connection) not in (None, *known):
                fix = "Upgrade testyard, or set TESTYARD_HOME to another folder."
                raise UsageError(f"{self._name} was written by a newer testyard", fix)
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
            count_if_empty(connection)


def upsert_into(connection: Connection, table: Table) -> Any:
    """Each dialect has its own `ON CONFLICT`. The one in use has been imported already."""
    return importlib.import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)


def batches(items: Iterable[_T], size: int = _MOST_ASKED) -> Iterator[list[_T]]:
    pending = iter(items)
    while batch := list(itertools.islice(pending, size)):
        yield batch


def write_in_batches(
    connection: Connection, statement: sa.Executable, rows: Iterable[Mapping[str, object]]
) -> None:
    """A run can have 100,000 results, whose rows would take much memory all at once."""
    for batch in batches(rows, _BATCH):
        connection.execute(statement, batch)


def is_out_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def require_room(folder: Path) -> None:
    """For work that git does, whose errors have many wordings."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < LEAST_ROOM:  # some file systems tell no size
        raise StoreError(f"the disk of {folder} is full", _MAKE_ROOM) from None


@contextlib.contextmanager
def full_disk_as_outage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_out_of_room(error):
            raise
        message = f"cannot write {error.filename or 'a file'}: {error.strerror}"
        raise StoreError(message, _MAKE_ROOM) from None


def _sqlite(file: Path) -> sa.Engine:
    # The default journal, since write-ahead logging does not work across NFS clients.
    url = sa.URL.create("sqlite", database=str(file))
    engine = sa.create_engine(url, connect_args={"timeout": _PATIENCE})
    sa.event.listen(engine, "connect", _take_over_transactions)
    return engine


def _postgres(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
        if url.get_backend_name() in ("postgres", "postgresql"):
            return sa.create_engine(url.set(drivername="postgresql+psycopg"), pool_pre_ping=True)
    except ImportError:
        fix = "Install it with: pip install 'testyard[postgres]'"
        raise UsageError("PostgreSQL needs psycopg", fix) from None
    except (ArgumentError, ValueError):
        pass
    # The URL is not quoted, since it may hold a password.
    fix = "Write it as postgresql://USER@HOST/NAME. Without one, SQLite is used."
    raise UsageError("the database's URL is not one of PostgreSQL", fix)


def _take_over_transactions(connection: Any, _: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA foreign_keys = ON")


def _revision(connection: Connection) -> str | None:
    has_table = sa.inspect(connection).has_table(_version.name)
    return connection.scalar(sa.select(_version.c.version_num)) if has_table else None
