import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.core.engine.pruning import Pruned


def _size(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    from testyard.core.model.units import parse_size

    try:
        return None if text is None else parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("prune")
@options.duration_option(
    "--older-than",
    "Remove the files of older runs. Default: 30d, unless --keep or --max-size is given.",
)
@click.option(
    "--keep", metavar="N", type=click.IntRange(0), help="Keep the files of only the latest N runs."
)
@click.option(
    "--max-size", metavar="SIZE", callback=_size, help="Keep only the latest runs that fit in SIZE."
)
@click.option(
    "--max-cache-size",
    metavar="SIZE",
    callback=_size,
    help="Keep only the latest compilers' caches that fit in SIZE. Default: 20GB.",
)
@options.duration_option("--history", "Remove the tests' results of older runs too. Default: 365d.")
@options.server_config("Prune this server's state. Its [prune] table gives the defaults.")
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@options.json_flag
def command(path: Path | None, dry_run: bool, as_json: bool, **limits: Any) -> None:
    """Remove old runs' logs, snapshots, artifacts, images and caches. Estimates and costs stay."""
    from msgspec import structs

    from testyard.core.engine.pruning import pruned_summary
    from testyard.core.report.as_json import document
    from testyard.core.report.text import one_line

    pruned = _prune(path, {key: to for key, to in limits.items() if to is not None}, dry_run)
    for problem in pruned.problems:
        click.echo(f"warning: {one_line(problem)}", err=True)
    if pruned.active:
        ids = ", ".join(map(str, sorted(pruned.active)[:10])) + ", ..." * (len(pruned.active) > 10)
        click.echo(f"note: runs that have not ended are left alone: {ids}", err=True)
    if as_json:
        click.echo(document(dry_run=dry_run, **structs.asdict(pruned)))
    else:
        for name in (*pruned.paths, *pruned.image_tags) if dry_run else ():
            click.echo(one_line(name))
        verb = "Would remove" if dry_run else "Removed"
        click.echo(f"{verb} {pruned_summary(pruned) or 'nothing'}.")
    sys.exit(1 if pruned.problems else 0)


def _prune(path: Path | None, limits: dict[str, Any], dry_run: bool) -> "Pruned":
    from msgspec import structs

    from testyard.cli.context import CommandContext
    from testyard.core.engine.pruning import Pruned, Pruner, Remover, Retention
    from testyard.core.executors.base import OWN_ACCOUNT, Account

    retention, remover = Retention(), Remover(OWN_ACCOUNT, os.environ)
    if path:
        from testyard.bot.config import job_environment, read_config
        from testyard.core.store.database import Database

        config = read_config(path)
        retention = config.prune or retention
        remover = Remover(Account(config.jobs.run_as), job_environment(config.jobs))
        database = Database(config.state, config.database) if config.state.is_dir() else None
    else:
        context = CommandContext()
        database = context.database if context.has_state else None
    if database is None:
        return Pruned()
    return Pruner(database, structs.replace(retention, **limits), remover, dry_run).prune()
