"""What `slowdowns` and `bisect` share: scanning history, and seeing a bisection through."""

import sys
from collections.abc import Sequence

import click

from testyard.cli import EXIT_CANCELLED
from testyard.cli.context import CommandContext
from testyard.cli.runs import Interruption
from testyard.core.engine.owner import drive
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import CONFIG
from testyard.core.report.terminal import progress_display
from testyard.core.store.runs import Runs
from testyard.core.workspace import git
from testyard.core.workspace.checkout import mirror_path
from testyard.core.workspace.git import Lineage
from testyard.slowdowns import store
from testyard.slowdowns.bisector import Bisector
from testyard.slowdowns.detection import refresh
from testyard.slowdowns.model import Bisection, Scan, Slowdown, SlowdownState
from testyard.slowdowns.queries import branch_tip
from testyard.slowdowns.questions import begin, question_about
from testyard.slowdowns.report import answer_lines, opening_line, sample_text
from testyard.slowdowns.sampler import CommitSampler
from testyard.stack.files import folder_to_read


def _require_git(context: CommandContext) -> None:
    if not context.project.top:
        raise UsageError("this folder is not in a git repository", "History follows commits.")


def scan_history(
    context: CommandContext, repository: str | None = None, branch: str | None = None
) -> Scan:
    database, repository = context.database, repository or context.project.repository
    folder = mirror_path(database.home, repository)
    if not folder.is_dir():
        _require_git(context)
        folder = folder_to_read(context.project)
        lineage = Lineage(folder, branch or "HEAD")
        return refresh(database, repository, lineage, branch or git.branch_of(folder) or "HEAD")
    with database.read() as connection:  # a server's, whose mirror names no branch
        tip = branch_tip(connection, repository, branch)
    if not tip:
        raise UsageError(f"{branch or repository} has had no branch run", "Add a push trigger.")
    return refresh(database, repository, Lineage(folder, tip[1]), tip[0])


def sampler_of(context: CommandContext) -> CommitSampler:
    _require_git(context)
    config = context.config
    files = (CONFIG, *config.list_files, *(one.waivers for one in config.stages if one.waivers))
    fallback_files = tuple(name for name in dict.fromkeys(files) if (config.root / name).is_file())
    return CommitSampler(starter=context.starter, fallback_files=fallback_files)


def bisect_open(context: CommandContext, slowdowns: Sequence[Slowdown]) -> None:
    """Bisects the open slowdowns that no bisection has answered yet, the costliest first."""
    sampler, interruption = sampler_of(context), Interruption()
    for slowdown in sorted(slowdowns, key=lambda one: -one.hours_a_week):
        with context.database.read() as connection:
            earlier = store.find_bisections(connection, slowdown=slowdown.id)
        if slowdown.state is not SlowdownState.OPEN or any(one.is_answer for one in earlier):
            continue
        if question := question_about(sampler.starter, slowdown):
            bisection = begin(sampler.starter, question, slowdown.id)
            ended = run_bisection(sampler, bisection, interruption)
            click.echo("\n".join(answer_lines(ended)) + "\n", err=True)


def run_bisection(
    sampler: CommitSampler, bisection: Bisection, interruption: Interruption
) -> Bisection:
    database, head = sampler.starter.database, git.commit_of(sampler.starter.folder)
    bisector = Bisector(sampler, bisection.id, head or bisection.question.bad)
    told, opening = 0, ""
    while True:
        if opening != (opening := opening_line(bisection)):  # its samples may change the question
            click.echo(opening, err=True)
        for sample in (one for one in bisection.samples[told:] if not one.is_pending):
            told += 1
            click.echo(f"{told:>3} {sample_text(bisection.question, sample)}", err=True)
        if bisection.answer:
            return bisection
        if run := bisection.pending_run:
            with progress_display() as (show, _):
                shown = show if sys.stderr.isatty() else lambda _: None
                drive(database, Runs(database).get(run), shown, interruption)
        if interruption():
            click.echo("Stopped. The same command goes on from here.", err=True)
            sys.exit(EXIT_CANCELLED)
        bisection = bisector.step()
