"""Puts comments and statuses into the outbox, within the caller's transaction."""

import logging
import time

import msgspec
from sqlalchemy import Connection

from testyard.bot.served import Served
from testyard.forge.values import Status, StatusState
from testyard.model.pipeline import Order, Purpose
from testyard.report.text import one_line
from testyard.store import audit, outbox

GATE = "testyard"
# Not the gate: a branch's tip can be a pull request's head, and was tested without the base.
BRANCH_STATUS = "testyard/branch"
MARKER = "<!-- testyard "

_STATUS, _REPLY, _PROGRESS = range(3)
_log = logging.getLogger(__name__)


def say(
    connection: Connection, served: Served, pull: int, key: str, text: str, can_wait: bool = False
) -> None:
    """One comment for each key, which a later text replaces."""
    body = served.site.mask.text(text).encode(errors="replace").decode()
    rank = _PROGRESS if can_wait else _REPLY
    outbox.put(connection, served.key, f"{pull} {key}", body, rank, pull=pull)


def set_status(
    connection: Connection,
    served: Served,
    order: Order,
    state: StatusState,
    text: str,
    *,
    run: int | None = None,
    ground: str = "",
) -> None:
    """On the order's head. No gate turns green but through here, and none without its ground."""
    if state is StatusState.SUCCESS and not ground:
        raise ValueError("a green status needs its ground")
    text = one_line(served.site.mask.text(text))
    context = BRANCH_STATUS if order.purpose is Purpose.BRANCH else GATE
    body = msgspec.json.encode(
        Status(state, text, served.page_of(run) or order.url, context)
    ).decode()
    outbox.put(connection, served.key, f"{context} {order.head}", body, _STATUS, sha=order.head)
    if context == GATE:
        record(connection, served, order, state, text, run=run, ground=ground)


def record(
    connection: Connection,
    served: Served,
    order: Order,
    state: str,
    text: str,
    *,
    run: int | None = None,
    ground: str = "",
) -> None:
    entry = audit.Entry(
        at=time.time(),
        repository=served.key,
        pull=order.pull,
        sha=order.head,
        branch=order.branch,
        state=str(state),
        ground=ground,
        who=order.writer,
        run=run,
        text=text,
    )
    audit.add(connection, entry)
    _log.info("%s: %s: %s", title_of(served, order), state, text)


def title_of(served: Served, order: Order) -> str:
    where = f"#{order.pull}" if order.pull else f" {order.branch}"
    return f"{served.forge.address.name}{where} at {order.head[:10]}"
