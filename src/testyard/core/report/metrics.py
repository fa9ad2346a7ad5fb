"""The metrics of tests against their baselines, for the terminal, JSON and Markdown.

The other reports, the bot's comment and the dashboard call it. `compare` does the judging.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from click import style

from testyard.core.model.metrics import Comparison, compare
from testyard.core.model.plan import Plan
from testyard.core.model.results import Report, Result
from testyard.core.report.text import one_line, table_cell

_STATES = {"passed": "ok", "regressed": "regressed", "warned": "regressed, allowed"}
_COLOURS = {"passed": "green", "regressed": "red", "warned": "yellow", "no_baseline": "yellow"}
_GRAVEST_FIRST = ("regressed", "warned", "no_baseline", "passed")
TABLE_HEADER = (
    "| Case | Metric | Measured | Baseline | Change | Allowed | |\n|---|---|--:|--:|--:|--:|---|"
)


def comparisons_of(plan: Plan, report: Report) -> list[tuple[Result, list[Comparison]]]:
    thresholds = {stage.name: stage.thresholds for stage in plan.stages if stage.thresholds}
    results = (r for r in report.tests if r.metrics and r.id in thresholds.get(r.stage, ()))
    return [(one, compare(thresholds[one.stage][one.id], one.metrics)) for one in results]


def comparison_fields(plan: Plan, report: Report) -> list[dict[str, Any]]:
    return [
        {
            "id": result.id,
            "stage": result.stage,
            "metric": one.measured.name,
            "value": one.measured.value,
            "unit": one.measured.unit,
            "better": one.limit.better,
            "baseline": one.limit.baseline,
            "baseline_from": one.limit.origin,
            "limit": one.limit.worst,
            "change": one.change,
            "state": one.state,
        }
        for result, comparisons in comparisons_of(plan, report)
        for one in comparisons
    ]


def comparison_lines(plan: Plan, report: Report, everything: bool) -> Iterator[str]:
    """With `everything`, also the metrics that have no limit."""
    found = comparisons_of(plan, report)
    if found:
        yield style("Benchmarks", bold=True)
    for result, comparisons in found:
        yield f"  {one_line(result.id)}" + f" ({result.stage})" * (len(plan.stages) > 1)
        limited = {one.measured.name: one for one in comparisons}
        shown = [one for one in result.metrics if everything or one.name in limited]
        width = max((len(one.name) for one in shown), default=0)
        for metric in shown:
            line = f"    {metric.name:{width}} {metric.value:12,.2f} {metric.unit:6}"
            judged = f"  {_against_baseline(one)}" if (one := limited.get(metric.name)) else ""
            yield one_line(line).rstrip() + judged
    if found:
        yield ""


def _against_baseline(one: Comparison) -> str:
    state = style(_STATES.get(one.state, "no baseline"), fg=_COLOURS[one.state])
    if one.change is None:
        return state
    return f"{one.change:+6.1%} against {one.limit.baseline:,.2f} from {one.limit.origin}: {state}"


def comparison_rows(plan: Plan, report: Report) -> Iterable[str]:
    """Of a Markdown table."""
    pairs = [(result, one) for result, found in comparisons_of(plan, report) for one in found]
    for result, one in sorted(pairs, key=lambda pair: _GRAVEST_FIRST.index(pair[1].state)):
        limit, state = one.limit, _STATES.get(one.state, "no baseline")
        numbers = ["", "", ""]
        if one.change is not None:
            allowed = f"{'-' if limit.better == 'higher' else '+'}{limit.tolerance * 100:g}%"
            numbers = [f"{limit.baseline:,.2f}", f"{one.change:+.1%}", allowed]
        cells = [
            table_cell(result.id, 120),
            table_cell(one.measured.name),
            table_cell(f"{one.measured.value:,.2f} {one.measured.unit}", 40),
            *numbers,
            f"**{state}**" if one.state == "regressed" else state,
        ]
        yield f"| {' | '.join(cells)} |"
