"""A run for people: its progress and logs while it lasts, and then its report.

The commands that run or show a run call this. Progress goes to standard error, redrawn in a
terminal and as plain lines anywhere else. The report has the failures first, then the remarks, then
counts that add up to the plan.
"""

import codecs
import contextlib
import functools
import os
import shlex
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import click
from click import style

from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import (
    Outcome,
    Remark,
    RemarkKind,
    Report,
    Result,
    Severity,
    Verdict,
)
from testyard.core.model.run import Attempt, Progress, Provenance, Purpose, ShardProgress
from testyard.core.model.units import count, format_duration
from testyard.core.report.affected import account_lines, miss_lines
from testyard.core.report.extras import asked_listings, slowest_lines
from testyard.core.report.metrics import comparison_lines
from testyard.core.report.text import one_line, printable, read_span
from testyard.worker.events import open_plain_file
from testyard.worker.folder import AttemptFolder
from testyard.worker.ids import narrowest_of, without_variant
from testyard.worker.job import VERIFY
from testyard.worker.output import STACKS_HEADING, without_own_frames

_IN_FULL = 25  # failures shown with their tracebacks
_LISTED = 10
_DETAIL_LINES = 80
_OUTPUT_LINES = 30
_LINES_OF_KIND = {RemarkKind.WARNINGS: _DETAIL_LINES, RemarkKind.COVERAGE: sys.maxsize}
_LINE_WIDTH = 400
_COLOURS = {
    **dict.fromkeys(("passed", "reused"), "green"),
    **dict.fromkeys(("flaky", "not_run", "incomplete", "cancelled"), "yellow"),
    **dict.fromkeys(("failed", "crashed", "timed_out", "failure", "misuse"), "red"),
}
_LABELS = {Severity.FAILURE: "failed", Severity.MISUSE: "error"}
_PLAIN_INTERVAL = 15
_MAX_FAILURES = 100  # a thousand are better read in the report
_ROWS = 12
_Decoder = codecs.getincrementaldecoder("utf-8")


def report_lines(
    plan: Plan, report: Report, root: Path, everything: bool = False, commit: str | None = None
) -> Iterator[str]:
    """`commit` is the run's `pinned_commit`."""
    stages = {stage.name: stage for stage in plan.stages}
    by_outcome, display = defaultdict(list), plan.request.display
    for result in report.tests:
        by_outcome["failure" if result.outcome.is_failure else result.outcome].append(result)
    failures = by_outcome["failure"]
    listing = functools.partial(_listing, name_stage=len(stages) > 1)
    for result in failures if everything else failures[:_IN_FULL]:
        # A script's output is shown once, with its own failure.
        is_told = result.script or result.id in stages[result.stage].benchmarks
        yield from _failure(result, len(stages) > 1, not (is_told or display.hides_output))
        if stages[result.stage].reason != Purpose.IMPORTED:  # which may have been no pytest test
            command = reproduce(plan, stages[result.stage], result, root, report.seed, commit)
            yield f"  {style('Reproduce:', bold=True)} {one_line(command)}\n"
    limit = len(report.tests) if everything else _LISTED
    if not everything:
        yield from listing("More failures", failures[_IN_FULL:], limit)
    yield from listing("Flaky", by_outcome[Outcome.FLAKY], limit)
    was_halted = any(remark.kind is RemarkKind.HALTED for remark in report.remarks)
    if everything or not (was_halted or report.verdict is Verdict.CANCELLED):
        yield from listing("Not run", by_outcome[Outcome.NOT_RUN], limit)
    yield from listing("Unfit", by_outcome[Outcome.UNFIT], limit)
    if everything:
        for outcome in (Outcome.WAIVED, Outcome.SKIPPED, Outcome.XFAILED):
            yield from listing(outcome.capitalize(), by_outcome[outcome], limit)
    else:
        for title, asked in asked_listings(report, display.report_chars):
            yield from listing(title, asked, len(asked))
    if plan.request.selection.waived:
        # A test that one stage passes and another does not still needs its waiver.
        needed = {r.id for r in report.tests if r.outcome not in (Outcome.PASSED, Outcome.UNFIT)}
        passing = [r for r in _waived_among(plan, by_outcome[Outcome.PASSED]) if r.id not in needed]
        title = "Waived, and passing now" + " on the stages that ran" * bool(plan.unselected)
        yield from listing(title, passing, len(passing))
    yield from comparison_lines(plan, report, everything)
    yield from slowest_lines(report, display, lambda one: _name(one, len(stages) > 1))
    yield from _leaks(report.tests, len(stages) > 1)
    yield from account_lines(plan, report.units, everything)
    yield from miss_lines(report.misses, None if everything else _LISTED)
    yield from remark_lines(report.remarks, len(stages) > 1)
    if len(stages) > 1:
        yield from _stage_table(plan, report)
    yield last_line(plan, report)


