"""Slowdowns and bisections in words and in JSON: for the terminal, scripts and comments."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from click import style

from testyard.core.model.units import count, format_duration
from testyard.core.report.text import code_block, inline_code, one_line
from testyard.slowdowns.model import (
    Bisection,
    Cause,
    Difference,
    Question,
    Sample,
    Scan,
    SeriesChange,
    Slowdown,
    SlowdownState,
)

_CHANGES_SHOWN, _DIFFERENCES_SHOWN = 8, 12
_RUNS_NEEDED = 6
_COLOURS = {Cause.CULPRIT: "red", Cause.ENVIRONMENT: "yellow"}
_VALUES_SHOWN = 12


def _amount(value: float, unit: str) -> str:
    if unit == "s" and value >= 1:
        return format_duration(value)
    number = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"
    return f"{number}s" if unit == "s" else f"{number} {unit}".strip()


def shift(before: float, after: float, unit: str) -> str:
    text = f"{_amount(before, unit)} -> {_amount(after, unit)}"
    if before <= 0 or after <= 0:
        return text
    ratio = after / before
    return f"{text} ({ratio:.1f}x)" if ratio >= 2 else f"{text} ({ratio - 1:+.0%})"


def _gpu_time(seconds: float, has_gpus: bool) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} {'GPU ' * has_gpus}hours"
    return format_duration(seconds) + " of GPU time" * has_gpus


def _difference_text(one: Difference) -> str:
    before, after = (
        (side or "(none)").replace("sha256:", "")[: 12 if one.kind == "image" else 100]
        for side in (one.before, one.after)
    )
    return f"{one.name} {before} -> {after}"


def _surroundings_lines(
    image_changes: Sequence[str], differences: Sequence[Difference]
) -> Iterator[str]:
    yield from (f"image change  {line}" for line in image_changes)
    yield from (f"differs       {_difference_text(d)}" for d in differences[:_DIFFERENCES_SHOWN])
    if rest := differences[_DIFFERENCES_SHOWN:]:
        yield f"differs       {count(len(rest), 'more package')}"


def slowdown_lines(slowdown: Slowdown, bisected: Sequence[str] = ()) -> Iterator[str]:
    """`bisected` is what its bisections have said."""
    is_certain = any(one.is_certain for one in slowdown.changes)
    title = f"{'Slowdown' if is_certain else 'Jump'} {slowdown.id}"
    if slowdown.state is not SlowdownState.OPEN:
        title += f" ({slowdown.state}{': ' * bool(slowdown.note)}{slowdown.note})"
    seconds = slowdown.hours_a_week * 3600
    cost = f", costs {_gpu_time(seconds, any(one.gpus for one in slowdown.changes))} a week"
    yield style(one_line(title), bold=True) + f": {_range(slowdown)}" + cost * (seconds >= 1)
    lines = [_change(one) for one in slowdown.changes[:_CHANGES_SHOWN]]
    if rest := slowdown.changes[_CHANGES_SHOWN:]:
        lines.append(f"and {len(rest):,} more; --json has them all")
    lines += _threats(slowdown.changes)
    lines += _surroundings_lines(slowdown.image_changes, slowdown.differences)
    lines += bisected
    if not bisected and slowdown.state is SlowdownState.OPEN:
        lines.append(f"next          {advice(slowdown, is_certain)}")
    yield from (f"  {one_line(line)}" for line in lines)


def _range(slowdown: Slowdown) -> str:
    good, bad = slowdown.good[:10], slowdown.bad[:10]
    if slowdown.suspects > 1:
        return f"one of the {slowdown.suspects} commits {good}..{bad}"
    return f"since commit {bad}" if slowdown.suspects else f"between two runs of {bad}"


def _change(change: SeriesChange) -> str:
    subject = change.subject
    where = subject.hardware if subject.kind == "stage" else f"{subject.stage}, {subject.hardware}"
    moved = shift(change.before, change.after, change.unit)
    return f"{subject.title} [{where}]: {moved}" + ", recovered" * change.has_recovered


def _threats(changes: Iterable[SeriesChange]) -> Iterator[str]:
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


def scan_line(scan: Scan) -> str:
    states = Counter(one.state for one in scan.slowdowns)
    opened = states.pop(SlowdownState.OPEN, 0)
    text = count(opened, "open finding") if opened else "No open finding"
    text += f" in {count(scan.series, 'series', 'series')} from {count(scan.runs, 'run')}."
    if states:
        text += f" --all shows {', '.join(f'{states[one]} {one}' for one in states)}."
    if scan.elsewhere:
        text += f" {count(scan.elsewhere, 'run')} tested commits that are not on this branch."
    if scan.longest < _RUNS_NEEDED:
        text += (
            f"\nA step takes {_RUNS_NEEDED} runs of one test on committed code to show."
            " `testyard import junit` loads older ones."
        )
    return text


def by_urgency(slowdowns: Iterable[Slowdown]) -> list[Slowdown]:
    """The open ones first, and among those the costliest."""
    return sorted(slowdowns, key=lambda s: (s.state is not SlowdownState.OPEN, -s.hours_a_week))


def listed_fields(slowdown: Slowdown, bisections: Sequence[Bisection]) -> dict[str, Any]:
    return slowdown_fields(slowdown) | {"bisections": list(map(bisection_fields, bisections))}


def slowdown_fields(slowdown: Slowdown) -> dict[str, Any]:
    return {**msgspec.to_builtins(slowdown), "hours_a_week": slowdown.hours_a_week}


def _what_is_measured(question: Question) -> str:
    if question.symptom == "failure":
        return f"the failure of {question.test}"
    return f"{'the duration of ' * (not question.metric)}{question.subject.title}"


def opening_line(bisection: Bisection) -> str:
    question = bisection.question
    if question.suspect:
        scope = f"{question.bad[:10]} with and without {question.suspect[:10]}"
    else:
        commits = count(len(bisection.commits) - 1, "commit")
        scope = f"{commits}, {question.good[:10]}..{question.bad[:10]}"
    where = f"{question.stage}, {question.hardware}"
    return one_line(f"bisection {bisection.id}: {_what_is_measured(question)} [{where}]; {scope}")


def sample_text(question: Question, sample: Sample) -> str:
    if sample.is_pending:
        value = "running"
    elif sample.value is None:
        value = f"no value: {sample.reason}"
    else:
        value = _value(question, sample.value) + ", timed out" * sample.has_timed_out
    run = f" (run {sample.run})" if sample.run else ""
    return one_line(f"{_side_of(question, sample)}: {value}", 300) + run


def _side_of(question: Question, sample: Sample) -> str:
    return _tree_of(question, sample) + ", under its former id" * sample.is_former


def _tree_of(question: Question, sample: Sample) -> str:
    commit, suspect = sample.commit[:10], (sample.suspect or "")[:10]
    if sample.applied:
        return f"{commit} with {sample.applied[:10]} on top"
    if sample.role == "check":
        side = "bad" if sample.commit == question.bad else "good"
        return f"{side} {commit}" + ", with other seeds" * sample.is_reseeded
    if sample.is_reverted:
        return f"{commit} with {suspect} reverted"
    if sample.role == "without":
        return f"{commit}, the parent of {suspect}"
    return f"{commit} as it is" if sample.suspect else commit


def verdict_text(bisection: Bisection) -> str:
    answer = bisection.answer
    if not answer:
        state = "stopped" if bisection.is_stopped else "under way"
        return f"{state}, after {count(bisection.times_run, 'sample')}"
    if answer.commit:
        return f"culprit {answer.commit[:10]} {answer.title}"
    return f"{answer.conclusion}: {answer.reason}"


def bisected_lines(slowdown: Slowdown, bisections: Sequence[Bisection]) -> Iterator[str]:
    """One range of commits can hold a culprit for each of a slowdown's tests."""
    latest = {one.question.subject: one for one in bisections if one.is_answer or not one.answer}
    changes = [one for one in slowdown.changes if one.subject.kind in ("test", "metric")]
    for subject, one in latest.items():
        yield "bisected      " + f"{subject.title}: " * (len(changes) > 1) + verdict_text(one)
    culprits = [one.answer.commit for one in latest.values() if one.answer and one.answer.commit]
    others = [one.subject for one in changes if one.subject not in latest and not one.has_recovered]
    if culprits and others and slowdown.suspects > 1 and slowdown.state is SlowdownState.OPEN:
        words = ["testyard", "bisect", others[0].name, "--stage", others[0].stage]
        words += ["--metric", others[0].metric] if others[0].metric else []
        command = shlex.join([*words, "--suspect", culprits[0][:10]])
        yield f"next          the others may have another cause; to see: {command}"


