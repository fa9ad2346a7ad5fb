"""Starts and stops pipelines, and settles which of them writes a commit's status."""

from sqlalchemy import Connection

from testyard.bot.posts import set_status
from testyard.bot.served import Served
from testyard.forge.values import PullRequest, StatusState
from testyard.model.pipeline import Order, Phase, Pipeline, Purpose
from testyard.store import pipelines
from testyard.store.runs import request_cancel

ACTIVE = (Phase.WAITING, Phase.RUNNING)


def order_for(pull: PullRequest, writer: str | None = None) -> Order:
    return Order(
        purpose=Purpose.PULL_REQUEST,
        head=pull.head_sha,
        git_ref=pull.git_ref,
        branch=pull.base_ref,
        pull=pull.number,
        writer=writer,
        is_fork=pull.is_fork,
        labels=pull.labels,
        url=pull.url,
    )


def start(connection: Connection, served: Served, order: Order) -> None:
    """The pipeline waits until its tree has been made."""
    reports = not order.selection.can_narrow
    if reports:
        silence_others(connection, served, order)
    pipelines.add(connection, served.key, order, reports)


def silence_others(connection: Connection, served: Served, order: Order) -> None:
    """Only the newest command for a commit writes its status, in whichever pull request."""
    for other in pipelines.find(connection, ACTIVE, repository=served.key, head=order.head):
        if (other.order.purpose is Purpose.BRANCH) == (order.purpose is Purpose.BRANCH):
            pipelines.change(connection, other.id, reports=False)


def stop(connection: Connection, served: Served, why: str, **which: object) -> list[Pipeline]:
    """A stopped pipeline never writes a status again, even if its run passes after all."""
    found = pipelines.find(connection, ACTIVE, repository=served.key, stopped=None, **which)
    for one in found:
        phase = Phase.ENDED if one.run is None else one.phase
        pipelines.change(connection, one.id, stopped=why, reports=False, phase=phase)
        if one.run is not None:
            request_cancel(connection, one.run)
        if one.run is not None and one.reports:
            text = f"Run {one.run} was cancelled: {why}"
            set_status(connection, served, one.order, StatusState.ERROR, text, run=one.run)
    return found
