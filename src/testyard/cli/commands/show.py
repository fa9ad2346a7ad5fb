"""`testyard show` prints a stored run's report, or how the run stands so far."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.cli.context import CommandContext

_LISTED = 20


@click.command("show")
@options.run_id
@click.option("--all", "everything", is_flag=True, help="Show each failure and omitted test.")
@click.option("--list", "as_list", is_flag=True, help=f"List the last {_LISTED} runs instead.")
@click.option(
    "--artifacts",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Copy the run's artifacts to DIR/SHARD/PATH.",
)
@click.option(
    "--html",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the run as one self-contained page.",
)
@options.results
def command(
    run_id: int | None,
    everything: bool,
    as_list: bool,
    artifacts: Path | None,
    html: Path | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Show a run, by default the latest, even if it has not ended. Exits as that run did."""
    from testyard.cli.context import CommandContext
    from testyard.cli.runs import against_base, clear_output, print_and_exit
    from testyard.core.engine.state import export_artifacts, report_of
    from testyard.core.model.errors import UsageError
    from testyard.core.model.run import Purpose
    from testyard.core.model.units import count
    from testyard.core.report.terminal import pinned_commit
    from testyard.core.workspace.git import commit_of

    context = CommandContext()
    if as_list and (run_id or everything or artifacts or html or junit):
        raise click.UsageError("--list shows no single run, so it goes only with --json.")
    if as_list:
        _list_runs(context, as_json)
        return
    run = context.stored_run(run_id)
    report = report_of(context.database, run)
    if artifacts:
        if run.pruned:
            raise UsageError(f"the artifacts of run {run.id} have been pruned")
        copied = export_artifacts(context.database, run, artifacts)
        click.echo(f"Copied {count(copied, 'artifact')} to {artifacts}", err=True)
    if html:
        from testyard.dashboard.pages.run import write_page
        from testyard.dashboard.sources import Sources

        clear_output(html)
        write_page(Sources(context.database, project=context.project), run.id, html)
    if not report.finished:
        click.echo(f"To follow or finish it: testyard resume {run.id}", err=True)
    # The server's runs have no working tree, so their ids are given as in any checkout.
    root = run.root if run.provenance.purpose in (Purpose.LOCAL, Purpose.MERGE) else Path()
    report = against_base(context.database, run, report)
    commit = pinned_commit(run.provenance, commit_of(context.project.root))
    print_and_exit(run.plan, report, root, junit, as_json, everything, commit)


def _list_runs(context: "CommandContext", as_json: bool) -> None:
    from datetime import datetime

    from testyard.core.model.run import Purpose
    from testyard.core.report.as_json import document, listed_run
    from testyard.core.report.plans import summary

    runs = [context.stored_run(run_id) for run_id in context.recent_runs(_LISTED, by_time=True)]
    if as_json:
        rows = [listed_run(r.id, r.verdict, r.created, r.provenance) for r in runs]
        click.echo(document(runs=rows))
        return
    for run in runs:
        when = f"{datetime.fromtimestamp(run.created):%Y-%m-%d %H:%M}"
        commit = (run.provenance.commit or "-")[:9]
        what = Purpose.IMPORTED if run.provenance.purpose == Purpose.IMPORTED else summary(run.plan)
        click.echo(f"{run.id:>5}  {when}  {commit:9}  {run.verdict or 'open':10}  {what}")
