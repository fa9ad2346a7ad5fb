"""How the commands that give a verdict follow a run, print it and exit.

They call it with the run that `context.py` has started, and it hands that to the engine's owner.
"""

import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from testyard.cli import EXIT_CANCELLED, EXIT_MISUSE
from testyard.cli.debugging import lending_terminal
from testyard.core.executors import Executors
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan
from testyard.core.model.results import Report, Severity, Verdict
from testyard.core.model.run import Progress, Run
from testyard.core.report.as_json import document, report_fields
from testyard.core.report.extras import ResultPrinter
from testyard.core.report.plans import summary
from testyard.core.report.terminal import (
    LogPrinter,
    progress_display,
    remark_lines,
    report_lines,
    say,
)

if TYPE_CHECKING:
    from testyard.core.store.database import Database

_CANCEL_PATIENCE = 10  # after this, another Ctrl-C gives up waiting
_EXIT = {
    Verdict.PASSED: 0,
    Verdict.FAILED: 1,
    Verdict.INCOMPLETE: 3,
    Verdict.CANCELLED: EXIT_CANCELLED,
}


class Interruption:
    """From now on Ctrl-C and SIGTERM only ask to cancel, so that no step is left half done."""

    def __init__(self) -> None:
        self._since: float | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since > _CANCEL_PATIENCE:  # Slurm may be out of reach
            click.echo("Jobs may still be running. End them with: testyard cancel", err=True)
            raise KeyboardInterrupt

    def __call__(self) -> bool:
        return self._since is not None


def follow(
    database: "Database",
    run: Run,
    interruption: Interruption,
    as_json: bool,
    executors: Executors | None = None,
) -> Report:
    from testyard.core.engine.owner import drive
    from testyard.core.store.runs import Runs

    is_detailed = run.plan.request.selection.detailed_log
    display = run.plan.request.display
    printers: list[LogPrinter | ResultPrinter] = []
    if is_detailed or display.streams:
        printers.append(LogPrinter(lambda text: say(text, nl=False, err=as_json or is_detailed)))
    if display.verbose:
        printers.append(
            ResultPrinter(lambda text: say(text, err=as_json), len(run.plan.stages) > 1)
        )
    held: list[Progress] = []  # the news that came while a debugger had the terminal
    with lending_terminal() as lender, progress_display(bool(printers)) as (show_progress, clear):

        def show(progress: Progress) -> None:
            if lender.is_lent(clear):
                held.extend([progress] if progress.news or progress.failures else [])
                return
            for printer in printers:
                printer.print(Runs(database).attempts(run.id))
            for one in (*held, progress):
                show_progress(one)
            held.clear()

        report = drive(database, run, show, interruption, executors)
    return against_base(database, run, report)


def follow_and_exit(
    database: "Database",
    run: Run,
    interruption: Interruption,
    junit: Path | None,
    as_json: bool,
    executors: Executors | None = None,
) -> NoReturn:
    report = announce_and_follow(database, run, interruption, as_json, executors)
    print_and_exit(run.plan, report, run.root, junit, as_json)


def announce_and_follow(
    database: "Database",
    run: Run,
    interruption: Interruption,
    as_json: bool,
    executors: Executors | None = None,
) -> Report:
    plan = run.plan
    say("\n".join([*remark_lines(plan.remarks), f"run {run.id}: {summary(plan)}"]), err=True)
    return follow(database, run, interruption, as_json, executors)


def against_base(database: "Database", run: Run, report: Report) -> Report:
    if not run.provenance.base:
        return report
    from testyard.slowdowns.comparison import with_base_notes

    return with_base_notes(database, run, report)


def clear_output(path: Path | None) -> None:
    """Fail before the run rather than after it, and leave no earlier run's file behind."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def print_and_exit(
    plan: Plan,
    report: Report,
    root: Path,
    junit: Path | None,
    as_json: bool,
    everything: bool = False,
    commit: str | None = None,
) -> NoReturn:
    if junit:
        from testyard.core.report.junit import write_junit

        clear_output(junit)
        write_junit(junit, plan, report)
    has_report = not report.is_misuse or any(result.attempts for result in report.tests)
    is_in_report = has_report and not as_json and _is_one_stream()
    if report.is_misuse and not is_in_report:
        errors = [remark for remark in report.remarks if remark.severity is Severity.MISUSE]
        say("\n".join(remark_lines(errors, len(plan.stages) > 1)).rstrip(), err=True)
    if as_json:
        say(document(**report_fields(plan, report)))
    elif has_report:
        say("\n".join(report_lines(plan, report, root, everything, commit)))
    sys.exit(EXIT_MISUSE if report.is_misuse else _EXIT[report.verdict])


def _is_one_stream() -> bool:
    """As on a terminal, where an error on both would show twice."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return False
