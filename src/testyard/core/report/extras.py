"""What pytest's display options add to a run on the terminal: `-v`, `--durations` and `-r`.

`terminal.py` has the report that each run gets.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
from click import style

from testyard.core.model.request import Display
from testyard.core.model.results import Outcome, Report, Result
from testyard.core.model.run import Attempt
from testyard.core.report.text import one_line
from testyard.worker.events import Finished, Tail
from testyard.worker.folder import AttemptFolder
from testyard.worker.job import FAILURES

_FINISHED = b'{"event":"Finished"'


class ResultPrinter:
    """Prints a line for each try of a test, as it ends."""

    def __init__(self, write: Callable[[str], None], name_stage: bool) -> None:
        self._write = write
        self._name_stage = name_stage
        self._tails: dict[Path, Tail] = {}

    def print(self, attempts: Iterable[Attempt]) -> None:
        lines = []
        for attempt in attempts:
            events = AttemptFolder(attempt.folder).events
            tail = self._tails.setdefault(events, Tail(events))
            with contextlib.suppress(OSError, msgspec.MsgspecError):  # The verdict tells of it.
                for line in (one for one in tail.lines() if one.startswith(_FINISHED)):
                    lines.append(self._line(msgspec.json.decode(line, type=Finished), attempt))
        if lines:
            self._write("\n".join(lines))

    def _line(self, one: Finished, attempt: Attempt) -> str:
        has_failed, has_passed = one.outcome in FAILURES, one.outcome in ("passed", "reused")
        colour = "red" if has_failed else "green" if has_passed else "yellow"
        facts = [attempt.stage] * self._name_stage + ["ahead of its turn"] * one.trial
        facts += [one_line(one.reason, 100)] * bool(one.reason and not has_failed)
        word = style(one.outcome.upper().replace("_", " "), fg=colour)
        return f"{one_line(one.test)} {word}" + f" ({', '.join(facts)})" * bool(facts)


def slowest_lines(report: Report, display: Display, name: Callable[[Result], str]) -> Iterator[str]:
    if display.durations is None:
        return
    ran = [one for one in report.tests if one.attempts]
    slowest = heapq.nlargest(display.durations or len(ran), ran, key=lambda one: one.seconds)
    shown = [one for one in slowest if one.seconds >= display.durations_min]
    yield style(f"Slowest tests ({len(slowest):,})", bold=True)
    yield from (f"  {one.seconds:8.2f}s  {name(one)}" for one in shown)
    if quick := len(slowest) - len(shown):
        yield f"  {quick:,} took under {display.durations_min:g}s: show them with -vv"
    yield ""


def asked_listings(report: Report, chars: str) -> Iterator[tuple[str, list[Result]]]:
    """For `-r`. Failures and errors are in each report anyway."""
    wanted = chars.rpartition("N")[2].replace("A", "pa").replace("a", "sxX").replace("P", "p")
    kinds: dict[str, tuple[str, Callable[[Result], bool]]] = {
        "p": ("Passed", lambda one: one.outcome is Outcome.PASSED),
        "s": ("Skipped", lambda one: one.outcome is Outcome.SKIPPED),
        "x": ("Xfailed", lambda one: one.outcome is Outcome.XFAILED),
        "X": ("Passed, though marked xfail", lambda one: one.caveat == "unexpected_pass"),
    }
    for char, (title, holds) in kinds.items():
        if char in wanted:
            yield title, list(filter(holds, report.tests))
