"""Tells how a pipeline's run stands, and how it ended."""

import logging
from collections.abc import Sequence

from msgspec import structs
from sqlalchemy import Connection

from testyard.bot.comment import Group, View, pipeline_comment, tally
from testyard.bot.lost import accepted_in, faults_of, losses_of
from testyard.bot.pipeline import Conclusion, Ending, Phase, Pipeline, Standing
from testyard.bot.posts import record, refresh, say, title_of
from testyard.bot.served import Served
from testyard.bot.standing import failures_in, lifted_by, rerun_command, skips_a_failure, standing
from testyard.bot.store import pipelines
from testyard.bot.triage import triage
from testyard.core.model.plan import Plan
from testyard.core.model.results import Report, Verdict
from testyard.core.model.run import Progress, Purpose
from testyard.core.model.units import count
from testyard.slowdowns.comparison import shifts
from testyard.slowdowns.model import Shift
from testyard.slowdowns.queries import stage_runs

_ENDINGS = {Verdict.PASSED: Ending.PASSED, Verdict.FAILED: Ending.FAILED}
_log = logging.getLogger(__name__)


def tell_progress(
    served: Served,
    pipeline: Pipeline,
    plan: Plan,
    report: Report,
    progress: Progress,
    news: Sequence[str],
) -> None:
    # Stored at once, so that they stand even if the run is never concluded.
    so_far = Conclusion(faults=tuple(one for one in failures_in(plan, report) if one.tests))
    with served.write() as connection:
        if pipelines.get(connection, pipeline.id).conclusion != so_far:
            refresh(
                connection, served, pipelines.change(connection, pipeline.id, conclusion=so_far)
            )
    if pipeline.order.pull:
        groups = _groups(served, pipeline, report)
        page = served.page_of(pipeline.run)
        text = pipeline_comment(View(pipeline, plan, report, groups, progress, news, page=page))
        with served.write() as connection:
            key = f"pipeline {pipeline.id}"
            say(connection, served, pipeline.order.pull, key, text, can_wait=True)


def conclude(served: Served, pipeline: Pipeline, plan: Plan, report: Report) -> None:
    order, run = pipeline.order, pipeline.run
    groups = _groups(served, pipeline, report) if order.pull else []
    moved = _shifts(served, pipeline, plan, report) if order.pull else []
    losses, uncompared = losses_of(served, pipeline, plan, report)
    conclusion = Conclusion(
        *_ending(pipeline, plan, report),
        faults=(*failures_in(plan, report), *faults_of(order, losses)),
        accepted=accepted_in(order, losses),
    )
    with served.write() as connection:
        stands = standing(order, pipelines.around(connection, served.key, order.head))
        lifts = tuple(lifted_by(pipeline, plan, report, stands))
        conclusion = structs.replace(conclusion, lifts=lifts)
        # Read again, since a command may have stopped it this very moment.
        now = pipelines.change(connection, pipeline.id, phase=Phase.ENDED, conclusion=conclusion)
        if order.selection.accept_lost:
            _record_acceptance(connection, served, now, stands)
        gate = refresh(connection, served, now)
        if order.pull:
            stands = standing(order, pipelines.around(connection, served.key, order.head))
            view = View(
                now,
                plan,
                report,
                groups,
                shifts=moved,
                page=served.page_of(run),
                losses=losses,
                uncompared=uncompared,
                stands=stands,
                command=rerun_command(stands, now),
                excuse=rerun_command(stands, now, True) if skips_a_failure(report, stands) else "",
                held=gate.text if gate and not gate.ground and gate.run != run else "",
            )
            say(connection, served, order.pull, f"pipeline {now.id}", pipeline_comment(view))
    if order.purpose is Purpose.BRANCH:
        served.has_results.set()
    if not (order.pull and gate and gate.run == run):
        _log.info("%s: %s", title_of(served, order), conclusion.text)


def _record_acceptance(
    connection: Connection, served: Served, pipeline: Pipeline, stood: Sequence[Standing]
) -> None:
    """A stage that is gone is in no run, so only its old fault names its tests."""
    order, conclusion = pipeline.order, pipeline.conclusion
    lifted = [one for one in stood if (one.pipeline.id, one.fault.stage) in conclusion.lifts]
    lost = {one.fault.stage: one.fault.tests for one in lifted if one.fault.is_loss}
    number = sum(map(len, (lost | conclusion.accepted).values()))
    text = f"{order.writer} accepted the loss of {count(number, 'test')} that the base runs"
    if order.may_override and (runs := {s.pipeline.run for s in lifted if not s.fault.is_loss}):
        text += f", and any skip of what failed in run {', '.join(sorted(map(str, runs)))}"
    record(connection, served, order, "accepted", text, run=pipeline.run, ground="approval")


def _ending(pipeline: Pipeline, plan: Plan, report: Report) -> tuple[Ending, str]:
    verdict, run = report.verdict, pipeline.run
    if pipeline.is_full and plan.was_partial(report):  # only its jobs could tell
        return Ending.ERROR, f"Run {run} is partial, so it cannot pass the gate"
    how = "is incomplete" if verdict is Verdict.INCOMPLETE else verdict
    return _ENDINGS.get(verdict, Ending.ERROR), f"Run {run} {how}: {tally(report.tests)}"


def _shifts(served: Served, pipeline: Pipeline, plan: Plan, report: Report) -> list[Shift]:
    with served.database.read() as connection:
        of_base = stage_runs(connection, served.key, branch=pipeline.order.branch)
        return shifts(connection, served.key, of_base, plan, report.tests)


def _groups(served: Served, pipeline: Pipeline, report: Report) -> list[Group]:
    with served.database.read() as connection:
        return triage(connection, served.key, pipeline.order.branch, report.tests)
