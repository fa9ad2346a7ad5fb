"""`testyard run-shard` runs one shard of a saved plan, through the engine's `saved_plan`."""

from pathlib import Path

import click

from testyard.cli import options


@click.command("run-shard")
@click.argument("plan_file", metavar="PLAN", type=click.Path(path_type=Path))
@click.argument("shard")
@click.option(
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for its results, which merge reads.",
)
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder with the results of earlier stages' shards, whose artifacts it gets.",
)
@options.python
@options.results
def command(
    plan_file: Path,
    shard: str,
    output: Path,
    inputs: tuple[Path, ...],
    python: str | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Run one shard of a saved plan here, as a job of another CI."""
    from msgspec import structs

    from testyard.cli.context import CommandContext
    from testyard.cli.runs import clear_output, print_and_exit
    from testyard.core.engine.jobs import RunSettings
    from testyard.core.engine.saved_plan import (
        check_tree,
        only_shard,
        read_plan,
        run_shard,
        supplies_in_place,
    )
    from testyard.core.engine.start import check_runnable
    from testyard.core.workspace.git import commit_of
    from testyard.core.workspace.project import is_same_python, require_python

    context, saved = CommandContext(), read_plan(plan_file)
    root = context.project.root
    plan = only_shard(saved.plan, shard)
    check_tree(saved, root)
    supplies = supplies_in_place(saved, shard, inputs)
    if python:
        (stage,) = plan.stages
        python = require_python(python, context.project.start)
        if stage.config.python and not is_same_python(stage.config.python, python, root):
            supplies = structs.replace(supplies, overridden=f"--python over {stage.config.python}")
        keys = structs.replace(stage.config, python=python)
        plan = structs.replace(plan, stages=(structs.replace(stage, config=keys),))
    check_runnable(plan)
    clear_output(junit)
    settings = RunSettings(
        root, context.starter.python, saved.seed, commit=commit_of(root) or saved.commit
    )
    report = run_shard(saved, plan, settings, supplies, output)
    print_and_exit(plan, report, root, junit, as_json)
