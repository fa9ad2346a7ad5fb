"""Opens the database and brings its schema up to date."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, inspect, text
from sqlalchemy.exc import DatabaseError, OperationalError

from testyard.model.errors import UsageError
from testyard.store.schema import REVISION

FILE = "testyard.db"
_PATIENCE = 120  # seconds to wait for another process's write


class Database:
    def __init__(self, home: Path) -> None:
        self.home = home
        # SQLite's default journal, since write-ahead logging does not work across NFS clients.
        url = URL.create("sqlite", database=str(home / FILE))
        self._engine = create_engine(url, connect_args={"timeout": _PATIENCE})
        event.listen(self._engine, "connect", _take_over_transactions)
        with self.read() as connection:
            is_current = _revision(connection) == REVISION
        if not is_current:
            self._migrate()

    def read(self) -> contextlib.AbstractContextManager[Connection]:
        return self._transaction("BEGIN")

    def write(self) -> contextlib.AbstractContextManager[Connection]:
        # Takes the lock at once: a reader that turns writer would fail instead of waiting.
        return self._transaction("BEGIN IMMEDIATE")

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except DatabaseError as error:
            if type(error) not in (DatabaseError, OperationalError):  # the rest are our own faults
                raise
            fix = "Check its disk's space and permissions. Moving it away loses only the history."
            raise UsageError(f"cannot use {self.home / FILE}: {error.orig}", fix) from None

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option("script_location", "testyard.store:migrations")
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        with self.write() as connection:
            if _revision(connection) not in (None, *known):
                message = f"{self.home / FILE} was written by a newer testyard"
                raise UsageError(
                    message, "Upgrade testyard, or set TESTYARD_HOME to another folder."
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def _take_over_transactions(connection: Any, _: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA foreign_keys = ON")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
