"""Tells how a pipeline's run stands, and how it ended."""

import logging
from collections.abc import Sequence

from msgspec import structs

from testyard.bot.lost import accepted_in, faults_of, losses_of
from testyard.bot.posts import record, refresh, say, title_of
from testyard.bot.served import Served
from testyard.bot.standing import failures_in, lifted_by, rerun_command, standing
from testyard.bot.triage import triage
from testyard.investigate.comparison import shifts
from testyard.model.pipeline import Conclusion, Ending, Phase, Pipeline, Purpose
from testyard.model.plan import Plan
from testyard.model.results import Report, Verdict
from testyard.model.run import Progress
from testyard.model.slowdown import Shift
from testyard.model.units import count
from testyard.report.pipeline_comment import Group, View, pipeline_comment, tally
from testyard.store import pipelines
from testyard.store.series import stage_runs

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
    losses = losses_of(served, pipeline, plan, report) if order.pull else []
    conclusion = Conclusion(
        *_ending(pipeline, plan, report),
        faults=(*failures_in(plan, report), *faults_of(order, losses or [])),
        accepted=accepted_in(order, losses or []),
    )
    with served.write() as connection:
        stands = standing(order, pipelines.around(connection, served.key, order.head))
        lifts = tuple(lifted_by(pipeline, plan, report, stands))
        conclusion = structs.replace(conclusion, lifts=lifts)
        # Read again, since a command may have stopped it this very moment.
        now = pipelines.change(connection, pipeline.id, phase=Phase.ENDED, conclusion=conclusion)
        if order.selection.accept_lost:
            # A stage that is gone is in no run, so only its old fault names its tests.
            gone = {
                s.fault.stage: s.fault.tests
                for s in stands
                if s.fault.is_loss and (s.pipeline.id, s.fault.stage) in lifts
            }
            lost = count(sum(map(len, (gone | conclusion.accepted).values())), "test")
            text = f"{order.writer} accepted the loss of {lost} that the base passes"
            record(connection, served, order, "accepted", text, run=run, ground="approval")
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
                stands=stands,
                command=rerun_command(stands, now),
                held=gate.text if gate and not gate.ground and gate.run != run else "",
            )
            say(connection, served, order.pull, f"pipeline {now.id}", pipeline_comment(view))
    if order.purpose is Purpose.BRANCH:
        served.has_results.set()
    if not (order.pull and gate and gate.run == run):
        _log.info("%s: %s", title_of(served, order), conclusion.text)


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
