"""Costs as tables, as JSON and as CSV."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from click import style
from msgspec import structs

from testyard.core.model.units import count, format_duration, format_share
from testyard.core.report.text import one_line
from testyard.costs.ranking import Cost, Costs

_KINDS = {
    "purposes": "purpose",
    "pools": "pool",
    "stages": "stage",
    "tests": "test",
    "fixtures": "fixture",
    "flaky": "flaky",
}
_COLUMNS = [name for name in Cost.__struct_fields__ if name != "stages"]
_MOST_BENEATH = 5  # stages of a test
_MOST_TOLD = 5  # stages that sharing would make cheaper
_FORMULA_STARTS = ("=", "+", "-", "@")

Columns = Mapping[str, Callable[[Cost], str]]


def costs_fields(costs: Costs) -> dict[str, Any]:
    rankings = {name: list(map(cost_fields, getattr(costs, name))) for name in _KINDS}
    return structs.asdict(costs) | rankings | {"total": cost_fields(costs.total)}


def costs_csv(costs: Costs) -> str:
    """All rankings in one table, which its first column tells apart."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(("kind", *_COLUMNS))
    rankings = {kind: getattr(costs, name) for name, kind in _KINDS.items()}
    for kind, ranking in {"total": [costs.total], **rankings}.items():
        for one in ranking:
            lines = [(kind, one), *((f"{kind}_stage", part) for part in beneath(one, None))]
            for name, fields in ((name, cost_fields(cost)) for name, cost in lines):
                writer.writerow((name, *(_cell(fields[key]) for key in _COLUMNS)))
    return text.getvalue()


def beneath(cost: Cost, most: int | None = _MOST_BENEATH) -> list[Cost]:
    """The line of a test with one stage already says all of it."""
    return [] if cost.stage else (cost.stages or [])[:most]


def cost_fields(cost: Cost) -> dict[str, Any]:
    parts = [cost_fields(one) for one in cost.stages] if cost.stages else None
    fields = structs.asdict(cost) | {"stages": parts}
    return {key: round(to, 6) if isinstance(to, float) else to for key, to in fields.items()}


def _cell(value: object) -> object:
    """A spreadsheet runs what looks like a formula, also after a `;` or a tab that it splits at."""
    if not isinstance(value, str):
        return value
    parts = one_line(value).replace("\t", "\\t").split(";")
    starts = [part.lstrip(' "').startswith(_FORMULA_STARTS) for part in parts]
    return ";".join("'" * starts[at] + part for at, part in enumerate(parts))


def costs_lines(costs: Costs) -> Iterator[str]:
    total, has_gpus = costs.total, costs.ranked_by == "gpu_hours"
    spent: Columns = {
        **({"GPU hours": lambda one: _hours(one.gpu_hours)} if has_gpus else {}),
        "time": lambda one: _time(one.seconds),
        "share": lambda one: _percent(one.share),
    }
    runs: Columns = {"runs": lambda one: f"{one.runs:,}"}
    budget: Columns = {"of budget": lambda one: _percent(one.budget_share)}
    retries: Columns = {"retries": lambda one: _time(one.retry_seconds)}
    waste: Columns = {
        **retries,
        "queued": lambda one: _time(one.queue_seconds),
        "reused": lambda one: _time(one.reuse_seconds),
    }
    flakes: Columns = {
        "flakes": lambda one: f"{one.flakes:,}",
        "of runs": lambda one: _percent(one.flake_rate),
    }

    def mean(one: Cost) -> str:
        return _time(one.mean_seconds)

    def amount(seconds: float | None, hours: float | None) -> str:
        return format_duration(seconds or 0) + f" ({_hours(hours or 0)} GPU hours)" * has_gpus

    tables: list[tuple[str, list[Cost], Columns]] = [
        ("Tests", costs.tests, {**spent, **runs, "mean": mean, **budget}),
        ("Fixtures", costs.fixtures, {**spent, "setups": runs["runs"], "mean": mean, **budget}),
        ("Stages", costs.stages, {**spent, **runs, "longest shard": mean, **budget, **waste}),
        ("Pools", costs.pools, {**spent, **waste}),
        ("Purposes", costs.purposes, {**spent, **runs}),
        ("Flakiest tests", costs.flaky, {**flakes, **retries}),
    ]
    for title, ranking, columns in tables:
        yield from _table(title, ranking, columns, len(costs.stages) > 1)
    since = f"{datetime.fromtimestamp(costs.since, UTC):%Y-%m-%d}"
    took = amount(total.seconds, total.gpu_hours) + ", on simulated GPUs too" * costs.simulated
    yield f"{count(total.runs, 'run')} since {since} took {took}."
    yield (
        f"Retries took {amount(total.retry_seconds, total.retry_gpu_hours)} of that. "
        f"Jobs queued for {format_duration(total.queue_seconds or 0)}. "
        f"Reuse saved {amount(total.reuse_seconds, total.reuse_gpu_hours)}."
    )
    if misses := costs.misses:
        files = len({one.file for one in misses if not one.cleared})
        yield (
            f"Full runs found {count(len(misses), 'failure')} that reuse would have missed. "
            f"Files that always run for that: {files:,}. See: testyard misses"
        )
    for one in sorted(costs.stages, key=lambda one: -(one.sharing_gpu_hours or 0))[:_MOST_TOLD]:
        if saved := one.sharing_gpu_hours:
            yield (
                f'With processes = "auto", {one_line(one.name)} would save up to {_hours(saved)} '
                f"GPU hours, or {_percent(saved / one.gpu_hours)} of its time."
            )


def _table(
    title: str, ranking: Sequence[Cost], columns: Columns, name_stage: bool
) -> Iterator[str]:
    """Names come last, since they can be of any length. A column with no value is left out."""
    if not ranking:
        return
    lines, names = [], []
    for one in ranking:
        parts = beneath(one)
        lines += [one, *parts]
        where = count(len(one.stages or ()), "stage") if parts else name_stage and one.stage
        names.append(one.name + f" ({where})" * bool(where))
        names += (f"  on {part.stage}" for part in parts)
    cells = [[heading, *map(cell, lines)] for heading, cell in columns.items()]
    cells = [[text.rjust(max(map(len, one))) for text in one] for one in cells if any(one[1:])]
    heading, *rows = zip(*cells, ["", *map(one_line, names)], strict=True)
    yield style(title, bold=True)
    yield style("  ".join(("", *heading)).rstrip(), dim=True)
    yield from ("  ".join(("", *row)) for row in rows)
    yield ""


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.2f}"


def _time(seconds: float | None) -> str:
    return format_duration(seconds) if seconds else ""


def _percent(share: float | None) -> str:
    return "" if share is None else format_share(share)
