"""An import from start to end: it stores each build as a run, and its durations as estimates."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct, structs
from sqlalchemy import Connection, bindparam, delete, func, insert, select, update
from sqlalchemy.exc import IntegrityError

from testyard.core.config.project import ProjectConfig
from testyard.core.engine.verdict import StageReport
from testyard.core.model.errors import UsageError
from testyard.core.model.history import SAMPLES_KEPT, History, Timing, members_by_key
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request, Selection
from testyard.core.model.results import (
    Outcome,
    Remark,
    Report,
    Severity,
    StageResult,
    Verdict,
    is_idle,
)
from testyard.core.model.run import Provenance, Purpose, Run
from testyard.core.model.stage import Stage
from testyard.core.model.units import count
from testyard.core.planning.planner import Planner
from testyard.core.store import schema
from testyard.core.store.cost_totals import counting
from testyard.core.store.database import Database
from testyard.core.store.history import load_history, save_history
from testyard.core.store.results import save_report, save_stage_result
from testyard.core.store.runs import Runs
from testyard.core.workspace.project import Project
from testyard.importers.junit.builds import (
    Builds,
    BuiltStage,
    CiBuild,
    ReportFile,
    ReportPath,
    StageFinder,
)
from testyard.importers.junit.naming import IN

_Samples = dict[str, list[tuple[float, float]]]  # by test: when each was taken, and its seconds


class ImportOptions(Struct, frozen=True, kw_only=True):
    repository: str
    began: float | None = None
    skip_broken: bool = False
    replace: bool = False
    dry_run: bool = False


class ImportedRun(Struct, frozen=True, kw_only=True):
    run: int | None  # None in a dry run
    commit: str | None
    branch: str | None
    time: float
    verdict: Verdict
    files: int
    hardware: dict[str, str]  # by stage
    counts: dict[str, int]
    example: str  # one of the ids


class ImportedHistory(Struct, frozen=True):
    runs: list[ImportedRun]
    known_files: int  # that an earlier import had
    notes: list[str]


def import_reports(
    database: Database,
    project: Project,
    config: ProjectConfig,
    planner: Planner,
    found: Sequence[ReportPath],
    options: ImportOptions,
    show: Callable[[ImportedRun], None],
) -> ImportedHistory:
    """Stores nothing unless every file can be read."""
    repository = options.repository
    with database.read() as connection:
        last_ran = _last_ran(connection, repository)
        known = _runs_by_file(connection, repository)
        placed_ids = _placed_ids(connection, repository)
    builds = Builds(project, StageFinder(config, last_ran), config.secrets, placed_ids)
    files = builds.read_files(found, options.skip_broken)
    if options.replace:
        _replace(database, repository, files, known, options.dry_run)
        new = files
    else:
        new = [one for one in files if one.digest not in known and one.former_digest not in known]
    groups = builds.group(new, options.began)
    builds.learn_names(groups)
    estimates, runs = _Estimates(), []
    try:
        for build in groups:
            stages = list(builds.stages_of(build))
            report, run = _report_of(build, stages), None
            if not options.dry_run:
                run = _store_build(database, repository, build, stages, report)
                for stage in stages:
                    estimates.add(build, stage)
            runs.append(_describe(run, build, stages, report))
            show(runs[-1])
    finally:  # also after Ctrl-C, since the next import leaves out what this one has stored
        members = estimates.members(planner)
        with database.write() as connection:
            estimates.save(connection, repository, last_ran, members)
    return ImportedHistory(runs, len(files) - len(new), builds.notes)


def _replace(
    database: Database,
    repository: str,
    files: list[ReportFile],
    known: dict[str, int],
    dry_run: bool,
) -> None:
    given = {digest for file in files for digest in (file.digest, file.former_digest)}
    earlier = {known[digest] for digest in given & known.keys()}
    for digest, run in known.items():
        if run in earlier and digest not in given:
            raise UsageError(f"run {run} was imported from more files than these", "Give them all.")
    if dry_run or not earlier:
        return
    with database.write() as connection:
        # All go first, since the table has no index by run and each run's removal reads it whole.
        stored = delete(schema.imported_files).filter_by(repository=repository)
        digests = [{"given": digest} for digest in given & known.keys()]
        connection.execute(stored.filter_by(digest=bindparam("given")), digests)
        for run in earlier:
            _remove_run(connection, run)


def _describe(
    run: int | None, build: CiBuild, stages: list[BuiltStage], report: Report
) -> ImportedRun:
    return ImportedRun(
        run=run,
        commit=build.commit,
        branch=build.branch,
        time=build.began,
        verdict=report.verdict,
        files=len(build.files),
        hardware={one.plan.name: one.plan.hardware for one in stages},
        counts=dict(Counter(result.outcome.value for result in report.tests)),
        example=report.tests[-1].id,
    )


def _report_of(build: CiBuild, stages: Sequence[BuiltStage]) -> Report:
    tests = [result for stage in stages for result in stage.results]
    first, *others = build.files
    more = f" and {count(len(others), 'more file')}" if others else ""
    remarks = [Remark(Severity.NOTE, f"imported from {first.path}{more}"), *build.unread]
    if not any(one.outcome in (Outcome.PASSED, Outcome.FLAKY, Outcome.REUSED) for one in tests):
        remarks.append(Remark(Severity.INCOMPLETE, "no test passed"))
    return Report(
        verdict=StageReport(tests, remarks).verdict,
        seconds=max(seconds for stage in stages for seconds in stage.shard_seconds),
        tests=tuple(tests),
        remarks=tuple(remarks),
    )


def _store_build(
    database: Database, repository: str, build: CiBuild, stages: list[BuiltStage], report: Report
) -> int:
    """As an ended run. It has no tree and leaves no record, so nothing can reuse it."""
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
        _note_files(connection, repository, run_id, build)
        with counting(connection, run_id):
            for stage in stages:
                save_stage_result(connection, run_id, _summary(stage, build.unread))
            save_report(connection, database.home, structs.replace(run, id=run_id), report)

    return Runs(database).create(plan, origin, run.root, run.python, run.seed, alongside=end).id


def _summary(built: BuiltStage, unread: list[Remark]) -> StageResult:
    """A report leaves out the start of its job, so its time compares only with other reports'."""
    plan, results = built.plan, built.results
    # A file that cannot be read may have been of any stage.
    doubts = [structs.replace(one, severity=Severity.INCOMPLETE) for one in unread]
    verdict = StageReport(results, doubts).verdict
    ran_once = all(one.attempts < 2 and one.outcome is not Outcome.REUSED for one in results)
    return StageResult(
        stage=plan.name,
        pool=plan.pool.name,
        hardware=plan.hardware,
        gpus=plan.devices * plan.config.nodes,
        shards=len(built.shard_seconds),
        verdict=verdict,
        is_idle=is_idle(results),
        tests=len(results),
        failed=sum(one.outcome.is_failure for one in results),
        seconds=sum(built.shard_seconds),
        longest=max(built.shard_seconds),
        budget=plan.config.budget,
        retried=sum(one.retried for one in results),
        is_whole=ran_once and verdict is Verdict.PASSED,
    )


