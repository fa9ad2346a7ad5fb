from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from testyard.cli import import_junit, options

if TYPE_CHECKING:
    from testyard.importers.result import Imported

_force = click.option("--force", is_flag=True, help="Replace an existing testyard.toml.")
_print = click.option("--print", "only_print", is_flag=True, help="Only print the config.")


@click.group("import")
def command() -> None:
    """Write a testyard.toml from a repository's CI files, or load another CI's history."""


command.add_command(import_junit.command)


@command.command("tensorrt-llm")
@click.option(
    "--stages",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.csv",
    help="Read the stages from this table instead of jenkins/L0_Test.groovy.",
)
@_force
@_print
@options.json_flag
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
@_force
@_print
@options.json_flag
def scripts(folder: Path, force: bool, only_print: bool, as_json: bool) -> None:
    """Import a folder of shell scripts, each of them one test.

    DIR is flat, or laid out like Megatron-Bridge's launch_scripts: h100/active/L0_name.sh.
    """
    from testyard.importers.scripts import import_scripts

    _import(lambda root: import_scripts(root, folder), force, only_print, as_json)


def _import(
    importer: Callable[[Path], "Imported"], force: bool, only_print: bool, as_json: bool
) -> None:
    from testyard.core.model.stage import CONFIG
    from testyard.core.model.units import count
    from testyard.core.report.as_json import document
    from testyard.core.report.text import one_line
    from testyard.core.workspace.project import Project

    project = Project(Path.cwd())
    path = (project.top or project.start) / CONFIG
    imported = importer(path.parent)
    if not only_print:
        _write(path, imported.text, force)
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


def _write(path: Path, text: str, force: bool) -> None:
    from testyard.core.model.errors import UsageError

    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        fix = "Replace it with --force, or see the new one with --print."
        raise UsageError(f"{path} exists already", fix) from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
