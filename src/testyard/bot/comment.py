"""A pipeline's one comment. All that users wrote is set as code."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from testyard.bot.pipeline import Loss, Pipeline, Standing
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Outcome, RemarkKind, Report, Result, Severity, Verdict
from testyard.core.model.run import Progress
from testyard.core.model.units import count, format_duration
from testyard.core.report.markdown_text import code_block, inline_code, table_cell
from testyard.core.report.metrics import TABLE_HEADER, comparison_rows
from testyard.core.report.reproduce import reproduce
from testyard.slowdowns.model import Shift
from testyard.slowdowns.report import shift

# With these shares the comment stays below GitHub's limit, and is never cut inside a fence.
_STAGES_ROOM, _FAILURES_ROOM, _LIST_ROOM, _IMAGES_ROOM = 9_000, 18_000, 5_000, 3_000
_LOST_ROOM, _STANDING_ROOM, _FLAKY_ROOM, _COMMAND_ROOM = 3_500, 1_500, 1_000, 2_500
_SHIFTS_ROOM = 2_500
_BENCHMARKS_ROOM = 3_000
_TESTS_A_GROUP, _EXCERPT_LINES = 8, 20
_VERDICTS = {Verdict.INCOMPLETE: "is incomplete", Verdict.CANCELLED: "was cancelled"}


class Failure(Struct, frozen=True):
    result: Result
    label: str


class Group(Struct, frozen=True):
    cause: str
    excerpt: str
    failures: list[Failure]


class View(Struct, frozen=True):
    pipeline: Pipeline
    plan: Plan
    report: Report
    groups: Sequence[Group]
    progress: Progress | None = None  # None once it has ended
    news: Sequence[str] = ()
    shifts: Sequence[Shift] = ()
    page: str | None = None  # the run's, on the dashboard
    losses: Sequence[Loss] = ()
    uncompared: Sequence[str] = ()  # the stages of which the base has had no run
    stands: Sequence[Standing] = ()
    command: str = ""  # that runs all that stands
    excuse: str = ""  # the command that lets a failed test skip, if one now does
    held: str = ""  # what the gate says, if it is shut and does not speak of this run


def pipeline_comment(view: View) -> str:
    return "\n\n".join(block for section in _SECTIONS for block in section(view) if block)


def refusal_comment(pipeline: Pipeline, problem: str) -> str:
    return f"### {pipeline.order.head[:10]} was not tested\n\n{code_block(problem, 10_000)}"


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    told = (f"{counts[one]:,} {one.replace('_', ' ')}" for one in Outcome if counts[one])
    return ", ".join(told) or "no tests"


def _heading(view: View) -> Iterator[str]:
    pipeline, report, order = view.pipeline, view.report, view.pipeline.order
    assert pipeline.tested and pipeline.tested.base
    if view.progress:
        left = view.progress.seconds_left
        more = f", about {format_duration(left)} left" if left else ""
        yield f"### Run {pipeline.run} is under way{more}"
    else:
        ending = _VERDICTS.get(report.verdict, report.verdict)
        yield f"### Run {pipeline.run} {ending} after {format_duration(report.seconds)}"
    starter = inline_code(order.writer) if order.writer else f"the {order.trigger} trigger"
    base = f"{inline_code(order.branch)} at {pipeline.tested.base[:10]}"
    yield f"{order.head[:10]} merged into {base}, started by {starter}."
    if view.page:
        yield f"[Logs, timeline and every test]({view.page})"
    if pipeline.stopped:
        yield f"It was stopped, and cannot pass the gate: {inline_code(pipeline.stopped)}."
    elif view.plan.was_partial(report) or view.plan.simulated:
        kind = "is partial" if view.plan.was_partial(report) else "uses simulated GPUs"
        yield f"This run {kind}, so it cannot pass the gate by itself."
    elif view.held and report.verdict is Verdict.PASSED:
        yield f"The gate is not green: {inline_code(view.held, 400)}."
    if not view.progress:
        yield f"**{tally(report.tests)}**"


def _standing(view: View) -> Iterator[str]:
    """This run's own failures have a section of their own."""
    earlier = [one for one in view.stands if one.pipeline.id != view.pipeline.id]
    if earlier:
        yield "#### What still stands"
        yield "\n".join(_within(map(_fault, earlier), _STANDING_ROOM))
    if view.stands and not view.pipeline.stopped:
        if all(one.fault.is_loss for one in view.stands):
            lead = "Lost tests hold the gate. If they are meant to go, comment"
        else:
            lead = "A failure holds the gate until it passes or is overridden. To run it, comment"
        yield f"{lead}:"
        yield code_block(view.command, _COMMAND_ROOM)
    if view.excuse:
        yield "A test that failed now skips. If that is meant, one who may override can comment:"
        yield code_block(view.excuse, _COMMAND_ROOM)


