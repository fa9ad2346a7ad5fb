"""Starts and stops pipelines."""

from msgspec import structs
from sqlalchemy import Connection

from testyard.bot.pipeline import Order, Phase, Pipeline
from testyard.bot.posts import refresh
from testyard.bot.served import Served
from testyard.bot.store import pipelines, sightings
from testyard.bot.store.sightings import SeenPull
from testyard.core.model.run import Purpose
from testyard.core.store.runs import request_cancel
from testyard.forge.values import PullRequest

ACTIVE = (Phase.WAITING, Phase.RUNNING)


def order_for(pull: PullRequest, seen: SeenPull, writer: str | None = None) -> Order:
    return Order(
        purpose=Purpose.PULL_REQUEST,
        head=pull.head_sha,
        git_ref=pull.git_ref,
        branch=pull.base_ref,
        pull=pull.number,
        writer=writer,
        is_fork=pull.is_fork,
        with_secrets=seen.released == pull.head_sha,
        labels=pull.labels,
        url=pull.url,
    )


def start(connection: Connection, served: Served, order: Order) -> int:
    """The pipeline waits until its tree has been made. A full one runs what the labels ask for."""
    selection = order.selection
    is_full = not selection.can_narrow
    pulls = sightings.open_at(connection, served.key, order.head) if order.pull and is_full else {}
    for seen in pulls.values():
        if seen.base_ref == order.branch:
            selection = selection.widened_by(seen.asks)
    order = structs.replace(order, selection=selection)
    return pipelines.add(connection, served.key, order, is_full)


def stop(connection: Connection, served: Served, why: str, **which: object) -> list[Pipeline]:
    """A stopped pipeline never passes the gate, even if its run passes after all."""
    found = pipelines.find(connection, ACTIVE, repository=served.key, stopped=None, **which)
    for one in found:
        phase = Phase.ENDED if one.run is None else one.phase
        pipelines.change(connection, one.id, stopped=why, phase=phase)
        if one.run is not None:
            request_cancel(connection, one.run)
            refresh(connection, served, one)
    return found
