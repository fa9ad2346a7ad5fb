"""A bisection's samples and its answer: for the terminal, for scripts and for a comment."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from click import style

from testyard.core.model.units import count
from testyard.core.report.markdown_text import code_block, inline_code
from testyard.core.report.text import one_line
from testyard.slowdowns.bisection import Bisection, Conclusion, Question, Sample
from testyard.slowdowns.model import Slowdown, State
from testyard.slowdowns.report import amount, gpu_time, shift, surroundings_lines

_COLOURS = {Conclusion.CULPRIT: "red", Conclusion.ENVIRONMENT: "yellow"}
_VALUES_SHOWN = 12


def what_is_measured(question: Question) -> str:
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
    return one_line(f"bisection {bisection.id}: {what_is_measured(question)} [{where}]; {scope}")


def sample_text(question: Question, sample: Sample) -> str:
    if sample.is_pending:
        value = "running"
    elif sample.value is None:
        value = f"no value: {sample.reason}"
    else:
        value = _value(question, sample.value) + ", timed out" * sample.has_timed_out
    run = f" (run {sample.run})" if sample.run else ""
    return one_line(f"{side_of(question, sample)}: {value}", 300) + run


def side_of(question: Question, sample: Sample) -> str:
    commit, suspect = sample.commit[:10], (sample.suspect or "")[:10]
    if sample.role == "check":
        return f"{'good' if sample.commit == question.good else 'bad'} {commit}"
    if sample.is_reverted:
        return f"{commit} with {suspect} reverted"
    if sample.role == "without":
        return f"{commit}, the parent of {suspect}"
    return f"{commit} as it is" if sample.suspect else commit


def verdict_text(bisection: Bisection) -> str:
    answer = bisection.answer
    if not answer:
        return f"under way, after {count(bisection.times_run, 'sample')}"
    if answer.commit:
        return f"culprit {answer.commit[:10]} {answer.title}"
    return f"{answer.conclusion}: {answer.reason}"


def bisected_lines(slowdown: Slowdown, bisections: Sequence[Bisection]) -> Iterator[str]:
    """One range of commits can hold a culprit for each of a finding's tests."""
    latest = {one.question.subject: one for one in bisections if one.is_answer or not one.answer}
    changes = [one for one in slowdown.changes if one.subject.kind in ("test", "metric")]
    for subject, one in latest.items():
        yield "bisected      " + f"{subject.title}: " * (len(changes) > 1) + verdict_text(one)
    culprits = [one.answer.commit for one in latest.values() if one.answer and one.answer.commit]
    others = [one.subject for one in changes if one.subject not in latest and not one.has_recovered]
    if culprits and others and slowdown.suspects > 1 and slowdown.state is State.OPEN:
        words = ["testyard", "bisect", others[0].name, "--stage", others[0].stage]
        words += ["--metric", others[0].metric] if others[0].metric else []
        command = shlex.join([*words, "--suspect", culprits[0][:10]])
        yield f"next          the others may have another cause; to see: {command}"


def evidence_lines(bisection: Bisection) -> Iterator[str]:
    """The samples that the answer rests on, a line for each side."""
    question, answer = bisection.question, bisection.answer
    assert answer
    tried = [one.suspect for one in bisection.samples if one.suspect]
    suspect = answer.commit or (tried[-1] if tried and len(answer.left) < 2 else None)
    sides: dict[str, list[float]] = {}
    for one in (one for one in bisection.samples if one.role == "check" or one.suspect):
        if one.value is not None and one.suspect in (None, suspect):
            sides.setdefault(side_of(question, one), []).append(one.value)
    width = max(map(len, sides), default=0)
    for side, values in sides.items():
        if question.symptom == "failure":
            yield f"{side:<{width}}  failed {sum(values):.0f} of {len(values)}"
        else:
            shown = "  ".join(_value(question, value) for value in values[:_VALUES_SHOWN])
            yield f"{side:<{width}}  {shown}" + "  ..." * (len(values) > _VALUES_SHOWN)
    for one in (one for one in bisection.samples if one.is_reverted and one.value is None):
        if one.suspect == suspect and not one.may_repeat:
            yield f"The parent stands in for the revert, since {one.reason}"
    yield from surroundings_lines(answer.image_changes, answer.differences)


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
        yield one_line(f"With it, {_effect(bisection)}. {_cost(bisection)}")
    else:
        yield f"{word} {one_line(answer.reason, 600)} No commit is blamed. {_cost(bisection)}"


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
        f"{_cost(bisection)} To repeat the experiment: {inline_code(command, 1000)}",
        f"If this is meant: `testyard slowdowns --accept {bisection.slowdown}`, on the server.",
    ]
    return "\n\n".join(blocks)


def bisection_fields(bisection: Bisection) -> dict[str, Any]:
    answer = bisection.answer
    return {
        "bisection": bisection.id,
        **(msgspec.to_builtins(answer) if answer else {"conclusion": None, "commit": None}),
        "samples": bisection.times_run,
        "gpu_seconds": round(bisection.gpu_seconds, 3),
        "question": msgspec.to_builtins(bisection.question),
        "slowdown": bisection.slowdown,
        "evidence": msgspec.to_builtins(bisection.samples),
    }


def _value(question: Question, value: float) -> str:
    if question.symptom == "failure":
        return "failed" if value else "passed"
    return amount(value, question.unit)


def _effect(bisection: Bisection) -> str:
    question, answer = bisection.question, bisection.answer
    assert answer and answer.before is not None and answer.after is not None
    if question.symptom == "failure":
        return f"{question.test} fails {answer.after:.0%} of the time, and else {answer.before:.0%}"
    return f"{what_is_measured(question)} goes {shift(answer.before, answer.after, question.unit)}"


def _cost(bisection: Bisection) -> str:
    has_gpus = not bisection.question.hardware.startswith("cpu")
    return (
        f"{count(bisection.times_run, 'sample')} took {gpu_time(bisection.gpu_seconds, has_gpus)}."
    )
