import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from testyard.core.model.results import Result


@click.command("logs")
@click.argument("words", metavar="[RUN] [NAME]", nargs=-1)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run has ended.")
def command(words: tuple[str, ...], follow: bool) -> None:
    """Print what the tests printed.

    NAME is a stage, a shard, or a test's id or part of it. RUN defaults to the latest.
    """
    from testyard.cli.context import CommandContext
    from testyard.core.engine.state import report_of
    from testyard.core.model.errors import UsageError, suggest
    from testyard.core.model.run import Gone, Purpose
    from testyard.core.report.terminal import LogPrinter
    from testyard.core.store.runs import Runs

    has_run = bool(words) and words[0].isdecimal() and len(words[0]) < 10
    if len(words) > 1 + has_run:
        raise click.UsageError("Give at most one RUN and one NAME, in that order.")
    name = words[-1] if len(words) > has_run else None
    context = CommandContext()
    run = context.stored_run(int(words[0]) if has_run else None)
    runs = Runs(context.database)
    names = [n for stage in run.plan.stages for n in (stage.name, *(s.name for s in stage.shards))]
    is_test = name is not None and name not in names
    if run.provenance.purpose == Purpose.IMPORTED or run.pruned:
        why = f"run {run.id} has no logs, since it was {'pruned' if run.pruned else 'imported'}"
        if not is_test or run.pruned is Gone.RESULTS:
            raise UsageError(why, f"See what is kept with: testyard show {run.id}")
        click.echo(f"note: {why}", err=True)
    if name is not None and is_test:
        tests = report_of(context.database, run).tests
        found = [one for one in tests if one.id == name] or [one for one in tests if name in one.id]
        if not found:
            fix = suggest(name, [*names, *(one.id for one in tests[:5000])], "See: testyard show")
            raise UsageError(f"run {run.id} has no stage, shard or test {name!r}", fix)
        for result in found:
            _print_test(result)
        return
    printer = LogPrinter(lambda text: click.echo(text, nl=False))
    while True:
        is_last = not follow or runs.get(run.id).verdict is not None
        printer.print(a for a in runs.attempts(run.id) if name in (None, a.stage, a.shard))
        if is_last:
            return
        time.sleep(0.5)


def _print_test(result: "Result") -> None:
    from testyard.core.report.text import one_line, printable, read_span

    heading = f"==> {one_line(result.id)} ({result.stage}): {result.outcome}"
    click.secho(heading + (f": {one_line(result.reason)}" if result.reason else ""), bold=True)
    for span in result.output:
        if len(result.output) > 1:
            click.secho(f"--- {Path(span.path).parent.name}/{Path(span.path).name}", dim=True)
        click.echo(printable(read_span(span)), nl=False)
    if result.detail:
        click.echo(printable(result.detail))
