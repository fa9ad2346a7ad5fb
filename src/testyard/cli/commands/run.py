"""`testyard run` plans, starts a run, and follows it to its verdict."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.cli.context import CommandContext
    from testyard.cli.runs import Interruption
    from testyard.core.model.run import Run


@click.command("run", cls=options.PytestCommand)
@options.request
@options.as_in_pytest
@click.option("--commit", metavar="REV", help="Test this commit instead of the working tree.")
@options.results
def command(commit: str | None, junit: Path | None, as_json: bool, **chosen: Any) -> None:
    """Plan, run the tests and give the verdict.

    A TARGET is a folder, a file or a test id. Exits with 0 if the run passed, 1 if it failed,
    2 after wrong use, 3 if it is incomplete and 130 if it was cancelled.
    """
    from testyard.cli import runs
    from testyard.cli.context import CommandContext
    from testyard.cli.github_actions import publish
    from testyard.cli.pytest_options import words_of_flags

    chosen["pytest_args"] = (*words_of_flags(chosen), *chosen["pytest_args"])
    runs.clear_output(junit)
    context = CommandContext(chosen["site"])
    run, interruption = _start(context, commit, chosen)
    report = runs.announce_and_follow(context.database, run, interruption, as_json)
    if run.plan.request.last_failed and report.is_misuse and not report.tests:
        # Only collecting could show that they are renamed, or that -k leaves them out.
        context = CommandContext(chosen["site"])
        run, interruption = _start(context, commit, chosen, seeks_failures=False)
        report = runs.announce_and_follow(context.database, run, interruption, as_json)
    publish(run.plan, report, run.root, as_json)
    runs.print_and_exit(run.plan, report, run.root, junit, as_json)


def _start(
    context: "CommandContext",
    commit: str | None,
    chosen: dict[str, Any],
    seeks_failures: bool = True,
) -> tuple["Run", "Interruption"]:
    from testyard.cli import runs
    from testyard.cli.debugging import has_terminal
    from testyard.cli.pytest_options import PytestOptions
    from testyard.core.engine.start import check_runnable

    with context.at_commit(commit):
        base = context.merge_base(chosen["base"])
        asked = PytestOptions(context, context.request(chosen))
        asked.seeks_failures = seeks_failures
        plan = context.plan_as_pytest(asked, base)
        check_runnable(plan)
        asked.check_debugger(plan, has_terminal())
        if chosen["reuse_from"]:
            context.stored_run(chosen["reuse_from"])
        interruption = runs.Interruption()
        run = context.start(plan, base)
    # The run holds its own plan, and with many tests these are much of our memory.
    context.histories.clear()
    return run, interruption
