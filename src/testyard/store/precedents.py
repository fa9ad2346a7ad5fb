"""The gated metrics of earlier runs, from which baselines are made."""

import time

from sqlalchemy import Connection, delete, insert, select

from testyard.model.gate import HISTORY_SECONDS, Precedent, compare
from testyard.model.pipeline import Purpose
from testyard.model.results import Outcome, Report
from testyard.model.run import Run
from testyard.store.schema import precedents


def load_precedents(
    connection: Connection, repository: str, branch: str, settings: str, metric: str
) -> list[Precedent]:
    """Oldest first. Only the server keeps branches apart: elsewhere `branch` is empty."""
    columns = precedents.c
    query = (
        select(columns.run, columns.at, columns.value, columns.merged)
        .filter_by(repository=repository, branch=branch, settings=settings, metric=metric)
        .where(columns.at > time.time() - HISTORY_SECONDS)
        .order_by(columns.run)
    )
    return [Precedent(*row) for row in connection.execute(query)]


def save_precedents(connection: Connection, run: Run, report: Report) -> None:
    """Before a merge a regression is none of the base's, so it is not kept even if it passes."""
    origin, gates = run.provenance, {stage.name: stage.gates for stage in run.plan.stages}
    if not origin.trusted or not any(gates.values()):
        return
    rows = []
    for result in (one for one in report.tests if one.outcome in (Outcome.PASSED, Outcome.FLAKY)):
        gate = gates[result.stage].get(result.id)
        comparisons = compare(gate, result.metrics) if gate and gate.feeds_baselines else []
        if gate and (gate.merged or all(one.state != "warned" for one in comparisons)):
            rows += [
                {
                    "repository": origin.repository,
                    "branch": origin.branch if origin.purpose == Purpose.BRANCH else "",
                    "settings": one.limit.settings,
                    "metric": one.limit.metric.rpartition("/")[2],
                    "run": run.id,
                    "at": run.created,
                    "value": one.measured.value,
                    "merged": gate.merged,
                }
                for one in comparisons
            ]
    is_spent = (precedents.c.at < time.time() - HISTORY_SECONDS) | (precedents.c.run == run.id)
    connection.execute(delete(precedents).where(is_spent))
    if rows:
        connection.execute(insert(precedents), rows)
