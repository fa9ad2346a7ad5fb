"""`testyard plan` prints the planner's plan, or saves it for another CI."""

from pathlib import Path
from typing import Any

import click

from testyard.cli import options


@click.command("plan", cls=options.PytestCommand)
@options.request
@click.option("-v", "--verbose", is_flag=True, help="List each entry, and each reused file.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the plan, for run-shard and merge.",
)
@click.option("--matrix", is_flag=True, help="Print the shards as a job matrix for another CI.")
@click.option(
    "--levels",
    metavar="N",
    type=click.IntRange(1, 100),
    help="Print a matrix for each of N levels of needs, as lines for $GITHUB_OUTPUT.",
)
@options.json_flag
def command(
    verbose: bool,
    output: Path | None,
    matrix: bool,
    levels: int | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Show what `run` would do, without importing any test."""
    from msgspec import structs

    from testyard.cli.context import CommandContext
    from testyard.cli.pytest_options import PytestOptions
    from testyard.core.model.errors import UsageError
    from testyard.core.model.results import UnitResult
    from testyard.core.report import as_json as json
    from testyard.core.report.plans import plan_lines

    if levels and (matrix or as_json):
        raise click.UsageError("--levels goes with neither --matrix nor --json.")
    is_for_ci = bool(output or matrix or levels)
    if is_for_ci and chosen["affected"]:
        fix = "Its shards have no earlier runs to go by. Use one job with: testyard run --affected"
        raise UsageError("a plan for another CI cannot have --affected", fix)
    context = CommandContext(chosen["site"])
    base = context.merge_base(chosen["base"])
    request = structs.replace(context.request(chosen), exact_shards=is_for_ci)
    asked = PytestOptions(context, request, is_saved=request.exact_shards)
    plan = context.plan_as_pytest(asked, base, only_to_show=not is_for_ci)
    forecast = [] if is_for_ci else list(map(UnitResult, context.starter.forecast(plan)))
    if output:
        from testyard.cli.runs import clear_output
        from testyard.core.engine.saved_plan import save_plan

        database = context.database if context.has_state else None
        saved = save_plan(plan, context.project, base, database)
        clear_output(output)
        output.write_text(json.document(**json.plan_fields(plan), saved=saved), encoding="utf-8")
    if levels:
        from testyard.core.report.job_levels import output_lines

        click.echo("\n".join(output_lines(plan, levels)))
        click.echo("\n".join(plan_lines(plan, verbose)), err=True)
    elif matrix:
        # A CI takes every key of a matrix for an axis, so only --json adds the format's.
        rows = json.matrix_rows(plan)
        click.echo(json.document(include=rows) if as_json else json.text({"include": rows}))
    elif as_json:
        click.echo(json.document(**json.plan_fields(plan, forecast)))
    else:
        click.echo("\n".join(plan_lines(plan, verbose, forecast)))
