from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.cli.workbench import Workbench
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
    from testyard.cli import outcome
    from testyard.cli.workbench import Workbench
    from testyard.core.engine.start import check_runnable

    bench = Workbench(chosen["site"])
    outcome.clear_output(junit)
    with bench.at_commit(commit):
        base = bench.merge_base(chosen["base"])
        plan = bench.plan(bench.request(chosen), base)
        check_runnable(plan)
        if chosen["reuse_from"]:
            bench.stored_run(chosen["reuse_from"])
        if _survey(bench, plan):
            plan = bench.plan(plan.request, base)
        interruption = outcome.Interruption()
        run = bench.start(plan, base)
    # The run holds its own plan, and with many tests these are much of our memory.
    del plan
    bench.histories.clear()
    outcome.see_through(bench.database, run, interruption, junit, as_json)


def _survey(bench: "Workbench", plan: "Plan") -> bool:
    """Collect the stages that are to be shared out and that history does not know."""
    from testyard.core.engine.jobs import RunSettings
    from testyard.core.engine.survey import needs_survey, survey
    from testyard.core.model.run import new_seed
    from testyard.core.report.live import say

    setting = RunSettings(bench.source.root, bench.starter.python, new_seed())
    unknown = [
        stage
        for stage in plan.stages
        if max(plan.request.slots or 1, len(stage.shards)) > 1
        if needs_survey(stage, bench.history(stage.hardware))
    ]
    for stage in unknown:
        say(f"{stage.name}: collecting, since there is no history to plan from", err=True)
        bench.histories[stage.hardware] = survey(stage, setting, bench.history(stage.hardware))
    return bool(unknown)
