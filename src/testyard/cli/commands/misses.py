"""`testyard misses` lists the failures that reuse would have hidden, and clears them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.core.model.results import Miss
    from testyard.core.store.database import Database


@click.command("misses")
@click.option(
    "--clear", "files", metavar="FILE", multiple=True, help="Let this file be reused again."
)
@options.server_config("Use this server's state.")
@options.repository
@options.json_flag
def command(
    files: tuple[str, ...], path: Path | None, repository: str | None, as_json: bool
) -> None:
    """List the failures that reuse would have missed. Their files always run until cleared."""
    from testyard.core.report.as_json import document
    from testyard.core.store.accounts import clear_misses, find_misses

    database, repository = _state(path, repository)
    which = {"repository": repository} if repository else {}
    found: Sequence[Miss] = ()
    if database:
        with database.write() if files else database.read() as connection:
            found = find_misses(connection, **which)
            for file in dict.fromkeys(files):
                clear_misses(connection, _repository_of(file, found), file, _user())
            found = find_misses(connection, **which) if files else found
    elif files:
        _repository_of(files[0], found)
    if as_json:
        click.echo(document(misses=found))
    else:
        click.echo("\n".join(_lines(found, names_repository=not repository)))


def _state(path: Path | None, repository: str | None) -> tuple["Database | None", str | None]:
    """Without `--repository`, a server's list is that of all its repositories."""
    from testyard.bot.config import read_config
    from testyard.cli.context import CommandContext
    from testyard.core.model.errors import UsageError
    from testyard.core.store.database import Database
    from testyard.costs.ranking import latest_run_times

    if path:
        config = read_config(path)
        if not config.state.is_dir():
            fix = "The server makes it at its first start."
            raise UsageError(f"there is no {config.state}", fix)
        database = Database(config.state, config.database)
    else:
        context = CommandContext()
        if not context.has_state:
            return None, None
        database, repository = context.database, repository or context.project.repository
    with database.read() as connection:
        known = sorted(latest_run_times(connection))
    if repository and known and repository not in known:
        fix = f"Name another with --repository: {', '.join(known)}"
        raise UsageError(f"there is no run of {repository}", fix)
    return database, repository


def _repository_of(file: str, misses: Sequence["Miss"]) -> str:
    from testyard.core.model.errors import UsageError, suggest

    still_open = [one for one in misses if not one.cleared]
    if not (found := sorted({one.repository for one in still_open if one.file == file})):
        fix = suggest(file, {one.file for one in still_open}) if still_open else "No file has one."
        raise UsageError(f"{file!r} has no miss to clear", fix)
    if found[1:]:
        fix = f"Name one with --repository: {', '.join(found)}"
        raise UsageError(f"{file!r} has a miss in several repositories", fix)
    return found[0]


def _user() -> str:
    """A server's operator comes through sudo, as the server's account."""
    import getpass
    import os

    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def _lines(misses: Sequence["Miss"], names_repository: bool) -> Iterator[str]:
    from datetime import UTC, datetime

    from testyard.core.report.text import one_line

    def day(moment: float) -> str:
        return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d}"

    groups: dict[str, list[Miss]] = {}
    for one in sorted(misses, key=lambda one: bool(one.cleared)):
        where = f"{one.repository}, " * names_repository + one.stage
        state = (
            f"cleared by {one.cleared_by} on {day(one.cleared)}" if one.cleared else "always runs"
        )
        groups.setdefault(f"{one.file} ({where}): {state}", []).append(one)
    for title, group in groups.items():
        yield click.style(one_line(title), bold=not group[0].cleared)
        for one in group:
            what = f"failed in run {one.run} on {day(one.found)}"
            yield f"  {one_line(one.test)} {what}, and would have kept run {one.passed_in}'s pass"
    if not misses:
        yield "No run has found a failure that reuse would have missed."
    elif not all(one.cleared for one in misses):
        yield "\nOnce the cause is mended, or declared in inputs: testyard misses --clear FILE"