def _waived_among(plan: Plan, results: list[Result]) -> list[Result]:
    """Under `--waived`, a needed stage, the other tests of a script and fixtures run too."""
    needed = {name for stage in plan.stages for name in stage.needs}
    asked = {(s.name, k): one.scopes for s in plan.stages for k, one in s.inner_suites.items()}
    named = {s.name: set(one.scopes) for s in plan.stages if s.config.ctest for one in s.suites}
    return [
        one
        for one in results
        if one.stage not in needed and one.id in named.get(one.stage, [one.id])
        if narrowest_of(one.id, asked.get((one.stage, one.script or one.id), [one.id]))
    ]


def _failure(result: Result, name_stage: bool, with_output: bool) -> Iterator[str]:
    facts = [result.stage] * name_stage + [format_duration(result.seconds)]
    facts += [f"{result.attempts} attempts"] * (result.attempts > 1)
    heading = _paint(result.outcome, result.outcome.upper().replace("_", " "), bold=True)
    yield f"{heading} {style(one_line(result.id), bold=True)} ({', '.join(facts)})"
    reason, detail, kept = result.reason, result.detail, result.tmp_path
    if kept:
        reason, detail = (text.replace(kept.original, kept.path) for text in (reason, detail))
    yield f"  {one_line(reason)}\n"
    if detail:
        yield _excerpt(detail, _DETAIL_LINES) + "\n"
    if kept:
        cut = "" if kept.whole else " (some were left out, for their size)"
        yield f"  {style('Files:', bold=True)} {one_line(kept.path)}{cut}\n"
    output = read_span(span, 64 << 10) if with_output and (span := result.leading_output) else ""
    # The log ends with the stacks, which have just been shown.
    if output := without_own_frames(output.partition(STACKS_HEADING)[0]).strip("\n"):
        yield f"  {style('Output:', bold=True)}\n{_excerpt(output, _OUTPUT_LINES)}\n"


def pinned_commit(origin: Provenance, head: str | None) -> str | None:
    """The commit to name for the run's code, where `head` is checked out. None has its edits."""
    return None if origin.edited or origin.change or origin.commit == head else origin.commit


def reproduce(
    plan: Plan, stage: StagePlan, result: Result, root: Path, seed: int, commit: str | None = None
) -> str:
    """The command that runs the test again, from the current folder. `root` is the project's."""
    request, keys = plan.request, stage.config
    if (flags := request.submission.words) is not None:
        cases = [result.id] if keys.benchmarks else plan.stages[-1].config.benchmarks
        paths = (os.path.relpath(root / case) for case in cases)
        return shlex.join(["testyard", "perf", "submit", *paths, *flags])
    words = ["testyard", "run"]
    if stage.name != "tests" or len(plan.stages) > 1 or request.selection.stage_list:
        words += ["--stage-list", stage.name]
    timeout = request.timeout and f"{request.timeout:g}s"
    options = {"--site": request.site, "--python": request.python, "--timeout": timeout}
    options |= {"--install-mode": request.install_mode, "--commit": request.commit or commit}
    options["--seed"] = str(seed or "")
    words += [word for flag, value in options.items() if value for word in (flag, value)]
    if request.selection.waived or result.outcome is Outcome.WAIVED:
        words.append("--waived")
    file, separator, rest = without_variant(result.id).partition("::")
    if keys.ctest:
        words.append(result.id)
    elif not keys.is_command and result.id != VERIFY and os.path.basename(file) != "conftest.py":
        path = os.path.relpath(root / ("." if keys.lists_files else keys.root_of(file)) / file)
        words.append(("./" if path.startswith("-") else "") + path + separator + rest)
    hash_seed = {"PYTHONHASHSEED": request.hash_seed} if request.hash_seed else {}
    if variables := request.inherited | hash_seed:
        words = ["env", *map("=".join, variables.items()), *words]
    if request.pytest_args:
        words += ["--", *request.pytest_args]
    return shlex.join(words)


