"""How the commands that give a verdict follow a run, print it and exit."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from testyard.cli import EXIT_CANCELLED, EXIT_MISUSE
from testyard.model.errors import UsageError
from testyard.model.plan import Plan
from testyard.model.results import Remark, Report, Severity, Verdict
from testyard.model.run import Run
from testyard.report.as_json import document, report_fields
from testyard.report.live import progress_display
from testyard.report.terminal import remark_lines, report_lines

if TYPE_CHECKING:
    from testyard.store.database import Database

_EXIT = {
    Verdict.PASSED: 0,
    Verdict.FAILED: 1,
    Verdict.INCOMPLETE: 3,
    Verdict.CANCELLED: EXIT_CANCELLED,
}


class Interruption:
    """From now on Ctrl-C and SIGTERM only ask to cancel, so that no step is left half done."""

    def __init__(self) -> None:
        self._happened = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self._happened = True

    def __call__(self) -> bool:
        return self._happened


def follow(
    database: "Database", run: Run, interruption: Interruption, remarks: tuple[Remark, ...] = ()
) -> Report:
    from testyard.engine.driver import drive

    with progress_display() as show:
        return drive(database, run, show, interruption, remarks)


def clear_output(path: Path | None) -> None:
    """Fail before the run rather than after it, and leave no earlier run's file behind."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def conclude(
    plan: Plan,
    report: Report,
    root: Path,
    junit: Path | None,
    as_json: bool,
    everything: bool = False,
) -> NoReturn:
    if junit:
        from testyard.report.junit import write_junit

        clear_output(junit)
        write_junit(junit, plan, report)
    if report.is_misuse:
        errors = [remark for remark in report.remarks if remark.severity is Severity.MISUSE]
        click.echo("\n".join(remark_lines(errors, len(plan.stages) > 1)).rstrip(), err=True)
    if as_json:
        click.echo(document(**report_fields(plan, report)))
    elif not report.is_misuse or any(result.attempts for result in report.tests):
        click.echo("\n".join(report_lines(plan, report, root, everything)))
    sys.exit(EXIT_MISUSE if report.is_misuse else _EXIT[report.verdict])