def _fault(stands: Standing) -> str:
    fault = stands.fault
    tests = [inline_code(test, 200) for test in fault.tests[:3] if test != fault.stage]
    more = f" and {len(fault.tests) - 3:,} more" * (len(fault.tests) > 3)
    what = f"{'lost tests' if fault.is_loss else 'failed'} in run {stands.pipeline.run}"
    return f"- {inline_code(fault.stage, 200)} {what}" + f": {', '.join(tests)}{more}" * bool(tests)


def _losses(view: View) -> Iterator[str]:
    if view.uncompared:
        names = inline_code(", ".join(view.uncompared), 300)
        yield f"The base has had no run of {names}, so I cannot tell whether tests are lost there."
    if not view.losses:
        return
    groups: dict[tuple[str, str, int, str], list[str]] = {}
    for one in view.losses:
        groups.setdefault((one.excuse, one.stage, one.run, one.fate), []).append(one.test)
    accepts = view.pipeline.order.selection.accept_lost

    def lines() -> Iterator[str]:
        for (excuse, stage, run, fate), tests in sorted(groups.items()):
            weight = excuse or ("**accepted**" if accepts else "**holds the gate**")
            what = f"{count(len(tests), 'test')} of {inline_code(stage, 200)} from run {run}"
            named = [f"  - {inline_code(test, 200)}" for test in tests[:_TESTS_A_GROUP]]
            named += [f"  - and {len(tests) - len(named):,} more"] * (len(tests) > len(named))
            yield "\n".join([f"- {what}, {inline_code(fate, 200)}: {weight}", *named])

    yield "#### Run on the base, and not here"
    yield "\n".join(_within(lines(), _LOST_ROOM))


def _flaky(view: View) -> Iterator[str]:
    if flaky := [one for one in view.report.tests if one.outcome is Outcome.FLAKY]:
        yield "#### Flaky: passed on a retry"
        lines = (f"- {inline_code(one.id, 300)} in {inline_code(one.stage, 80)}" for one in flaky)
        yield "\n".join(_within(lines, _FLAKY_ROOM))


def _drops(view: View) -> Iterator[str]:
    if view.pipeline.tested and (drops := view.pipeline.tested.drops):
        yield "#### What this change does to the testing"
        yield "\n".join(_within((f"- {inline_code(one, 300)}" for one in drops), _LIST_ROOM))


def _images(view: View) -> Iterator[str]:
    tested = view.pipeline.tested
    if tested and tested.images:
        yield "#### What this change does to the images"
        yield code_block(tested.images, _IMAGES_ROOM)
    if tested and tested.findings:
        yield "#### What it adds to `testyard check --only stack`"
        yield "\n".join(
            _within((f"- {inline_code(one, 400)}" for one in tested.findings), _IMAGES_ROOM)
        )


def _shifts(view: View) -> Iterator[str]:
    lines = (
        f"| {table_cell(one.test)} | {table_cell(one.stage, 80)} |"
        f" {shift(one.before, one.after, 's')} | {one.runs} |"
        for one in view.shifts
    )
    if view.shifts:
        yield "#### Clearly slower or faster than on the base"
        header = "| Test | Stage | Base -> here | Runs of the base |\n|---|---|---|---|\n"
        yield header + "\n".join(_within(lines, _SHIFTS_ROOM))


def _stages(view: View) -> Iterator[str]:
    results: dict[str, list[Result]] = {stage.name: [] for stage in view.plan.stages}
    for result in view.report.tests:
        results[result.stage].append(result)
    rows = [(stage, _state(view, stage, results[stage.name])) for stage in view.plan.stages]
    lines = (
        f"| {table_cell(stage.name)} | {state} | {_counts(view, results[stage.name])} |"
        for stage, state in sorted(rows, key=lambda row: row[1] == "passed")
    )
    if rows:
        header = "| Stage | State | Tests |\n|---|---|---|\n"
        yield header + "\n".join(_within(lines, _STAGES_ROOM))


def _counts(view: View, results: list[Result]) -> str:
    known = [one for one in results if not view.progress or one.outcome is not Outcome.NOT_RUN]
    return tally(known) if known else ""