def _excerpt(text: str, limit: int) -> str:
    lines = printable(text).strip("\n").split("\n")
    if len(lines) > limit:
        head, tail = limit // 4, limit - limit // 4
        lines[head:-tail] = [f"[... {len(lines) - limit} more lines: see testyard logs ...]"]
    return "\n".join(f"    {one_line(line, _LINE_WIDTH)}".rstrip() for line in lines)


def _listing(title: str, results: Sequence[Result], limit: int, name_stage: bool) -> Iterator[str]:
    if not results:
        return
    yield style(f"{title} ({len(results):,})", bold=True)
    for result in results[:limit]:
        width = 0 if result.outcome is Outcome.UNFIT else 200  # the arithmetic is shown whole
        reason = f": {one_line(result.reason, width)}" if result.reason else ""
        yield f"  {_name(result, name_stage)}{reason}"
    if len(results) > limit:
        yield f"  and {len(results) - limit:,} more: testyard show --all"
    yield ""


def _name(result: Result, name_stage: bool) -> str:
    return one_line(result.id) + f" ({result.stage})" * name_stage


def _leaks(results: Iterable[Result], name_stage: bool) -> Iterator[str]:
    leaks = [(_name(one, name_stage), command) for one in results for command in one.leaked]
    if leaks:
        yield style(f"Processes left running, now ended ({len(leaks)})", bold=True)
        yield from (f"  {test}: {one_line(command)}" for test, command in leaks)
        yield ""


def remark_lines(remarks: Iterable[Remark], name_stage: bool = True) -> Iterator[str]:
    """Those that differ only in their stage are told once."""
    stages, limits = defaultdict(list), {}
    for remark in remarks:
        limits[remark.detail] = _LINES_OF_KIND.get(remark.kind, _OUTPUT_LINES)
        stages[remark.severity, remark.message, remark.detail].append(remark.stage)
    for (severity, message, detail), names in stages.items():
        where = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        label = _paint(severity, _LABELS.get(severity, severity.value), bold=True)
        yield f"{label}: {f'{where}: ' if name_stage and where else ''}{one_line(message)}"
        if detail:
            yield _excerpt(detail, limits[detail])
    if stages:
        yield ""


def counts_of(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    parts = (_paint(o, f"{counts[o]:,} {o.replace('_', ' ')}") for o in Outcome if counts[o])
    return ", ".join(parts) or "no results"


def stage_states(report: Report) -> dict[str, str]:
    return {one.name: one.state.replace("_", " ") for one in report.stages}


def _stage_table(plan: Plan, report: Report) -> Iterator[str]:
    results = defaultdict(list)
    for result in report.tests:
        results[result.stage].append(result)
    width = max(len(stage.name) for stage in plan.stages)
    states = stage_states(report)
    for name in (stage.name for stage in plan.stages):
        yield f"  {name:{width}}  {states.get(name, ''):11}  {counts_of(results[name])}"
    yield ""


def last_line(plan: Plan, report: Report) -> str:
    word = report.verdict.upper() if report.finished else "NOT FINISHED"
    facts = [f"run {report.run}"] if report.run else []
    facts += ["stalled"] * report.stalled
    facts += ["partial"] * plan.was_partial(report) + ["simulated GPUs"] * plan.simulated
    return (
        f"{_paint(report.verdict, word, bold=True)} {count(len(report.tests), 'test')}: "
        f"{counts_of(report.tests)} in {format_duration(report.seconds)}"
        + (f" ({', '.join(facts)})" if facts else "")
    )


def _paint(word: str, text: str | None = None, bold: bool = False) -> str:
    return style(text or word, fg=_COLOURS.get(word), bold=bold or None)


def say(text: str, nl: bool = True, err: bool = False) -> None:
    """A reader that has left, as `head` does, must not end a run or change its status."""
    try:
        click.echo(text, nl=nl, err=err)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())


