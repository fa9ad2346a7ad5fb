"""Reads history without SQLAlchemy, whose import would take longer than a whole plan."""

import contextlib
import sqlite3
from pathlib import Path

import msgspec

from testyard.core.model.history import History
from testyard.core.store.revision import FILE, REVISION

# SQLite joins each field's items into one JSON object, which is decoded at a stroke.
_QUERY = """
    SELECT json_quote(field) || ':{' || group_concat(json_quote(name) || ':' || value) || '}'
    FROM history WHERE repository = ? AND hardware = ? GROUP BY field
"""


def peek_history(home: Path, repository: str, hardware: str) -> History | None:
    """None if the database needs more care: `Database` then waits, migrates or explains."""
    uri = f"{(home / FILE).as_uri()}?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            versions = database.execute("SELECT version_num FROM alembic_version").fetchall()
            if versions == [(REVISION,)]:
                fields = (field for (field,) in database.execute(_QUERY, (repository, hardware)))
                return msgspec.json.decode(f"{{{','.join(fields)}}}", type=History)
    except sqlite3.Error:
        pass
    return None
