"""Stores a run's verdict and what it taught: both or neither."""

import time
from collections.abc import Mapping

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.engine.learning import flakes, learn
from testyard.core.engine.lost import LostTests
from testyard.core.engine.standing import Standing, failures_of, unlifted, untested
from testyard.core.engine.summary import fixture_results, summarize
from testyard.core.engine.verdict import Ledgers, by_stage, with_remarks
from testyard.core.model.history import History
from testyard.core.model.results import Remark, Report
from testyard.core.model.run import Attempt, Run
from testyard.core.store.cost_totals import counting
from testyard.core.store.database import Database
from testyard.core.store.failures import save_failures
from testyard.core.store.history import load_history, save_history
from testyard.core.store.past_values import save_past_values
from testyard.core.store.results import save_report
from testyard.core.store.reuse import Record, save_record
from testyard.core.store.runs import Runs
from testyard.core.store.stage_results import save_stage_result
from testyard.core.workspace.snapshot import TestedFiles
from testyard.worker.job import VERIFY


def conclude(
    database: Database,
    run: Run,
    ledgers: Ledgers,
    report: Report,
    records: Mapping[str, Record],
    standing: Mapping[str, Standing],
) -> Report:
    """`records` and `standing`, the failures that the run could lift, are by stage."""
    attempts = Runs(database).attempts(run.id)
    with TestedFiles(run) as files, database.write() as connection, counting(connection, run.id):
        lost = LostTests(run, ledgers, report, files)
        repository, kinds = run.provenance.repository, {one.hardware for one in run.plan.stages}
        known = {hardware: load_history(connection, repository, hardware) for hardware in kinds}
        report = with_remarks(run.plan, report, lost.settle(connection, known))
        report = _save_failures(connection, run, ledgers, report, standing, known)
        _save_stages(connection, run, attempts, ledgers, report, known)
        for name, record in records.items():
            save_record(connection, run.id, name, record)
        seconds = report.seconds or time.time() - run.created
        report = structs.replace(report, run=run.id, seconds=seconds)
        save_past_values(connection, run, report)
        save_report(connection, database.home, run, report)
    return report


def _save_failures(
    connection: Connection,
    run: Run,
    ledgers: Ledgers,
    report: Report,
    standing: Mapping[str, Standing],
    known: Mapping[str, History],
) -> Report:
    reports, remarks = by_stage(run.plan, report), list[Remark]()
    for stage in run.plan.stages:
        results, before = reports[stage.name].results, standing.get(stage.name, {})
        # Only a whole run has the tests that a crash had parted from those before it.
        is_whole = not run.plan.request.picks_tests
        liftable = {test: one for test, one in before.items() if is_whole or not one.ended_process}
        if not (is_whole and stage.whole):  # `verify` has then judged only a part
            liftable.pop(VERIFY, None)
        failures = failures_of(stage, ledgers, results, liftable)
        if run.provenance.trusted:
            news = flakes(stage, ledgers, failures.lifted, known[stage.hardware])
            save_history(connection, run.provenance.repository, stage.hardware, news)
        if run.plan.request.selection.accept_lost:
            lifted = (*failures.lifted, *untested(results, before))
            failures = structs.replace(failures, lifted=lifted)
        save_failures(connection, run.id, stage.name, failures)
        remarks += unlifted(stage.name, results, before, failures)
    return with_remarks(run.plan, report, remarks)


def _save_stages(
    connection: Connection,
    run: Run,
    attempts: list[Attempt],
    ledgers: Ledgers,
    report: Report,
    known: Mapping[str, History],
) -> None:
    """Their summaries and what they taught."""
    repository, reports = run.provenance.repository, by_stage(run.plan, report)
    for stage in run.plan.stages:
        own, history = reports[stage.name], known[stage.hardware]
        launched = [one for one in attempts if one.stage == stage.name]
        summary = summarize(run.plan, stage, own, launched, ledgers, history)
        save_stage_result(connection, run.id, summary, fixture_results(stage, ledgers))
        if run.provenance.trusted:
            save_history(connection, repository, stage.hardware, learn(stage, ledgers, history))
