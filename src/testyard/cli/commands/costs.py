import click

from testyard.cli import options

_SHOWN = 10


def _since(_: click.Context, __: click.Parameter, text: str) -> float:
    from testyard.core.model.units import parse_since

    try:
        return parse_since(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("costs")
@click.option(
    "--since",
    default="30d",
    show_default=True,
    metavar="WHEN",
    callback=_since,
    help="How far back to look: a duration, or a day as YYYY-MM-DD. Whole days count, in UTC.",
)
@click.option("--stage", metavar="NAME", help="Count only this stage.")
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(1, 2**31),
    help=f"How many tests and fixtures to list. Default: {_SHOWN}, and all in JSON and CSV.",
)
@options.repository
@click.option("--csv", "as_csv", is_flag=True, help="Print one table for a spreadsheet.")
@options.json_flag
def command(
    since: float,
    stage: str | None,
    top: int | None,
    repository: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Rank tests, fixtures, stages and pools by GPU hours, or without GPUs by time."""
    from datetime import UTC, datetime

    from testyard.cli.context import CommandContext
    from testyard.core.model.errors import UsageError
    from testyard.core.report.as_json import document
    from testyard.costs.ranking import costs_since, latest_run_times
    from testyard.costs.report import costs_csv, costs_fields, costs_lines

    if as_csv and as_json:
        raise click.UsageError("Give either --csv or --json.")
    context = CommandContext()
    start = "Start one with testyard run, or load another CI's with testyard import junit."
    if not context.has_state:
        raise UsageError("there is no run yet", start)
    with context.database.read() as connection:
        latest = latest_run_times(connection)
        repository = repository or context.project.repository
        if repository not in latest:
            other = f"Name another with --repository: {', '.join(sorted(latest))}"
            raise UsageError(f"there is no run of {repository}", other if latest else start)
        limit = top or (None if as_csv or as_json else _SHOWN)
        costs = costs_since(connection, repository, since, limit, stage)
    if latest[repository] < costs.since:
        day = f"{datetime.fromtimestamp(latest[repository], UTC):%Y-%m-%d}"
        click.echo(f"note: the latest run is of {day}; reach it with --since", err=True)
    if as_json:
        click.echo(document(**costs_fields(costs)))
    elif as_csv:
        click.echo(costs_csv(costs), nl=False)
    else:
        click.echo("\n".join(costs_lines(costs)))