def _runs_by_file(connection: Connection, repository: str) -> dict[str, int]:
    """By the file's digest."""
    files = schema.imported_files.c
    query = select(files.digest, files.run).filter_by(repository=repository)
    return dict(connection.execute(query).all())


def _placed_ids(connection: Connection, repository: str) -> dict[str, list[str]]:
    """By stage: the ids that say where their test stands."""
    tests, found = schema.tests.c, defaultdict(list)
    query = select(tests.stage, tests.name).filter_by(repository=repository)
    for stage, name in connection.execute(query.where(tests.name.contains(IN))):
        found[stage].append(name)
    return found


def _note_files(connection: Connection, repository: str, run: int, build: CiBuild) -> None:
    """Records that a new run came from these files, and dates it back to its build."""
    rows = [{"repository": repository, "digest": one.digest, "run": run} for one in build.files]
    try:
        connection.execute(insert(schema.imported_files), rows)
    except IntegrityError:
        raise UsageError("another import has the same files", "Try again once it ends.") from None
    connection.execute(update(schema.runs).filter_by(id=run).values(created=build.began))


def _remove_run(connection: Connection, run: int) -> None:
    if connection.scalar(select(schema.runs.c.pruned).filter_by(id=run)):
        raise UsageError(f"run {run} has been pruned, so its costs cannot be taken back")
    with counting(connection, run):
        for table in (
            schema.metrics,
            schema.results,
            schema.stage_inputs,
            schema.stage_results,
            schema.plans,
        ):
            connection.execute(delete(table).filter_by(run=run))
    connection.execute(delete(schema.runs).filter_by(id=run))


