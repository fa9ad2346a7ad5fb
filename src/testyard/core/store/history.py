"""Stores what runs teach later ones: estimates and collections, and the past values of benchmarks.

The end of a run saves both, and they are loaded for the planner. History is kept for each
repository and kind of hardware. Baselines are made from the past values.
"""

import time
from collections.abc import Collection
from typing import Any, get_args

import msgspec
from sqlalchemy import Connection, delete, insert, select

from testyard.core.model.history import History
from testyard.core.model.metrics import PastValue, compare
from testyard.core.model.results import PASSES, Report
from testyard.core.model.run import Purpose, Run
from testyard.core.store.database import upsert_into, write_in_batches
from testyard.core.store.schema import history, past_values

_VALUES_KEPT_FOR = 90 * 86400
_LONGEST_NAME = 2000  # PostgreSQL cannot index much more
_DECODERS = {
    field.name: msgspec.json.Decoder(get_args(field.type)[1]).decode
    for field in msgspec.structs.fields(History)
}


def load_history(
    connection: Connection, repository: str, hardware: str, only: Collection[str] = _DECODERS
) -> History:
    """`only` names the fields to fill."""
    query = select(history.c.field, history.c.name, history.c.value).where(
        history.c.repository == repository,
        history.c.hardware == hardware,
        history.c.field.in_(only),
    )
    fields: dict[str, dict[str, Any]] = {field: {} for field in _DECODERS}
    for rows in connection.execute(query).partitions(1000):
        for field, name, value in rows:
            fields[field][name] = _DECODERS[field](value)
    return History(**fields)


def save_history(connection: Connection, repository: str, hardware: str, changes: History) -> None:
    """Replaces the items that `changes` holds, and leaves the others."""
    key: dict[str, object] = {"repository": repository, "hardware": hardware}
    encode = msgspec.json.Encoder().encode
    rows = (
        key | {"field": field, "name": name, "value": encode(value).decode()}
        for field, items in msgspec.structs.asdict(changes).items()
        for name, value in items.items()
        if len(name.encode()) <= _LONGEST_NAME
    )
    new = upsert_into(connection, history)
    changed = {"value": new.excluded.value}
    upsert = new.on_conflict_do_update(index_elements=history.primary_key, set_=changed)
    write_in_batches(connection, upsert, rows)


def load_past_values(
    connection: Connection, repository: str, branch: str, settings: str, metric: str
) -> list[PastValue]:
    """Oldest first. Only the server keeps branches apart: elsewhere `branch` is empty."""
    columns = past_values.c
    query = (
        select(columns.run, columns.at, columns.value, columns.merged)
        .filter_by(repository=repository, branch=branch, settings=settings, metric=metric)
        .where(columns.at > time.time() - _VALUES_KEPT_FOR)
        .order_by(columns.run)
    )
    return [PastValue(*row) for row in connection.execute(query)]


def save_past_values(connection: Connection, run: Run, report: Report) -> None:
    """Before a merge a regression is none of the base's, so it is not kept even if it passes.

    Uncommitted edits are not merged, whatever the run was called.
    """
    origin, thresholds = run.provenance, {stage.name: stage.thresholds for stage in run.plan.stages}
    if not origin.trusted or not any(thresholds.values()):
        return
    rows = []
    for result in (one for one in report.tests if one.outcome in PASSES):
        own = thresholds[result.stage].get(result.id)
        comparisons = compare(own, result.metrics) if own and own.feeds_baselines else []
        merged = bool(own and own.merged and not origin.edited)
        if merged or all(one.state != "warned" for one in comparisons):
            rows += [
                {
                    "repository": origin.repository,
                    "branch": origin.branch if origin.purpose == Purpose.BRANCH else "",
                    "settings": one.limit.settings,
                    "metric": one.limit.metric.rpartition("/")[2],
                    "run": run.id,
                    "at": run.created,
                    "value": one.measured.value,
                    "merged": merged,
                }
                for one in comparisons
            ]
    is_spent = (past_values.c.at < time.time() - _VALUES_KEPT_FOR) | (past_values.c.run == run.id)
    connection.execute(delete(past_values).where(is_spent))
    if rows:
        connection.execute(insert(past_values), rows)
