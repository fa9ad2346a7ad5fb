"""Slowdowns in words, and for scripts."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from click import style

from testyard.core.model.units import count, format_duration
from testyard.core.report.text import one_line
from testyard.slowdowns.findings import Survey
from testyard.slowdowns.model import Change, Difference, Slowdown, State

_CHANGES_SHOWN, _DIFFERENCES_SHOWN = 8, 12
_RUNS_NEEDED = 6


def amount(value: float, unit: str) -> str:
    if unit == "s" and value >= 1:
        return format_duration(value)
    number = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"
    return f"{number}s" if unit == "s" else f"{number} {unit}".strip()


def shift(before: float, after: float, unit: str) -> str:
    text = f"{amount(before, unit)} -> {amount(after, unit)}"
    if before <= 0 or after <= 0:
        return text
    ratio = after / before
    return f"{text} ({ratio:.1f}x)" if ratio >= 2 else f"{text} ({ratio - 1:+.0%})"


def gpu_time(seconds: float, has_gpus: bool) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} {'GPU ' * has_gpus}hours"
    return format_duration(seconds) + " of GPU time" * has_gpus


def difference_text(one: Difference) -> str:
    before, after = (
        (side or "(none)").replace("sha256:", "")[: 12 if one.kind == "image" else 100]
        for side in (one.before, one.after)
    )
    return f"{one.name} {before} -> {after}"


def surroundings_lines(
    image_changes: Sequence[str], differences: Sequence[Difference]
) -> Iterator[str]:
    yield from (f"image change  {line}" for line in image_changes)
    yield from (f"differs       {difference_text(d)}" for d in differences[:_DIFFERENCES_SHOWN])
    if rest := differences[_DIFFERENCES_SHOWN:]:
        yield f"differs       {count(len(rest), 'more package')}"


def slowdown_lines(slowdown: Slowdown, bisected: Sequence[str] = ()) -> Iterator[str]:
    """`bisected` is what its bisections have said."""
    is_certain = any(one.is_certain for one in slowdown.changes)
    title = f"{'Slowdown' if is_certain else 'Jump'} {slowdown.id}"
    if slowdown.state is not State.OPEN:
        title += f" ({slowdown.state}{': ' * bool(slowdown.note)}{slowdown.note})"
    seconds = slowdown.hours_a_week * 3600
    cost = f", costs {gpu_time(seconds, any(one.gpus for one in slowdown.changes))} a week"
    yield style(one_line(title), bold=True) + f": {_range(slowdown)}" + cost * (seconds >= 1)
    lines = [_change(one) for one in slowdown.changes[:_CHANGES_SHOWN]]
    if rest := slowdown.changes[_CHANGES_SHOWN:]:
        lines.append(f"and {len(rest):,} more; --json has them all")
    lines += _threats(slowdown.changes)
    lines += surroundings_lines(slowdown.image_changes, slowdown.differences)
    lines += bisected
    if not bisected and slowdown.state is State.OPEN:
        lines.append(f"next          {advice(slowdown, is_certain)}")
    yield from (f"  {one_line(line)}" for line in lines)


def _range(slowdown: Slowdown) -> str:
    good, bad = slowdown.good[:10], slowdown.bad[:10]
    if slowdown.suspects > 1:
        return f"one of the {slowdown.suspects} commits {good}..{bad}"
    return f"since commit {bad}" if slowdown.suspects else f"between two runs of {bad}"


def _change(change: Change) -> str:
    subject = change.subject
    where = subject.hardware if subject.kind == "stage" else f"{subject.stage}, {subject.hardware}"
    moved = shift(change.before, change.after, change.unit)
    return f"{subject.title} [{where}]: {moved}" + ", recovered" * change.has_recovered


def _threats(changes: Iterable[Change]) -> Iterator[str]:
    threats = {one.subject.stage: one.threat for one in changes if not one.has_recovered}
    for stage, threat in threats.items():
        if threat:
            used, was, limit = map(format_duration, (threat.after, threat.before, threat.seconds))
            share = f"{threat.after / threat.seconds:.0%} of"
            share = "over" if threat.after > threat.seconds else share
            yield f"budget        {stage} takes {used} (was {was}), {share} its {limit}"


def advice(slowdown: Slowdown, is_certain: bool) -> str:
    if not slowdown.suspects:
        return "no commit is suspect, so look at the machines and at what the stage downloads"
    if all(one.subject.kind == "stage" for one in slowdown.changes):
        between = shlex.join((slowdown.good[:10], slowdown.bad[:10]))
        return f"no test shows it, so look for new tests, and at: testyard image-diff {between}"
    command = f"testyard bisect --slowdown {slowdown.id}"
    return command if is_certain else f"too new to be sure; measure it again with: {command}"


def survey_line(survey: Survey) -> str:
    states = Counter(one.state for one in survey.findings)
    opened = states.pop(State.OPEN, 0)
    text = count(opened, "open finding") if opened else "No open finding"
    text += f" in {count(survey.series, 'series', 'series')} from {count(survey.runs, 'run')}."
    if states:
        text += f" --all shows {', '.join(f'{states[one]} {one}' for one in states)}."
    if survey.elsewhere:
        text += f" {count(survey.elsewhere, 'run')} tested commits that are not on this branch."
    if survey.longest < _RUNS_NEEDED:
        text += (
            f"\nA step takes {_RUNS_NEEDED} runs of one test on committed code to show."
            " `testyard import junit` loads older ones."
        )
    return text


def slowdown_fields(slowdown: Slowdown) -> dict[str, Any]:
    return {**msgspec.to_builtins(slowdown), "hours_a_week": slowdown.hours_a_week}
