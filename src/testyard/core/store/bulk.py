"""Writes many plain rows. SQLAlchemy's work on each would take longer than the database's."""

import itertools
from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, Table

_BATCH = 5000


def insert_rows(
    connection: Connection,
    table: Table,
    columns: Sequence[str],
    rows: Iterable[tuple[object, ...]],
    replace: str | None = None,
) -> None:
    """With `replace`, a row whose primary key is taken sets that column instead."""
    quote = connection.dialect.identifier_preparer.quote
    mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
    names, marks = ", ".join(map(quote, columns)), ", ".join(mark for _ in columns)
    statement = f"INSERT INTO {quote(table.name)} ({names}) VALUES ({marks})"
    if replace:
        key, column = ", ".join(quote(one.name) for one in table.primary_key), quote(replace)
        statement += f" ON CONFLICT ({key}) DO UPDATE SET {column} = excluded.{column}"
    pending = iter(rows)
    while batch := list(itertools.islice(pending, _BATCH)):
        connection.exec_driver_sql(statement, batch)
