from pathlib import Path

import click

from testyard.cli import options


@click.command("slowdowns")
@click.option("--series", metavar="FILE", required=True, help="JSON lines of id and values.")
@options.json_flag
def command(series: str, as_json: bool) -> None:
    """Find lasting steps in series of values."""
    from testyard.investigate.statistics.series_file import read_series
    from testyard.investigate.statistics.steps import find_all_steps
    from testyard.report.as_json import document
    from testyard.report.text import printable

    read = read_series(Path(series))
    found = list(zip(read, find_all_steps([one.values for one in read]), strict=True))
    if as_json:
        click.echo(document(series=[{"id": one.id, "changes": steps} for one, steps in found]))
        return
    for one, steps in found:
        for step in steps:
            change = f"{step.before:g} -> {step.after:g} at index {step.index}"
            click.echo(f"{printable(str(one.id))}: {change}")
    click.echo(f"{sum(bool(steps) for _, steps in found)} of {len(found)} series have a step.")
