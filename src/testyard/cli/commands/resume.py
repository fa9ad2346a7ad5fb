"""`testyard resume` takes up a stored run again, and follows it as `run` does."""

from pathlib import Path

import click

from testyard.cli import options


@click.command("resume")
@options.run_id
@click.option("--force", is_flag=True, help="Resume even if the working tree has changed.")
@options.results
def command(run_id: int | None, force: bool, junit: Path | None, as_json: bool) -> None:
    """Finish a killed or cancelled run, or follow a live one. No finished test runs again."""
    from testyard.cli import runs
    from testyard.cli.context import CommandContext
    from testyard.cli.github_actions import publish
    from testyard.core.model.errors import UsageError
    from testyard.core.model.results import Verdict
    from testyard.core.report.terminal import pinned_commit
    from testyard.core.store.runs import Runs
    from testyard.core.workspace.git import commit_of
    from testyard.core.workspace.project import Project

    context = CommandContext()
    run = context.stored_run(run_id)
    runs.clear_output(junit)
    if run.verdict in (None, Verdict.CANCELLED) and not run.snapshot:
        if not run.root.is_dir():
            raise UsageError(f"run {run.id} tested {run.root}, which is gone", "Start a new run.")
        now = Project(run.root).provenance(None, run.plan.artifact_patterns)
        before = run.provenance
        if (now.sources, now.commit) != (before.sources, before.commit) and not force:
            fix = "Its results so far may be for other code. Start a new run, or pass --force."
            raise UsageError(f"the working tree has changed since run {run.id} began", fix)
    interruption = runs.Interruption()
    if run.verdict is Verdict.CANCELLED:
        Runs(context.database).reopen(run.id)
    report = runs.follow(context.database, run, interruption, as_json)
    publish(run.plan, report, run.root, as_json)
    commit = pinned_commit(run.provenance, commit_of(context.project.root))
    runs.print_and_exit(run.plan, report, run.root, junit, as_json, commit=commit)
