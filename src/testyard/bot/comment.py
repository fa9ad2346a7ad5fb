"""A pipeline's one comment. All that users wrote is set as code."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from testyard.bot.gate import OpenFault
from testyard.bot.lost import Loss
from testyard.bot.pipeline import Pipeline, PipelineSpec, Tested
from testyard.bot.triage import FailureGroup
from testyard.core.engine.verdict import StageReport, by_stage
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Outcome, RemarkKind, Report, Result, Severity, Verdict
from testyard.core.model.run import Pause, Progress
from testyard.core.model.units import count, format_duration
from testyard.core.report.affected import StageAccount, accounts_of, total_saving
from testyard.core.report.metrics import TABLE_HEADER, comparison_rows
from testyard.core.report.terminal import reproduce
from testyard.core.report.text import code_block, inline_code, table_cell
from testyard.slowdowns.model import Shift
from testyard.slowdowns.report import shift

# With these shares the comment stays below GitHub's limit, and is never cut inside a fence.
_STAGES_ROOM, _FAILURES_ROOM, _LIST_ROOM, _IMAGES_ROOM = 9_000, 16_000, 5_000, 3_000
_LOST_ROOM, _FAULTS_ROOM, _FLAKY_ROOM, _COMMAND_ROOM = 3_500, 1_500, 1_000, 2_500
_SHIFTS_ROOM, _PAUSES_ROOM = 2_500, 1_000
_BENCHMARKS_ROOM, _AFFECTED_ROOM = 3_000, 4_000
_TESTS_A_GROUP, _EXCERPT_LINES, _CAUSES = 8, 20, 20
EXCUSE = "A test that failed now skips. If that is meant, one who may override can comment:"
_VERDICTS = {Verdict.INCOMPLETE: "is incomplete", Verdict.CANCELLED: "was cancelled"}


class CommentData(Struct, frozen=True):
    pipeline: Pipeline
    plan: Plan
    report: Report
    groups: Sequence[FailureGroup]
    progress: Progress | None = None  # None once it has ended
    news: Sequence[str] = ()
    shifts: Sequence[Shift] = ()
    page: str | None = None  # the run's, on the dashboard
    losses: Sequence[Loss] = ()
    uncompared: Sequence[str] = ()  # the stages of which the base has had no run
    faults: Sequence[OpenFault] = ()
    command: str = ""  # that runs the stages of all open faults
    excuse: str = ""  # the command that lets a failed test skip, if one now does
    held: str = ""  # what the gate says, if it is shut and does not speak of this run

    @property
    def tested(self) -> Tested:
        assert self.pipeline.tested
        return self.pipeline.tested


def pipeline_comment(data: CommentData) -> str:
    """A section yields blocks of Markdown, and keeps within a share of its own."""
    overview = (_heading, _pauses, _open_faults, _losses, _drops, _stages, _benchmarks)
    details = (_failures, _affected, _flaky, _shifts, _images, _remarks)
    return "\n\n".join(block for section in overview + details for block in section(data) if block)


def refusal_comment(pipeline: Pipeline, problem: str) -> str:
    return f"### {pipeline.spec.head[:10]} was not tested\n\n{code_block(problem, 10_000)}"


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    told = (f"{counts[one]:,} {one.replace('_', ' ')}" for one in Outcome if counts[one])
    return ", ".join(told) or "no tests"


def started_by(spec: PipelineSpec) -> str:
    starter = inline_code(spec.who) if spec.who else f"the {spec.trigger} trigger"
    targets = f" for {inline_code(' '.join(spec.targets), 300)}" * bool(spec.targets)
    return f"started by {starter}{targets}"


def paused_pools(pauses: Iterable[Pause]) -> Iterator[str]:
    lines = (f"- {inline_code(one.pool, 80)}: {inline_code(one.reason, 300)}" for one in pauses)
    yield from listing("Waiting until a paused pool is resumed", lines, _PAUSES_ROOM)


def standing_faults(faults: Iterable[OpenFault]) -> Iterator[str]:
    yield from listing("What still stands", map(_fault, faults), _FAULTS_ROOM)


def _heading(data: CommentData) -> Iterator[str]:
    pipeline, report, spec = data.pipeline, data.report, data.pipeline.spec
    assert data.tested.base
    if data.progress:
        left = data.progress.seconds_left
        more = f", about {format_duration(left)} left" if left else ""
        yield f"### Run {pipeline.run} is under way{more}"
    else:
        ending = _VERDICTS.get(report.verdict, report.verdict)
        yield f"### Run {pipeline.run} {ending} after {format_duration(report.seconds)}"
    base = f"{inline_code(spec.branch)} at {data.tested.base[:10]}"
    yield f"{spec.head[:10]} merged into {base}, {started_by(spec)}."
    if data.page:
        yield f"[Logs, timeline and every test]({data.page})"
    if pipeline.stopped:
        yield f"It was stopped, and cannot pass the gate: {inline_code(pipeline.stopped)}."
    elif data.plan.was_partial(report) or data.plan.simulated:
        kind = "is partial" if data.plan.was_partial(report) else "uses simulated GPUs"
        yield f"This run {kind}, so it cannot pass the gate by itself."
    elif data.held and report.verdict is Verdict.PASSED:
        yield f"The gate is not green: {inline_code(data.held, 400)}."
    if not data.progress:
        yield f"**{tally(report.tests)}**"


def _pauses(data: CommentData) -> Iterator[str]:
    yield from paused_pools(data.progress.pauses if data.progress else ())


def _open_faults(data: CommentData) -> Iterator[str]:
    """This run's own failures have a section of their own."""
    yield from standing_faults(one for one in data.faults if one.pipeline.id != data.pipeline.id)
    if data.faults and not data.pipeline.stopped:
        if all(one.fault.is_loss for one in data.faults):
            lead = "Lost tests hold the gate. If they are meant to go, comment"
        else:
            lead = "A failure holds the gate until it passes or is overridden. To run it, comment"
        yield f"{lead}:"
        yield code_block(data.command, _COMMAND_ROOM)
    if data.excuse:
        yield EXCUSE
        yield code_block(data.excuse, _COMMAND_ROOM)