def _last_suspect(bisection: Bisection) -> str | None:
    answer = bisection.answer
    assert answer
    tried = [one.suspect for one in bisection.samples if one.suspect]
    return answer.commit or (tried[-1] if tried and len(answer.left) < 2 else None)


def evidence_sides(bisection: Bisection) -> dict[str, list[Sample]]:
    """The samples that the answer rests on, by the name of their side. Each has a value."""
    assert bisection.answer
    suspects = (None, _last_suspect(bisection), bisection.answer.partner)
    sides: dict[str, list[Sample]] = {}
    breakage = bisection.question.breakage
    for one in (one for one in bisection.samples if one.role == "check" or one.suspect):
        is_replaced = one.is_absent and not one.is_former and breakage and breakage.former
        if one.value is not None and one.suspect in suspects and not is_replaced:
            sides.setdefault(_side_of(bisection.question, one), []).append(one)
    return sides


def evidence_lines(bisection: Bisection) -> Iterator[str]:
    """A line for each side."""
    question, answer = bisection.question, bisection.answer
    assert answer
    sides, suspect = evidence_sides(bisection), _last_suspect(bisection)
    width = max(map(len, sides), default=0)
    for side, samples in sides.items():
        values = [one.value or 0 for one in samples]
        if absent := [one.reason for one in samples if one.is_absent]:
            yield f"{side:<{width}}  does not fail: {absent[-1]}"
        elif question.symptom == "failure":
            yield f"{side:<{width}}  failed {sum(values):.0f} of {len(values)}"
        else:
            shown = "  ".join(_value(question, value) for value in values[:_VALUES_SHOWN])
            yield f"{side:<{width}}  {shown}" + "  ..." * (len(values) > _VALUES_SHOWN)
    for one in (one for one in bisection.samples if one.is_reverted and one.value is None):
        if one.suspect == suspect and not one.may_repeat:
            yield f"The parent stands in for the revert, since {one.reason}"
    yield from _surroundings_lines(answer.image_changes, answer.differences)


