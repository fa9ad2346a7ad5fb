"""Stores a run's verdict and what it taught: both or neither."""

import time
from collections.abc import Mapping

from msgspec import structs

from testyard.engine.learning import learn, newly_skipped
from testyard.engine.summary import fixture_results, summarize
from testyard.engine.verdict import Ledgers, by_stage
from testyard.model.results import Report
from testyard.model.run import Run
from testyard.store.cost_totals import counting
from testyard.store.database import Database
from testyard.store.history import load_history, save_history
from testyard.store.precedents import save_precedents
from testyard.store.results import save_report
from testyard.store.reuse import Record, save_record
from testyard.store.runs import Runs
from testyard.store.stage_results import save_stage_result


def conclude(
    database: Database, run: Run, ledgers: Ledgers, report: Report, records: Mapping[str, Record]
) -> Report:
    repository, remarks = run.provenance.repository, report.remarks
    attempts, reports = Runs(database).attempts(run.id), by_stage(run.plan, report)
    with database.write() as connection, counting(connection, run.id):
        kinds = {stage.hardware for stage in run.plan.stages}
        known = {hardware: load_history(connection, repository, hardware) for hardware in kinds}
        for stage in run.plan.stages:
            own, history = reports[stage.name], known[stage.hardware]
            remarks += tuple(newly_skipped(stage, tuple(own.results), history))
            launched = [one for one in attempts if one.stage == stage.name]
            summary = summarize(run.plan, stage, own, launched, ledgers, history)
            save_stage_result(connection, run.id, summary, fixture_results(stage, ledgers))
            if run.provenance.trusted:
                changes = learn(stage, ledgers, history)
                save_history(connection, repository, stage.hardware, changes)
        for name, record in records.items():
            save_record(connection, run.id, name, record)
        seconds = report.seconds or time.time() - run.created
        report = structs.replace(report, run=run.id, seconds=seconds, remarks=remarks)
        save_precedents(connection, run, report)
        save_report(connection, database.home, run, report)
    return report
