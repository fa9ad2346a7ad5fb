"""The limited metrics of earlier runs, from which baselines are made."""

import time

from sqlalchemy import Connection, delete, insert, select

from testyard.core.model.metrics import HISTORY_SECONDS, PastValue, compare
from testyard.core.model.results import PASSES, Report
from testyard.core.model.run import Purpose, Run
from testyard.core.store.schema import past_values


def load_past_values(
    connection: Connection, repository: str, branch: str, settings: str, metric: str
) -> list[PastValue]:
    """Oldest first. Only the server keeps branches apart: elsewhere `branch` is empty."""
    columns = past_values.c
    query = (
        select(columns.run, columns.at, columns.value, columns.merged)
        .filter_by(repository=repository, branch=branch, settings=settings, metric=metric)
        .where(columns.at > time.time() - HISTORY_SECONDS)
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
    is_spent = (past_values.c.at < time.time() - HISTORY_SECONDS) | (past_values.c.run == run.id)
    connection.execute(delete(past_values).where(is_spent))
    if rows:
        connection.execute(insert(past_values), rows)