def answer_lines(bisection: Bisection) -> Iterator[str]:
    answer = bisection.answer
    assert answer
    word = style(answer.conclusion.upper(), fg=_COLOURS.get(answer.conclusion), bold=True)
    yield from (f"  {one_line(line)}" for line in evidence_lines(bisection))
    if left := answer.left:
        ends = f"{left[0][:10]} to {left[-1][:10]}" if left[1:] else left[0][:10]
        yield f"  {count(len(left), 'commit')} left: {ends}"
    if answer.commit:
        yield f"{word} {answer.commit} {one_line(answer.title, 100)}"
        yield one_line(f"With it, {_effect(bisection)}. {cost_text(bisection)}")
    else:
        yield f"{word} {one_line(answer.reason, 600)} No commit is blamed. {cost_text(bisection)}"


def culprit_comment(bisection: Bisection) -> str:
    question, answer = bisection.question, bisection.answer
    assert answer and answer.commit
    words = ["testyard", "bisect", question.test, "--stage", question.stage]
    for flag, value in {"--metric": question.metric, "--fixture": question.fixture}.items():
        words += [flag, value] if value else []
    words += ["--better", question.better] if question.metric and question.better else []
    command = shlex.join([*words, "--suspect", answer.commit[:10], "--bad", question.bad[:10]])
    blocks = [
        f"### {answer.commit[:10]} made {'a metric worse' if question.metric else 'a test slower'}",
        f"With it, {inline_code(_effect(bisection), 600)} in {inline_code(question.stage)}"
        f" on {inline_code(question.hardware)}. Runs with and without it took turns:",
        code_block("\n".join(evidence_lines(bisection)), 10_000),
        f"{cost_text(bisection)} To repeat the experiment: {inline_code(command, 1000)}",
        "If this is meant, someone with write access can comment here:",
        code_block(f'/bot accept-slowdown {bisection.slowdown} --comment "REASON"'),
    ]
    return "\n\n".join(blocks)


def bisection_fields(bisection: Bisection) -> dict[str, Any]:
    answer = bisection.answer
    return {
        "bisection": bisection.id,
        **(msgspec.to_builtins(answer) if answer else {"conclusion": None, "commit": None}),
        "state": bisection.state,
        "samples": bisection.times_run,
        "gpu_seconds": round(bisection.gpu_seconds, 3),
        "question": msgspec.to_builtins(bisection.question),
        "slowdown": bisection.slowdown,
        "evidence": [
            {key: value for key, value in fields.items() if key != "fault"}
            for fields in msgspec.to_builtins(bisection.samples)
        ],
    }


def _value(question: Question, value: float) -> str:
    if question.symptom == "failure":
        return "failed" if value else "passed"
    return _amount(value, question.unit)


def _effect(bisection: Bisection) -> str:
    question, answer = bisection.question, bisection.answer
    assert answer and answer.before is not None and answer.after is not None
    if question.symptom == "failure":
        return f"{question.test} fails {answer.after:.0%} of the time, and else {answer.before:.0%}"
    return f"{_what_is_measured(question)} goes {shift(answer.before, answer.after, question.unit)}"


def cost_text(bisection: Bisection) -> str:
    has_gpus = not bisection.question.hardware.startswith("cpu")
    took = _gpu_time(bisection.gpu_seconds, has_gpus)
    return f"{count(bisection.times_run, 'sample')} took {took}."
