"""Keeps the list of files of each tree whose passes may serve another.

A run stores it as it starts. Its commit would not do: it may be gone later, and lacks the edits.
"""

import os
import zlib
from collections.abc import Iterable

from sqlalchemy import Connection, delete, select

from testyard.core.model.run import Run
from testyard.core.store.database import Database, upsert_into
from testyard.core.store.schema import runs, trees
from testyard.core.workspace.tree import TreeFile, digest_of

Files = dict[str, str]  # by path from the repository's top: git's mode and object id


def save_tree(connection: Connection, files: Iterable[TreeFile]) -> None:
    files = sorted(files, key=lambda file: file.path)
    text = "\0".join(part for file in files for part in (file.path, file.identity))
    new = upsert_into(connection, trees)
    row = new.values(digest=digest_of(files), files=zlib.compress(os.fsencode(text)))
    connection.execute(row.on_conflict_do_nothing())


def load_tree(connection: Connection, digest: str | None) -> Files | None:
    if not (packed := connection.scalar(select(trees.c.files).filter_by(digest=digest))):
        return None
    parts = os.fsdecode(zlib.decompress(packed)).split("\0")
    return dict(zip(parts[::2], parts[1::2], strict=False))


def tree_of(database: Database, run: Run) -> Files | None:
    with database.read() as connection:
        return load_tree(connection, run.provenance.tree)


def delete_unused_trees(connection: Connection) -> None:
    used = select(runs.c.tree).where(runs.c.pruned.is_(None), runs.c.tree.is_not(None))
    connection.execute(delete(trees).where(trees.c.digest.not_in(used)))
