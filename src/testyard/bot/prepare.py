"""Takes a waiting pipeline to its run, to the reuse of an earlier pass, or to a refusal."""

import logging

from msgspec import structs
from sqlalchemy import Connection

from testyard.bot.comment import refusal_comment
from testyard.bot.image_news import with_image_news
from testyard.bot.pipeline import Ending, Phase, Pipeline, Tested
from testyard.bot.posts import refresh, say, title_of
from testyard.bot.reuse_pipeline import reuse_pipeline
from testyard.bot.served import Served
from testyard.bot.store import pipelines
from testyard.bot.workshop import Workshop
from testyard.core.model.errors import UsageError
from testyard.core.store.database import StoreError
from testyard.core.store.disk import full_disk_as_outage, require_room

_log = logging.getLogger(__name__)


class _Overtaken(Exception):
    """The pipeline was stopped while it was being prepared."""


@full_disk_as_outage()
def prepare(served: Served, pipeline: Pipeline) -> None:
    """Safe to repeat, after an error or a crash: nothing is stored before the last step."""
    require_room(served.database.home)
    workshop = Workshop(served, pipeline)
    try:
        with workshop.tree() as tested:
            _prepare(served, pipeline, workshop, tested)
    except _Overtaken:
        return
    except StoreError:
        raise
    except UsageError as error:
        require_room(served.database.home)
        refuse(served, pipeline, str(error))


def _prepare(served: Served, pipeline: Pipeline, workshop: Workshop, tested: Tested) -> None:
    order = pipeline.order
    if order.reuses_pass:
        reuse_pipeline(served, pipeline, tested)
        return
    _check_reuse_from(served, pipeline)
    plan, tested = workshop.plan(tested)
    if order.pull:
        tested = with_image_news(served.mirror.path, tested)

    def begin(connection: Connection, run: int) -> None:
        now = pipelines.get(connection, pipeline.id)
        if now.phase is not Phase.WAITING:
            raise _Overtaken
        is_full = now.is_full and not (plan.partial or plan.simulated)
        state = {"phase": Phase.RUNNING, "run": run, "tested": tested, "is_full": is_full}
        refresh(connection, served, pipelines.change(connection, pipeline.id, **state))

    workshop.start(plan, tested, begin)
    served.has_writes.set()


def _check_reuse_from(served: Served, pipeline: Pipeline) -> None:
    order = pipeline.order
    if order.pull and (wanted := order.selection.reuse_from):
        with served.database.read() as connection:
            found = pipelines.find(connection, repository=served.key, run=wanted)
        if not found or found[0].order.pull not in (None, order.pull):
            raise UsageError(f"run {wanted} is none of this pull request's, nor of a branch")


def refuse(served: Served, pipeline: Pipeline, problem: str) -> None:
    """End a pipeline that has no run, or whose run the server cannot carry on."""
    order = pipeline.order
    with served.write() as connection:
        now = pipelines.get(connection, pipeline.id)
        if now.phase is Phase.ENDED:
            return
        text = f"Not tested: {served.site.mask.text(problem).splitlines()[0]}"
        conclusion = structs.replace(now.conclusion, ending=Ending.ERROR, text=text)
        now = pipelines.change(connection, pipeline.id, phase=Phase.ENDED, conclusion=conclusion)
        refresh(connection, served, now)
        if order.pull:
            say(connection, served, order.pull, f"pipeline {now.id}", refusal_comment(now, problem))
    _log.warning("%s is not tested: %s", title_of(served, order), served.site.mask.text(problem))
