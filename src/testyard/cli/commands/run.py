"""`testyard run` plans, starts a run, and follows it to its verdict."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.cli.context import CommandContext
    from testyard.core.model.plan import Plan


@click.command("run", cls=options.PytestCommand)
@options.request
@click.option("--commit", metavar="REV", help="Test this commit instead of the working tree.")
@options.results
def command(commit: str | None, junit: Path | None, as_json: bool, **chosen: Any) -> None:
    """Plan, run the tests and give the verdict.

    A TARGET is a folder, a file or a test id. Exits with 0 if the run passed, 1 if it failed,
    2 after wrong use, 3 if it is incomplete and 130 if it was cancelled.
    """
    from testyard.cli import runs
    from testyard.cli.context import CommandContext
    from testyard.core.engine.start import check_runnable

    context = CommandContext(chosen["site"])
    runs.clear_output(junit)
    with context.at_commit(commit):
        base = context.merge_base(chosen["base"])
        plan = context.plan(context.request(chosen), base)
        check_runnable(plan)
        if chosen["reuse_from"]:
            context.stored_run(chosen["reuse_from"])
        if _survey(context, plan):
            plan = context.plan(plan.request, base)
        interruption = runs.Interruption()
        run = context.start(plan, base)
    # The run holds its own plan, and with many tests these are much of our memory.
    del plan
    context.histories.clear()
    runs.follow_and_exit(context.database, run, interruption, junit, as_json)


def _survey(context: "CommandContext", plan: "Plan") -> bool:
    """Collect the stages that are to be shared out and that history does not know."""
    from testyard.core.engine.survey import needs_survey, survey
    from testyard.core.report.terminal import say

    root, python, slots = context.source.root, context.starter.python, plan.request.slots or 1
    shared_out = (stage for stage in plan.stages if max(slots, len(stage.shards)) > 1)
    unknown = [one for one in shared_out if needs_survey(one, context.history(one.hardware))]
    for stage in unknown:
        say(f"{stage.name}: collecting, since there is no history to plan from", err=True)
        known = context.history(stage.hardware)
        context.histories[stage.hardware] = survey(stage, root, python, known)
    return bool(unknown)
