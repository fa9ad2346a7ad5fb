"""`import junit`, which shares only its first word with the importers of configs."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.importers.history.importing import ImportedRun


def _time(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    try:
        seconds = None if text is None else datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        seconds = 0
    if seconds is not None and seconds <= 0:
        raise click.BadParameter("write it as in 2026-03-01 or 2026-03-01T14:30Z")
    return seconds


@click.command("junit")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=click.Path())
@click.option("--commit", metavar="REV", help="The commit that was tested. Default: HEAD.")
@click.option("--stage", metavar="NAME", help="The stage or shard that the reports are from.")
@click.option("--hardware", metavar="NAME", help="Such as '4x H100'. Default: the stage's.")
@click.option("--branch", metavar="NAME", help="The tested branch. Default: the current one.")
@click.option(
    "--time",
    "began",
    metavar="TIME",
    callback=_time,
    help="When the build began. Default: as its files say, else when it was committed.",
)
@click.option("--skip-broken", is_flag=True, help="Leave out the files that cannot be read.")
@click.option("--replace", is_flag=True, help="Replace the earlier import of these files.")
@click.option("--dry-run", is_flag=True, help="Say what would be stored, and store no run.")
@options.repository
@options.site
@options.json_flag
def command(
    paths: tuple[str, ...],
    began: float | None,
    skip_broken: bool,
    replace: bool,
    dry_run: bool,
    repository: str | None,
    site: str | None,
    as_json: bool,
    **labels: str | None,
) -> None:
    """Load another CI's JUnit reports as history.

    FILE may be a folder, or a pattern in quotes that loads many builds at once, such as
    'builds/{commit}/{stage}'. Its fields are commit, stage, hardware, branch and build.
    """
    from msgspec import structs

    from testyard.cli.context import CommandContext
    from testyard.core.model.request import Request
    from testyard.core.model.units import count
    from testyard.core.report.as_json import document
    from testyard.core.report.text import one_line
    from testyard.importers.history.importing import Options, import_reports
    from testyard.importers.junit.paths import Labels, find_reports

    context = CommandContext(site)
    found = [one for path in paths for one in find_reports(path, Labels(**labels))]
    how = Options(
        repository=repository or context.project.repository,
        began=began,
        skip_broken=skip_broken,
        replace=replace,
        dry_run=dry_run,
    )
    imported = import_reports(
        context.database,
        context.project,
        context.catalog,
        context.planner(Request()),
        found,
        how,
        lambda run: click.echo(one_line(_line(run)), err=as_json),
    )
    for note in imported.notes:
        click.echo(f"note: {one_line(note)}", err=True)
    if as_json:
        click.echo(document(**structs.asdict(imported)))
        return
    files, builds = sum(run.files for run in imported.runs), count(len(imported.runs), "build")
    if imported.runs:
        verb = "Would import" if dry_run else "Imported"
        example = one_line(imported.runs[-1].example)
        click.echo(f"{verb} {builds} from {count(files, 'file')}, with ids such as {example}")
    if imported.known_files:
        known = count(imported.known_files, "file")
        click.echo(f"Left out {known} that an earlier import had. See --replace.")


def _line(run: "ImportedRun") -> str:
    stages = [f"{stage} on {hardware}" for stage, hardware in run.hardware.items()]
    where = ", ".join(stages) if len(stages) < 3 else f"{len(stages)} stages"
    counts = ", ".join(f"{n:,} {outcome.replace('_', ' ')}" for outcome, n in run.counts.items())
    commit = " ".join(filter(None, ((run.commit or "no commit")[:10], run.branch)))
    label = f"run {run.run}: " if run.run else ""
    return f"{label}{datetime.fromtimestamp(run.time):%Y-%m-%d %H:%M}  {commit}  {where}: {counts}"
