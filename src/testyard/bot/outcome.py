"""Tells how a pipeline's run stands, and how it ended."""

import logging
from collections.abc import Sequence

from testyard.bot.posts import say, set_status, title_of
from testyard.bot.served import Served
from testyard.bot.triage import triage
from testyard.forge.values import StatusState
from testyard.investigate.comparison import shifts
from testyard.model.pipeline import Phase, Pipeline, Purpose
from testyard.model.plan import Plan
from testyard.model.results import Report, Verdict
from testyard.model.run import Progress
from testyard.model.slowdown import Shift
from testyard.report.pipeline_comment import Group, View, pipeline_comment, tally
from testyard.store import pipelines
from testyard.store.series import stage_runs

_STATES = {Verdict.PASSED: StatusState.SUCCESS, Verdict.FAILED: StatusState.FAILURE}
_log = logging.getLogger(__name__)


def tell_progress(
    served: Served,
    pipeline: Pipeline,
    plan: Plan,
    report: Report,
    progress: Progress,
    news: Sequence[str],
) -> None:
    if pipeline.order.pull:
        groups = _groups(served, pipeline, report)
        page = served.page_of(pipeline.run)
        text = pipeline_comment(View(pipeline, plan, report, groups, progress, news, page=page))
        with served.write() as connection:
            key = f"pipeline {pipeline.id}"
            say(connection, served, pipeline.order.pull, key, text, can_wait=True)


def conclude(served: Served, pipeline: Pipeline, plan: Plan, report: Report) -> None:
    order, verdict, run = pipeline.order, report.verdict, pipeline.run
    groups = _groups(served, pipeline, report) if order.pull else []
    moved = _shifts(served, pipeline, plan, report) if order.pull else []
    is_full = not (plan.was_partial(report) or plan.simulated)
    # Also in a run that was cancelled before its verdict.
    counted = {one.name for one in plan.stages if not one.stage.allow_failure}
    is_red = any(one.outcome.is_failure and one.stage in counted for one in report.tests)
    ending = "is incomplete" if verdict is Verdict.INCOMPLETE else verdict
    text = f"Run {run} {ending}: {tally(report.tests)}"
    with served.write() as connection:
        # Read again, since a command may have stopped it this very moment.
        now = pipelines.change(
            connection,
            pipeline.id,
            phase=Phase.ENDED,
            full_pass=is_full and verdict is Verdict.PASSED,
            has_failed=verdict is Verdict.FAILED or is_red,
        )
        if now.reports and is_full:
            state = _STATES.get(verdict, StatusState.ERROR)
            ground = "run" if state is StatusState.SUCCESS else ""
            set_status(connection, served, order, state, text, run=run, ground=ground)
        elif now.reports:  # only its jobs could tell that it is partial
            text = f"Run {run} is partial, so it cannot pass the gate"
            set_status(connection, served, order, StatusState.ERROR, text, run=run)
        if order.pull:
            view = View(now, plan, report, groups, shifts=moved, page=served.page_of(run))
            comment = pipeline_comment(view)
            say(connection, served, order.pull, f"pipeline {now.id}", comment)
    if order.purpose is Purpose.BRANCH:
        served.has_results.set()
    if not (now.reports and order.pull):
        _log.info("%s: %s", title_of(served, order), text)


def _shifts(served: Served, pipeline: Pipeline, plan: Plan, report: Report) -> list[Shift]:
    with served.database.read() as connection:
        of_base = stage_runs(connection, served.key, branch=pipeline.order.branch)
        return shifts(connection, served.key, of_base, plan, report.tests)


def _groups(served: Served, pipeline: Pipeline, report: Report) -> list[Group]:
    with served.database.read() as connection:
        return triage(connection, served.key, pipeline.order.branch, report.tests)
