"""`testyard init` writes what `importers/init` makes of the project."""

import click


@click.command("init")
@click.option(
    "--github",
    is_flag=True,
    help="Also write a workflow for GitHub Actions. It uses any testyard.toml that is there.",
)
def command(github: bool) -> None:
    """Look at the project, and write a testyard.toml to start from. It overwrites no file."""
    import contextlib
    import os

    from testyard.cli.context import CommandContext, find_gpus
    from testyard.core.config.files import write_config
    from testyard.core.model.errors import UsageError
    from testyard.core.model.plan import Plan
    from testyard.core.model.request import Request, Selection
    from testyard.core.model.stage import CONFIG
    from testyard.core.report.text import one_line
    from testyard.importers.init.starter import starter_config
    from testyard.importers.init.survey import Survey
    from testyard.importers.init.workflow import PATH, workflow_of

    def plan_with(*stages: str) -> Plan:
        request = Request(selection=Selection(extra_stage=stages), exact_shards=True)
        return context.plan(request, None)

    context = CommandContext()
    survey, fix = Survey(context.project), "Edit it, or move it away first."
    config, path = survey.root / CONFIG, survey.top / PATH
    if github and os.path.lexists(path):
        raise UsageError(f"{path} exists already", fix)
    if not (github and config.exists()):
        write_config(config, starter_config(survey, find_gpus()).text, fix)
        click.echo(f"Wrote {config}. Next: testyard run -j auto")
    if github:
        stages = context.config.stages
        plan = widest = plan_with(*(stage.name for stage in stages if stage.when_changed))
        with contextlib.suppress(UsageError):  # Another tier's fault is for its own runs to tell.
            widest = plan_with(*(stage.name for stage in stages))
        workflow = workflow_of(survey, context.config, plan, widest)
        write_config(path, workflow.text, fix)
        for note in workflow.notes:
            click.echo(f"note: {one_line(note)}", err=True)
        click.echo(f"Wrote {path}. Next: commit it, and make the job `verdict` a required check.")
