"""Stores a build as an ended run. It has no tree and leaves no record, so nothing can reuse it."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.engine.inputs import digest_of, note_inputs
from testyard.core.engine.verdict import StageReport
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request, Selection
from testyard.core.model.results import Outcome, Remark, Report, Severity, StageResult, Verdict
from testyard.core.model.run import Provenance, Purpose, Run
from testyard.core.model.units import count
from testyard.core.store.cost_totals import counting
from testyard.core.store.database import Database
from testyard.core.store.results import save_report, save_stage_result
from testyard.core.store.runs import Runs
from testyard.importers.history import store
from testyard.importers.history.builds import Build, BuiltStage


def report_of(build: Build, stages: Sequence[BuiltStage]) -> Report:
    tests = [result for stage in stages for result in stage.results]
    first, *others = build.files
    more = f" and {count(len(others), 'more file')}" if others else ""
    remarks = [Remark(Severity.NOTE, f"imported from {first.path}{more}")]
    if not any(one.outcome in (Outcome.PASSED, Outcome.FLAKY, Outcome.REUSED) for one in tests):
        remarks.append(Remark(Severity.INCOMPLETE, "no test passed"))
    return Report(
        verdict=StageReport(tests, remarks).verdict,
        seconds=max(seconds for stage in stages for seconds in stage.shard_seconds),
        tests=tuple(tests),
        remarks=tuple(remarks),
    )


def store_build(
    database: Database, repository: str, build: Build, stages: Sequence[BuiltStage], report: Report
) -> int:
    # Nothing says that its reports are all there were, so it is partial.
    request = Request(selection=Selection(stage_list=tuple(one.plan.name for one in stages)))
    plan = Plan(request=request, stages=tuple(one.plan for one in stages))
    origin = Provenance(
        repository=repository, commit=build.commit, branch=build.branch, purpose=Purpose.IMPORTED
    )
    run = Run(
        id=0, plan=plan, provenance=origin, root=Path(), python="", seed=0, created=build.began
    )

    def end(connection: Connection, run_id: int) -> None:
        store.claim(connection, repository, run_id, build.began, [f.digest for f in build.files])
        with counting(connection, run_id):
            for stage in stages:
                # So that a test which fails and passes on one commit counts as flaky.
                inputs = build.commit and digest_of(
                    (build.commit, stage.plan.name, stage.plan.hardware)
                )
                note_inputs(connection, run_id, stage.plan.name, inputs)
                save_stage_result(connection, run_id, _summary(stage))
            save_report(connection, database.home, structs.replace(run, id=run_id), report)

    return Runs(database).create(plan, origin, run.root, run.python, run.seed, alongside=end).id


def _summary(built: BuiltStage) -> StageResult:
    """A report leaves out the start of its job, so its time compares only with other reports'."""
    plan, results = built.plan, built.results
    verdict = StageReport(results, []).verdict
    ran_once = all(one.attempts < 2 and one.outcome is not Outcome.REUSED for one in results)
    return StageResult(
        stage=plan.name,
        pool=plan.pool.name,
        hardware=plan.hardware,
        gpus=plan.devices * plan.config.nodes,
        shards=len(built.shard_seconds),
        verdict=verdict,
        tests=len(results),
        failed=sum(one.outcome.is_failure for one in results),
        seconds=sum(built.shard_seconds),
        longest=max(built.shard_seconds),
        budget=plan.config.budget,
        retried=sum(one.retried for one in results),
        is_whole=ran_once and verdict is Verdict.PASSED,
    )
