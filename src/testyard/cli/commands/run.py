from pathlib import Path
from typing import Any

import click

from testyard.cli import options


@click.command("run", cls=options.PytestCommand)
@options.request
@options.results
def command(junit: Path | None, as_json: bool, **chosen: Any) -> None:
    """Plan, run the tests and give the verdict.

    A TARGET is a folder, a file or a test id. Exits with 0 if the run passed, 1 if it failed,
    2 after wrong use, 3 if it is incomplete and 130 if it was cancelled.
    """
    from testyard.cli import outcome
    from testyard.cli.workbench import Workbench
    from testyard.engine.jobs import Setting, new_seed
    from testyard.engine.survey import needs_survey, survey
    from testyard.report.plan_text import summary
    from testyard.report.terminal import remark_lines
    from testyard.store.runs import Runs

    bench = Workbench(chosen["site"])
    request = bench.request(chosen)
    base = bench.merge_base(chosen["base"])
    plan = bench.plan(request, base)
    outcome.clear_output(junit)
    root = bench.project.root
    setting = Setting(root, bench.default_python(), new_seed())
    unknown = [
        stage
        for stage in plan.stages
        if max(request.slots or 1, len(stage.shards)) > 1
        if needs_survey(stage, bench.history(stage.hardware))
    ]
    for stage in unknown:
        click.echo(f"{stage.name}: collecting, since there is no history to plan from", err=True)
        bench.histories[stage.hardware] = survey(stage, setting, bench.history(stage.hardware))
    plan = bench.plan(request, base) if unknown else plan

    database, provenance = bench.database, bench.project.provenance(base)
    interruption = outcome.Interruption()
    run = Runs(database).create(plan, provenance, root, setting.python, setting.seed)
    click.echo("\n".join([*remark_lines(plan.remarks), f"run {run.id}: {summary(plan)}"]), err=True)
    outcome.conclude(plan, outcome.follow(database, run, interruption), root, junit, as_json)