def _last_ran(connection: Connection, repository: str) -> dict[str, float]:
    """For each kind of hardware, when the latest run that feeds its estimates began."""
    query = (
        select(schema.stage_results.c.hardware, func.max(schema.runs.c.created))
        .join_from(schema.stage_results, schema.runs)
        .where(schema.runs.c.repository == repository, schema.runs.c.trusted)
        .group_by(schema.stage_results.c.hardware)
    )
    return dict(connection.execute(query).all())


class _Estimates:
    """What the imported builds tell the planner about durations."""

    def __init__(self) -> None:
        self._samples: dict[str, _Samples] = defaultdict(lambda: defaultdict(list))
        self._latest: dict[tuple[str, str], tuple[Stage, list[str]]] = {}

    def add(self, build: CiBuild, built: BuiltStage) -> None:
        """Oldest first."""
        plan, results = built.plan, built.results
        passes = {
            r.id: r.seconds for r in results if r.outcome in (Outcome.PASSED, Outcome.XFAILED)
        }
        if plan.config.is_command and passes and not any(r.outcome.is_failure for r in results):
            passes = {plan.name: sum(built.shard_seconds)}  # to a run it is one test
        for test, seconds in passes.items():
            samples = self._samples[plan.hardware][test]
            samples[:] = [*samples, (build.began, seconds)][-SAMPLES_KEPT:]
        tests = [result.id for result in results if ".py::" in result.id]
        self._latest[plan.hardware, plan.name] = plan.config, tests

    def members(self, planner: Planner) -> dict[str, dict[str, tuple[str, ...]]]:
        """By hardware: the tests of each entry, by which a stage is cut into shards."""
        members: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
        for (hardware, _), (stage, tests) in self._latest.items():
            with contextlib.suppress(UsageError, KeyError):  # it is gone, or cannot be planned
                planned = planner.plan_stage(stage)
                if planned.hardware == hardware:
                    for suite in planned.suites:
                        members[hardware] |= members_by_key(suite, tests)
        return members

    def save(
        self,
        connection: Connection,
        repository: str,
        last_ran: Mapping[str, float],
        members: Mapping[str, dict[str, tuple[str, ...]]],
    ) -> None:
        """A sample from before its hardware `last_ran` pushes out none that is stored."""
        for hardware, by_test in self._samples.items():
            known, since = load_history(connection, repository, hardware), last_ran.get(hardware, 0)
            changes = History()
            for test, samples in by_test.items():
                timing = known.tests.get(test, Timing())
                older = [seconds for at, seconds in samples if at < since]
                newer = [seconds for at, seconds in samples if at >= since]
                kept = (*older, *timing.samples, *newer)[-SAMPLES_KEPT:]
                changes.tests[test] = structs.replace(timing, samples=kept, hint=None)
            found = members.get(hardware, {})
            changes.members.update((key, found[key]) for key in found.keys() - known.members.keys())
            save_history(connection, repository, hardware, changes)