def _fault(one: OpenFault) -> str:
    fault = one.fault
    tests = [inline_code(test, 200) for test in fault.tests[:3] if test != fault.stage]
    more = f" and {len(fault.tests) - 3:,} more" * (len(fault.tests) > 3)
    what = f"{'lost tests' if fault.is_loss else 'failed'} in run {one.pipeline.run}"
    return f"- {inline_code(fault.stage, 200)} {what}" + f": {', '.join(tests)}{more}" * bool(tests)


def _losses(data: CommentData) -> Iterator[str]:
    if data.uncompared:
        names = inline_code(", ".join(data.uncompared), 300)
        yield f"The base has had no run of {names}, so I cannot tell whether tests are lost there."
    groups: dict[tuple[str, str, int, str], list[str]] = {}
    for one in data.losses:
        groups.setdefault((one.excuse, one.stage, one.run, one.fate), []).append(one.test)
    accepts, lines = data.pipeline.spec.selection.accept_lost, []
    for (excuse, stage, run, fate), tests in sorted(groups.items()):
        weight = excuse or ("**accepted**" if accepts else "**holds the gate**")
        what = f"{count(len(tests), 'test')} of {inline_code(stage, 200)} from run {run}"
        named = [f"  - {inline_code(test, 200)}" for test in tests[:_TESTS_A_GROUP]]
        named += [f"  - and {len(tests) - len(named):,} more"] * (len(tests) > len(named))
        lines.append("\n".join([f"- {what}, {inline_code(fate, 200)}: {weight}", *named]))
    yield from listing("Run on the base, and not here", lines, _LOST_ROOM)