@contextlib.contextmanager
def progress_display(
    plain: bool = False,
) -> Iterator[tuple[Callable[[Progress], None], Callable[[], None]]]:
    """Yields a function that shows the progress, and one that clears it until it is next shown."""
    if plain or not sys.stderr.isatty():
        yield _Plain().show, lambda: None
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    console = Console(stderr=True)
    if console.is_dumb_terminal:
        yield _Plain().show, lambda: None
        return
    news, drawn = _News(), 0.0

    def show(progress: Progress) -> None:
        nonlocal drawn
        for line in news.of(progress):
            console.print(Text(line, style="yellow"), soft_wrap=True)
        if time.monotonic() - drawn < 0.2 or not progress.shards:
            return
        drawn = time.monotonic()
        table = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, None, None, 1):
            table.add_column(no_wrap=True, ratio=ratio, overflow="ellipsis")
        unfinished = (shard for shard in progress.shards if shard.state != "done")
        for shard in sorted(unfinished, key=lambda shard: shard.state != "running")[:_ROWS]:
            bar = ProgressBar(shard.total or 1, shard.done, width=20)
            activity = Text(_activity(shard), style="dim")
            table.add_row(Text(shard.name), bar, f"{shard.done}/{shard.total or '?'}", activity)
        live.start()
        live.update(Group(table, Text(_overall(progress), style="bold")), refresh=True)

    def clear() -> None:
        live.update("", refresh=True)  # or its next start would erase as many lines as it had
        live.stop()

    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield show, clear


class _News:
    def __init__(self) -> None:
        self._told = 0

    def of(self, progress: Progress) -> list[str]:
        failures = progress.failures[: _MAX_FAILURES - self._told]
        self._told += len(failures)
        return [*(one_line(item, 300) for item in failures), *map(one_line, progress.news)]


class _Plain:
    def __init__(self) -> None:
        self._news = _News()
        self._told = time.monotonic()
        self._states: dict[str, str] = {}

    def show(self, progress: Progress) -> None:
        lines = self._news.of(progress)
        for shard in progress.shards:
            state = _state(shard)
            if state and self._states.get(shard.name) != state:
                self._states[shard.name] = state
                lines.append(f"{shard.name}: {state}")
        if progress.shards and time.monotonic() - self._told > _PLAIN_INTERVAL:
            self._told = time.monotonic()
            lines.append(_overall(progress))
        for line in lines:
            say(line, err=True)


def _state(shard: ShardProgress) -> str:
    if shard.state == "done":
        return f"ended, {_tally([shard])}" if shard.done else ""
    return "running" if shard.state == "running" else _activity(shard)


def _activity(shard: ShardProgress) -> str:
    prefix = "waiting " if shard.state == "waiting" and shard.activity else ""
    return prefix + one_line(shard.activity)


def _tally(shards: Sequence[ShardProgress]) -> str:
    done, total = sum(shard.done for shard in shards), sum(shard.total for shard in shards)
    failed = sum(shard.failed for shard in shards)
    if not total:
        return "no test has started yet"
    return f"{done:,} of {total:,} done" + f", {failed:,} failed" * bool(failed)


def _overall(progress: Progress) -> str:
    left = progress.seconds_left
    return _tally(progress.shards) + (f", about {format_duration(left)} left" if left else "")


class LogPrinter:
    """Prints attempts' logs as they grow."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._read: dict[Path, tuple[int, codecs.IncrementalDecoder]] = {}
        self._last: Path | None = None

    def print(self, attempts: Iterable[Attempt]) -> None:
        """Whatever was added since the last call, under a heading for each file."""
        for attempt in attempts:
            folder = AttemptFolder(attempt.folder)
            for log in (*folder.logs(), folder.supervisor_log):
                self._print(log, f"{attempt.shard}, attempt {attempt.number}: {log.name}")

    def _print(self, log: Path, title: str) -> None:
        offset, decoder = self._read.get(log) or (0, _Decoder("replace"))
        try:
            descriptor = open_plain_file(log)
        except OSError:
            return
        with open(descriptor, "rb") as file:
            file.seek(offset)
            while chunk := file.read(1 << 20):
                if self._last != log:
                    self._last = log
                    self._write(f"\n######## {title}\n")
                self._write(printable(decoder.decode(chunk)))
            self._read[log] = file.tell(), decoder
