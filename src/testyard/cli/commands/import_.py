from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.importers.config import ImportedConfig
    from testyard.importers.junit.importer import ImportedRun

_output = options.group(
    click.option("--force", is_flag=True, help="Replace an existing testyard.toml."),
    click.option("--print", "only_print", is_flag=True, help="Only print the config."),
    options.json_flag,
)


@click.group("import")
def command() -> None:
    """Write a testyard.toml from a repository's CI files, or load another CI's history."""


@command.command("tensorrt-llm")
@click.option(
    "--stages",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.csv",
    help="Read the stages from this table instead of jenkins/L0_Test.groovy.",
)
@_output
def tensorrt_llm(stages: Path | None, force: bool, only_print: bool, as_json: bool) -> None:
    """Import the stages, lists and waivers of a TensorRT-LLM checkout.

    FILE.csv has one row a shard, with the columns stage, platform, test_list, shard_index,
    shard_count, gpu_count and node_count.
    """
    from testyard.importers.tensorrt_llm.importer import import_tensorrt_llm

    _import(lambda root: import_tensorrt_llm(root, stages), force, only_print, as_json)


@command.command("scripts")
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@_output
def scripts(folder: Path, force: bool, only_print: bool, as_json: bool) -> None:
    """Import a folder of shell scripts, each of them one test.

    DIR is flat, or laid out like Megatron-Bridge's launch_scripts: h100/active/L0_name.sh.
    """
    from testyard.importers.scripts import import_scripts

    _import(lambda root: import_scripts(root, folder), force, only_print, as_json)


def _import(
    importer: Callable[[Path], "ImportedConfig"], force: bool, only_print: bool, as_json: bool
) -> None:
    from testyard.core.config.files import write_config
    from testyard.core.model.stage import CONFIG
    from testyard.core.model.units import count
    from testyard.core.report.as_json import document
    from testyard.core.report.text import one_line
    from testyard.core.workspace.project import Project

    project = Project(Path.cwd())
    path = (project.top or project.start) / CONFIG
    imported = importer(path.parent)
    if not only_print:
        fix = "Replace it with --force, or see the new one with --print."
        write_config(path, imported.text, fix, force)
    for note in imported.notes:
        click.echo(f"note: {one_line(note)}", err=True)
    if as_json:
        fields = {
            "path": None if only_print else str(path),
            "stages": [stage.name for stage in imported.stages],
            "pools": sorted(imported.pools),
            "notes": imported.notes,
            "config": imported.text,
        }
        click.echo(document(**fields))
    elif only_print:
        click.echo(imported.text, nl=False)
    else:
        size = f"{count(len(imported.stages), 'stage')} on {count(len(imported.pools), 'pool')}"
        click.echo(f"Wrote {path}: {size}. Next: testyard plan")


def _time(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    try:
        seconds = None if text is None else datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        seconds = 0
    if seconds is not None and seconds <= 0:
        raise click.BadParameter("write it as in 2026-03-01 or 2026-03-01T14:30Z")
    return seconds


@command.command("junit")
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
def junit(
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
    from testyard.importers.junit.builds import Labels, find_reports
    from testyard.importers.junit.importer import ImportOptions, import_reports

    context = CommandContext(site)
    found = [one for path in paths for one in find_reports(path, Labels(**labels))]
    how = ImportOptions(
        repository=repository or context.project.repository,
        began=began,
        skip_broken=skip_broken,
        replace=replace,
        dry_run=dry_run,
    )
    imported = import_reports(
        context.database,
        context.project,
        context.config,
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
