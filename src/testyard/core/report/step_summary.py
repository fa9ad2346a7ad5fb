"""A run in Markdown, for the summary of a step in GitHub Actions. Users' text is set as code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from click import unstyle

from testyard.core.model.plan import Plan
from testyard.core.model.results import Outcome, Remark, Report, Result, Severity, Verdict
from testyard.core.report.annotations import PARTIAL, is_grave
from testyard.core.report.terminal import counts_of, last_line, reproduce, stage_states
from testyard.core.report.text import code_block, inline_code, table_cell

_IN_FULL = 25
_LISTED = 100
_CUT = "The rest does not fit here. See the step's log.\n\n"


def step_summary(plan: Plan, report: Report, root: Path, room: int) -> bytes:
    """At most `room` bytes. It is cut between blocks, since text must not leave its code block."""
    kept = bytearray()
    for block in _blocks(plan, report, root):
        data = f"{block}\n\n".encode()
        if len(kept) + len(data) + len(_CUT) > room:
            return bytes(kept + _CUT.encode()) if kept else b""
        kept += data
    return bytes(kept)


def _blocks(plan: Plan, report: Report, root: Path) -> Iterator[str]:
    """The gravest come first."""
    is_partial, grave = plan.was_partial(report), list(filter(is_grave, report.remarks))
    sign = "❌" if report.verdict is not Verdict.PASSED else "⚠️" if is_partial or grave else "✅"
    yield f"## {sign} testyard: {report.verdict}" + ", but partial" * is_partial
    yield unstyle(last_line(plan, report))
    if is_partial:
        yield f"**{PARTIAL}**"
    yield from _remarks(sorted(grave, key=lambda remark: remark.severity is Severity.NOTE))
    stages = {stage.name: stage for stage in plan.stages}
    failures = [one for one in report.tests if one.outcome.is_failure]
    failures.sort(key=lambda one: stages[one.stage].config.allow_failure)
    for one in failures[:_IN_FULL]:
        where = f" in {inline_code(one.stage)}" * (len(stages) > 1)
        yield f"### {_title(one.outcome)}: {inline_code(one.id)}{where}"
        yield code_block(one.reason, 1000)
        if one.detail:
            yield f"<details><summary>Details</summary>\n\n{code_block(one.detail)}\n\n</details>"
        command = reproduce(plan, stages[one.stage], one, root, report.seed)
        yield f"Reproduce: {inline_code(command, 2000)}"
    yield from _listing("More failures", failures[_IN_FULL:])
    for outcome in (Outcome.NOT_RUN, Outcome.FLAKY, Outcome.UNFIT):
        yield from _listing(_title(outcome), [r for r in report.tests if r.outcome is outcome])
    if len(stages) > 1:
        results = defaultdict(list)
        for one in report.tests:
            results[one.stage].append(one)
        states = stage_states(report)
        rows = (
            f"| {table_cell(name)} | {states.get(name, '')} | {unstyle(counts_of(results[name]))} |"
            for name in stages
        )
        yield "\n".join(("### Stages\n\n| Stage | State | Results |\n|---|---|---|", *rows))
    if notes := [remark for remark in report.remarks if not is_grave(remark)]:
        yield "### Notes"
        yield from _remarks(notes)


def _title(outcome: Outcome) -> str:
    return outcome.replace("_", " ").capitalize()


def _remarks(remarks: Sequence[Remark]) -> Iterator[str]:
    for one in remarks[:_LISTED]:
        where = f" in {inline_code(one.stage)}" if one.stage else ""
        yield f"**{one.severity.capitalize()}**{where}: {inline_code(one.message, 1000)}"
        if one.detail:
            yield code_block(one.detail)
    yield from _more(remarks)


def _listing(title: str, results: Sequence[Result]) -> Iterator[str]:
    if results:
        heading = f"### {title} ({len(results):,})\n\n| Test | Stage | Reason |\n|---|---|---|"
        cells = (map(table_cell, (one.id, one.stage, one.reason)) for one in results[:_LISTED])
        yield "\n".join((heading, *(f"| {' | '.join(row)} |" for row in cells)))
        yield from _more(results)


def _more(items: Sequence[object]) -> Iterator[str]:
    if len(items) > _LISTED:
        yield f"And {len(items) - _LISTED:,} more."
