"""Stores a run's verdict and what it taught: both or neither."""

import time
from collections.abc import Mapping

from msgspec import structs
from sqlalchemy import Connection

from testyard.engine.learning import learn, newly_skipped
from testyard.engine.summary import fixture_results, summarize
from testyard.engine.verdict import Ledgers, by_stage
from testyard.model.results import Remark, Report
from testyard.model.run import Attempt, Run
from testyard.store.cost_totals import counting
from testyard.store.database import Database
from testyard.store.history import load_history, save_history
from testyard.store.past_values import save_past_values
from testyard.store.results import save_report
from testyard.store.reuse import Record, save_record
from testyard.store.runs import Runs
from testyard.store.stage_results import save_stage_result


def conclude(
    database: Database, run: Run, ledgers: Ledgers, report: Report, records: Mapping[str, Record]
) -> Report:
    attempts = Runs(database).attempts(run.id)
    with database.write() as connection, counting(connection, run.id):
        remarks = (*report.remarks, *_save_stages(connection, run, attempts, ledgers, report))
        for name, record in records.items():
            save_record(connection, run.id, name, record)
        seconds = report.seconds or time.time() - run.created
        report = structs.replace(report, run=run.id, seconds=seconds, remarks=remarks)
        save_past_values(connection, run, report)
        save_report(connection, database.home, run, report)
    return report


def _save_stages(
    connection: Connection, run: Run, attempts: list[Attempt], ledgers: Ledgers, report: Report
) -> list[Remark]:
    """Their summaries and what they taught. Returns what history has to say of their results."""
    repository, reports = run.provenance.repository, by_stage(run.plan, report)
    kinds = {stage.hardware for stage in run.plan.stages}
    known = {hardware: load_history(connection, repository, hardware) for hardware in kinds}
    remarks: list[Remark] = []
    for stage in run.plan.stages:
        own, history = reports[stage.name], known[stage.hardware]
        remarks += newly_skipped(stage, tuple(own.results), history)
        launched = [one for one in attempts if one.stage == stage.name]
        summary = summarize(run.plan, stage, own, launched, ledgers, history)
        save_stage_result(connection, run.id, summary, fixture_results(stage, ledgers))
        if run.provenance.trusted:
            save_history(connection, repository, stage.hardware, learn(stage, ledgers, history))
    return remarks
