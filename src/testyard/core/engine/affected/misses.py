"""Keeps the failures that reuse would have hidden. Their files run until someone clears them."""

from sqlalchemy import Connection, select

from testyard.core.store.schema import misses


def missed_files(connection: Connection, repository: str, stage: str) -> set[str]:
    """As ids. Of a stage that has no units, any one means that all of it must run."""
    query = select(misses.c.file).filter_by(repository=repository, stage=stage, cleared=None)
    return set(connection.scalars(query))
