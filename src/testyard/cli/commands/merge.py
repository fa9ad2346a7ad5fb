"""`testyard merge` joins the results of `run-shard`, through the engine's `saved_plan`."""

from pathlib import Path

import click

from testyard.cli import options


@click.command("merge")
@click.argument("plan_file", metavar="PLAN", type=click.Path(path_type=Path))
@click.argument("folders", metavar="DIR...", nargs=-1, type=click.Path(path_type=Path))
@options.results
def command(plan_file: Path, folders: tuple[Path, ...], junit: Path | None, as_json: bool) -> None:
    """Join the results of run-shard into one verdict, and add them to history.

    Each DIR is searched at any depth. A missing or foreign shard makes the run incomplete.
    """
    from testyard.cli.context import CommandContext
    from testyard.cli.github_actions import publish
    from testyard.cli.runs import against_base, clear_output, print_and_exit
    from testyard.core.engine.saved_plan import merge, read_plan
    from testyard.core.model.run import Provenance, Purpose
    from testyard.core.store.runs import Runs

    context, saved = CommandContext(), read_plan(plan_file)
    clear_output(junit)
    project = context.project
    provenance = Provenance(
        repository=project.repository,
        commit=saved.commit,
        base=saved.base,
        sources=saved.sources,
        purpose=Purpose.MERGE,
    )
    python = context.starter.python
    run = Runs(context.database).create(saved.plan, provenance, project.root, python, saved.seed)
    report = against_base(context.database, run, merge(context.database, run, saved, folders))
    publish(run.plan, report, project.root, as_json)
    print_and_exit(run.plan, report, project.root, junit, as_json)
