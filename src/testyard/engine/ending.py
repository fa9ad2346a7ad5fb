"""Stores a run's verdict and what it taught: both or neither."""

import time
from collections.abc import Mapping

from msgspec import structs

from testyard.engine.learning import learn, newly_skipped
from testyard.engine.verdict import Ledgers
from testyard.model.results import Report
from testyard.model.run import Run
from testyard.store.database import Database
from testyard.store.history import load_history, save_history
from testyard.store.results import save_report
from testyard.store.reuse import Record, save_record


def conclude(
    database: Database, run: Run, ledgers: Ledgers, report: Report, records: Mapping[str, Record]
) -> Report:
    repository, remarks = run.provenance.repository, report.remarks
    with database.write() as connection:
        kinds = {stage.hardware for stage in run.plan.stages}
        known = {hardware: load_history(connection, repository, hardware) for hardware in kinds}
        for stage in run.plan.stages:
            remarks += tuple(newly_skipped(stage, report.tests, known[stage.hardware]))
            if run.provenance.trusted:
                changes = learn(stage, ledgers, known[stage.hardware])
                save_history(connection, repository, stage.hardware, changes)
        for name, record in records.items():
            save_record(connection, run.id, name, record)
        seconds = report.seconds or time.time() - run.created
        report = structs.replace(report, run=run.id, seconds=seconds, remarks=remarks)
        save_report(connection, database.home, run, report)
    return report