def _affected(data: CommentData) -> Iterator[str]:
    accounts = [one for one in accounts_of(data.plan, data.report.units) if one.reuses]
    if not accounts:
        return
    yield "#### What this change affects"
    if accounts[1:] and (saving := total_saving(accounts)):
        yield f"In all, reuse saves **{saving}**."
    lines = (line for one in accounts for line in _account(one, max(2, _CAUSES // len(accounts))))
    yield "\n".join(_within(lines, _AFFECTED_ROOM))


def _account(account: StageAccount, most: int) -> Iterator[str]:
    yield f"- {inline_code(account.stage, 80)}: {account.summary}"
    causes, is_sole = account.causes, account.sole_cause
    for reason, fix, files in causes[:most]:
        named = [inline_code(file, 120) for file in files[:_TESTS_A_GROUP]]
        more = f" and {len(files) - len(named):,} more" * (len(files) > len(named))
        what = "everything runs" if is_sole else ", ".join(named) + more
        yield f"  - {what}: {inline_code(reason)}" + f". {inline_code(fix, 300)}" * bool(fix)
    if rest := [file for _, _, files in causes[most:] for file in files]:
        yield f"  - and {count(len(rest), 'file')} for other reasons"


def _flaky(data: CommentData) -> Iterator[str]:
    flaky = (one for one in data.report.tests if one.outcome is Outcome.FLAKY)
    lines = (f"- {inline_code(one.id, 300)} in {inline_code(one.stage, 80)}" for one in flaky)
    yield from listing("Flaky: passed on a retry", lines, _FLAKY_ROOM)


def _drops(data: CommentData) -> Iterator[str]:
    lines = (f"- {inline_code(one, 300)}" for one in data.tested.drops)
    yield from listing("What this change does to the testing", lines, _LIST_ROOM)


def _images(data: CommentData) -> Iterator[str]:
    if data.tested.images:
        yield "#### What this change does to the images"
        yield code_block(data.tested.images, _IMAGES_ROOM)
    lines = (f"- {inline_code(one, 400)}" for one in data.tested.findings)
    yield from listing("What it adds to `testyard check --only stack`", lines, _IMAGES_ROOM)


def _shifts(data: CommentData) -> Iterator[str]:
    header = "| Test | Stage | Base -> here | Runs of the base |\n|---|---|---|---|"
    lines = (
        f"| {table_cell(one.test)} | {table_cell(one.stage, 80)} |"
        f" {shift(one.before, one.after, 's')} | {one.runs} |"
        for one in data.shifts
    )
    yield from listing("Clearly slower or faster than on the base", lines, _SHIFTS_ROOM, header)


def _stages(data: CommentData) -> Iterator[str]:
    reports = by_stage(data.plan, data.report)
    rows = [(stage, _state(data, stage, reports[stage.name])) for stage in data.plan.stages]
    lines = (
        f"| {table_cell(stage.name)} | {state} | {_counts(data, reports[stage.name].results)} |"
        for stage, state in sorted(rows, key=lambda row: row[1] == "passed")
    )
    if rows:
        header = "| Stage | State | Tests |\n|---|---|---|\n"
        yield header + "\n".join(_within(lines, _STAGES_ROOM))


def _counts(data: CommentData, results: list[Result]) -> str:
    known = [one for one in results if not data.progress or one.outcome is not Outcome.NOT_RUN]
    return tally(known) if known else ""


def _state(data: CommentData, stage: StagePlan, report: StageReport) -> str:
    names = {shard.name for shard in stage.shards}
    shards = [one for one in data.progress.shards if one.name in names] if data.progress else []
    states = []
    if any(one.state == "running" for one in shards):
        states.append(f"running, {sum(s.done for s in shards)} of {sum(s.total for s in shards)}")
    if waiting := [one.activity for one in shards if one.state == "waiting"]:
        some = f"{count(len(waiting), 'shard')} " * bool(states)
        states.append(f"{some}waiting {table_cell(max(waiting, key=len), 120)}".strip())
    if states:
        return "; ".join(states)
    if (state := report.state) == "failed":
        return "failed, which is allowed" if stage.config.allow_failure else "**failed**"
    if state == "nothing_ran" and not report.results and data.plan.request.targets:
        return "holds none of the targets"
    return state.replace("_", " ")


def _benchmarks(data: CommentData) -> Iterator[str]:
    rows = comparison_rows(data.plan, data.report)
    yield from listing("Benchmarks", rows, _BENCHMARKS_ROOM, TABLE_HEADER)


def _failures(data: CommentData) -> Iterator[str]:
    if not data.groups:
        return
    yield "#### Failures"
    yield from _within((_group(data, group) for group in data.groups), _FAILURES_ROOM)
    spec, base = data.pipeline.spec, data.tested.base
    yield "To get the tree that was tested:"
    fetch = f"git fetch origin {base} {spec.git_ref}"
    yield code_block(f"{fetch}\ngit checkout {base}\ngit merge {spec.head}")


def _group(data: CommentData, group: FailureGroup) -> str:
    several = f"{count(group.size, 'failure')} with one cause: " * (group.size > 1)
    failures, first = group.failures, group.first
    lines = [
        f"- {inline_code(one.result.id)}"
        + f" in {inline_code(one.result.stage)}" * (one.result.id != one.result.stage)
        + f": *{one.label}*"
        for one in failures[:_TESTS_A_GROUP]
    ]
    if rest := Counter(one.label for one in failures[_TESTS_A_GROUP:]):
        lines += (f"- and {number} more: *{label}*" for label, number in rest.most_common(5))
    if unlabelled := group.size - len(failures):
        lines.append(f"- and {unlabelled:,} more")
    stage = next(one for one in data.plan.stages if one.name == first.stage)
    excerpt = "\n".join(group.excerpt.strip("\n").splitlines()[-_EXCERPT_LINES:])
    command = reproduce(data.plan, stage, first, Path(), data.report.seed)
    blocks = [
        f"{several}{inline_code(group.cause or first.outcome, 300)}",
        "\n".join(lines),
        excerpt and code_block(excerpt, 2000),
        f"Reproduce: {inline_code(command, 1000)}",
    ]
    return "\n\n".join(filter(None, blocks))


def _remarks(data: CommentData) -> Iterator[str]:
    if data.progress:  # the report's own would call every stage unfinished
        lines = [f"- {inline_code(one, 400)}" for one in data.news]
        remarks = data.plan.remarks
    else:
        lines = []
        remarks = tuple(r for r in data.report.remarks if r.kind is not RemarkKind.WARNINGS)
    for remark in sorted(remarks, key=lambda one: one.severity is Severity.NOTE):
        is_machines = remark.blames_infrastructure
        text = f"{remark.stage}: " * bool(remark.stage) + remark.message
        detail = f" {inline_code(remark.detail, 400)}" * bool(remark.detail)
        lines.append(f"- {inline_code(text, 400)}{detail}" + ": *infrastructure*" * is_machines)
    yield from listing("Notes", lines, _LIST_ROOM)


def listing(title: str, lines: Iterable[str], room: int, *header: str) -> Iterator[str]:
    """A list or a table under its title, or nothing if there are no lines."""
    if shown := list(_within(lines, room)):
        yield f"#### {title}"
        yield "\n".join([*header, *shown])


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
