"""An import from start to end."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct

from testyard.core.config.catalog import Catalog
from testyard.core.model.errors import UsageError
from testyard.core.model.results import Report, Verdict
from testyard.core.planning.planner import Planner
from testyard.core.store.database import Database
from testyard.core.workspace.project import Project
from testyard.importers.history import store
from testyard.importers.history.builds import Build, Builds, BuiltStage, ReportFile
from testyard.importers.history.estimates import Estimates
from testyard.importers.history.loading import report_of, store_build
from testyard.importers.junit.paths import Found
from testyard.importers.junit.stages import Stages


class Options(Struct, frozen=True, kw_only=True):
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


class Imported(Struct, frozen=True):
    runs: list[ImportedRun]
    known_files: int  # that an earlier import had
    notes: list[str]


def import_reports(
    database: Database,
    project: Project,
    catalog: Catalog,
    planner: Planner,
    found: Sequence[Found],
    options: Options,
    show: Callable[[ImportedRun], None],
) -> Imported:
    """Stores nothing unless every file can be read."""
    repository = options.repository
    with database.read() as connection:
        last_ran = store.last_ran(connection, repository)
        known = store.runs_by_file(connection, repository)
    builds = Builds(project, Stages(catalog, last_ran), catalog.secrets)
    files = builds.survey(found, options.skip_broken)
    if options.replace:
        _replace(database, files, known, options.dry_run)
    new = [file for file in files if options.replace or file.digest not in known]
    estimates, runs = Estimates(), []
    try:
        for build in builds.group(new, options.began):
            stages = list(builds.stages_of(build))
            report, run = report_of(build, stages), None
            if not options.dry_run:
                run = store_build(database, repository, build, stages, report)
                for stage in stages:
                    estimates.add(build, stage)
            runs.append(_describe(run, build, stages, report))
            show(runs[-1])
    finally:  # also after Ctrl-C, since the next import leaves out what this one has stored
        members = estimates.members(planner)
        with database.write() as connection:
            estimates.save(connection, repository, last_ran, members)
    return Imported(runs, len(files) - len(new), builds.notes)


def _replace(
    database: Database, files: list[ReportFile], known: dict[str, int], dry_run: bool
) -> None:
    given = {file.digest for file in files}
    earlier = {known[digest] for digest in given & known.keys()}
    for digest, run in known.items():
        if run in earlier and digest not in given:
            raise UsageError(f"run {run} was imported from more files than these", "Give them all.")
    with database.write() as connection:
        # Latest first, since a run's flakes are told by the failures of those before it.
        for run in () if dry_run else sorted(earlier, reverse=True):
            store.remove(connection, run)


def _describe(
    run: int | None, build: Build, stages: list[BuiltStage], report: Report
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
