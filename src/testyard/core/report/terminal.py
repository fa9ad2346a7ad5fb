"""A run for people: failures first, then remarks, then counts that add up to the plan."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from click import style

from testyard.core.model.plan import Plan
from testyard.core.model.results import Outcome, Remark, Report, Result, Severity, Verdict
from testyard.core.model.run import Purpose
from testyard.core.model.units import count, format_duration
from testyard.core.report.metrics import comparison_lines
from testyard.core.report.reproduce import reproduce
from testyard.core.report.text import one_line, printable, read_span
from testyard.worker.output import STACKS_HEADING, without_own_frames

_IN_FULL = 25  # failures shown with their tracebacks
_LISTED = 10
_DETAIL_LINES = 80
_OUTPUT_LINES = 30
_LINE_WIDTH = 400
_COLOURS = {
    **dict.fromkeys(("passed", "reused"), "green"),
    **dict.fromkeys(("flaky", "not_run", "incomplete", "cancelled"), "yellow"),
    **dict.fromkeys(("failed", "crashed", "timed_out", "failure", "misuse"), "red"),
}
_LABELS = {Severity.FAILURE: "failed", Severity.MISUSE: "error"}


def report_lines(plan: Plan, report: Report, root: Path, everything: bool = False) -> Iterator[str]:
    stages = {stage.name: stage for stage in plan.stages}
    by_outcome = defaultdict(list)
    for result in report.tests:
        by_outcome["failure" if result.outcome.is_failure else result.outcome].append(result)
    failures = by_outcome["failure"]
    listing = functools.partial(_listing, name_stage=len(stages) > 1)
    for result in failures if everything else failures[:_IN_FULL]:
        is_benchmark = result.id in stages[result.stage].benchmarks
        yield from _failure(result, len(stages) > 1, with_output=not is_benchmark)
        if stages[result.stage].reason != Purpose.IMPORTED:  # which may have been no pytest test
            command = reproduce(plan, stages[result.stage], result, root)
            yield f"  {style('Reproduce:', bold=True)} {one_line(command)}\n"
    limit = len(report.tests) if everything else _LISTED
    if not everything:
        yield from listing("More failures", failures[_IN_FULL:], limit)
    yield from listing("Flaky", by_outcome[Outcome.FLAKY], limit)
    if report.verdict is not Verdict.CANCELLED or everything:
        yield from listing("Not run", by_outcome[Outcome.NOT_RUN], limit)
    yield from listing("Unfit", by_outcome[Outcome.UNFIT], limit)
    if everything:
        for outcome in (Outcome.WAIVED, Outcome.SKIPPED, Outcome.XFAILED):
            yield from listing(outcome.capitalize(), by_outcome[outcome], limit)
    if plan.request.selection.waived:
        needed = {name for stage in plan.stages for name in stage.needs}
        passing = [one for one in by_outcome[Outcome.PASSED] if one.stage not in needed]
        yield from listing("Waived, and passing now", passing, len(passing))
    yield from comparison_lines(plan, report, everything)
    yield from _leaks(report.tests, len(stages) > 1)
    yield from remark_lines(report.remarks, len(stages) > 1)
    if len(stages) > 1:
        yield from _stage_table(plan, report)
    yield _last_line(plan, report)


def _paint(word: str, text: str | None = None, bold: bool = False) -> str:
    return style(text or word, fg=_COLOURS.get(word), bold=bold or None)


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
    leaks = [
        (_name(result, name_stage), command) for result in results for command in result.leaked
    ]
    if leaks:
        yield style(f"Processes left running, now ended ({len(leaks)})", bold=True)
        yield from (f"  {test}: {one_line(command)}" for test, command in leaks)
        yield ""


def remark_lines(remarks: Iterable[Remark], name_stage: bool = True) -> Iterator[str]:
    """Those that differ only in their stage are told once."""
    stages = defaultdict(list)
    for remark in remarks:
        stages[remark.severity, remark.message, remark.detail].append(remark.stage)
    for (severity, message, detail), names in stages.items():
        where = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        label = _paint(severity, _LABELS.get(severity, severity.value), bold=True)
        yield f"{label}: {f'{where}: ' if name_stage and where else ''}{one_line(message)}"
        if detail:
            yield _excerpt(detail, _OUTPUT_LINES)
    if stages:
        yield ""


def _counts(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    parts = (_paint(o, f"{counts[o]:,} {o.replace('_', ' ')}") for o in Outcome if counts[o])
    return ", ".join(parts) or "no results"


def _stage_table(plan: Plan, report: Report) -> Iterator[str]:
    results = defaultdict(list)
    for result in report.tests:
        results[result.stage].append(result)
    width = max(len(stage.name) for stage in plan.stages)
    for stage in plan.stages:
        yield f"  {stage.name:{width}}  {_counts(results[stage.name])}"
    yield ""


def _last_line(plan: Plan, report: Report) -> str:
    word = report.verdict.upper() if report.finished else "NOT FINISHED"
    facts = [f"run {report.run}"] if report.run else []
    facts += ["partial"] * plan.was_partial(report) + ["simulated GPUs"] * plan.simulated
    return (
        f"{_paint(report.verdict, word, bold=True)} {count(len(report.tests), 'test')}: "
        f"{_counts(report.tests)} in {format_duration(report.seconds)}"
        + (f" ({', '.join(facts)})" if facts else "")
    )