def _state(view: View, stage: StagePlan, results: list[Result]) -> str:
    names = {shard.name for shard in stage.shards}
    shards = [one for one in view.progress.shards if one.name in names] if view.progress else []
    states = []
    if any(one.state == "running" for one in shards):
        states.append(f"running, {sum(s.done for s in shards)} of {sum(s.total for s in shards)}")
    if waiting := [one.activity for one in shards if one.state == "waiting"]:
        some = f"{count(len(waiting), 'shard')} " * bool(states)
        states.append(f"{some}waiting {table_cell(max(waiting, key=len), 120)}".strip())
    if states:
        return "; ".join(states)
    said = {one.severity for one in view.report.remarks if one.stage == stage.name}
    if Severity.FAILURE in said or any(one.outcome.is_failure for one in results):
        return "failed, which is allowed" if stage.config.allow_failure else "**failed**"
    is_short = said - {Severity.NOTE} or any(one.outcome is Outcome.NOT_RUN for one in results)
    return "not finished" if is_short else "passed"


def _benchmarks(view: View) -> Iterator[str]:
    if rows := list(_within(comparison_rows(view.plan, view.report), _BENCHMARKS_ROOM)):
        yield "#### Benchmarks"
        yield "\n".join([TABLE_HEADER, *rows])


def _failures(view: View) -> Iterator[str]:
    if not view.groups:
        return
    yield "#### Failures"
    yield from _within((_group(view, group) for group in view.groups), _FAILURES_ROOM)
    order, tested = view.pipeline.order, view.pipeline.tested
    assert tested
    yield "To get the tree that was tested:"
    fetch = f"git fetch origin {tested.base} {order.git_ref}"
    yield code_block(f"{fetch}\ngit checkout {tested.base}\ngit merge {order.head}")


def _group(view: View, group: Group) -> str:
    failures, first = group.failures, group.failures[0].result
    several = f"{count(len(failures), 'failure')} with one cause: " * (len(failures) > 1)
    lines = [
        f"- {inline_code(one.result.id)}"
        + f" in {inline_code(one.result.stage)}" * (one.result.id != one.result.stage)
        + f": *{one.label}*"
        for one in failures[:_TESTS_A_GROUP]
    ]
    if rest := Counter(one.label for one in failures[_TESTS_A_GROUP:]):
        lines += (f"- and {number} more: *{label}*" for label, number in rest.most_common(5))
    stage = next(one for one in view.plan.stages if one.name == first.stage)
    excerpt = "\n".join(group.excerpt.strip("\n").splitlines()[-_EXCERPT_LINES:])
    blocks = [
        f"{several}{inline_code(group.cause or first.outcome, 300)}",
        "\n".join(lines),
        excerpt and code_block(excerpt, 2000),
        f"Reproduce: {inline_code(reproduce(view.plan, stage, first, Path()), 1000)}",
    ]
    return "\n\n".join(filter(None, blocks))


def _remarks(view: View) -> Iterator[str]:
    if view.progress:  # the report's own would call every stage unfinished
        lines = [f"- {inline_code(one, 400)}" for one in view.news]
        remarks = view.plan.remarks
    else:
        lines, remarks = [], view.report.remarks
    for remark in sorted(remarks, key=lambda one: one.severity is Severity.NOTE):
        is_machines = remark.kind is RemarkKind.INFRASTRUCTURE
        text = f"{remark.stage}: " * bool(remark.stage) + remark.message
        detail = f" {inline_code(remark.detail, 400)}" * bool(remark.detail)
        lines.append(f"- {inline_code(text, 400)}{detail}" + ": *infrastructure*" * is_machines)
    if lines:
        yield "#### Notes"
        yield "\n".join(_within(lines, _LIST_ROOM))


def _within(parts: Iterable[str], room: int) -> Iterator[str]:
    """Whole parts for as long as they fit, and then how many did not."""
    left_out = 0
    for part in parts:
        room -= len(part) + 2
        if room >= 0:
            yield part
        else:
            left_out += 1
    if left_out:
        yield f"\nAnd {left_out:,} more."


# From top to bottom. A section yields blocks of Markdown, and keeps within a share of its own.
_SECTIONS: tuple[Callable[[View], Iterator[str]], ...] = (
    _heading,
    _standing,
    _losses,
    _drops,
    _stages,
    _benchmarks,
    _failures,
    _flaky,
    _shifts,
    _images,
    _remarks,
)
