"""Which JUnit files have been imported, and as which runs."""

from collections.abc import Collection

from sqlalchemy import Connection, delete, func, insert, select, update
from sqlalchemy.exc import IntegrityError

from testyard.core.model.errors import UsageError
from testyard.core.store.cost_totals import counting
from testyard.core.store.schema import (
    imported_files,
    metrics,
    plans,
    results,
    runs,
    stage_inputs,
    stage_results,
)


def runs_by_file(connection: Connection, repository: str) -> dict[str, int]:
    """By the file's digest."""
    query = select(imported_files.c.digest, imported_files.c.run).filter_by(repository=repository)
    return dict(connection.execute(query).all())


def claim(
    connection: Connection, repository: str, run: int, began: float, digests: Collection[str]
) -> None:
    """Makes a new run that of these files, and dates it back to its build."""
    rows = [{"repository": repository, "digest": digest, "run": run} for digest in digests]
    try:
        connection.execute(insert(imported_files), rows)
    except IntegrityError:
        raise UsageError("another import has the same files", "Try again once it ends.") from None
    connection.execute(update(runs).filter_by(id=run).values(created=began))


def remove(connection: Connection, run: int) -> None:
    if connection.scalar(select(runs.c.pruned).filter_by(id=run)):
        raise UsageError(f"run {run} has been pruned, so its costs cannot be taken back")
    with counting(connection, run):
        for table in (imported_files, metrics, results, stage_inputs, stage_results, plans):
            connection.execute(delete(table).filter_by(run=run))
    connection.execute(delete(runs).filter_by(id=run))


def last_ran(connection: Connection, repository: str) -> dict[str, float]:
    """For each kind of hardware, when the latest run that feeds its estimates began."""
    query = (
        select(stage_results.c.hardware, func.max(runs.c.created))
        .join_from(stage_results, runs)
        .where(runs.c.repository == repository, runs.c.trusted)
        .group_by(stage_results.c.hardware)
    )
    return dict(connection.execute(query).all())
