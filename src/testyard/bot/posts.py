"""Puts comments and statuses into the outbox, within the caller's transaction."""

import logging
import time

import msgspec
from sqlalchemy import Connection

from testyard.bot.gate import Gate, decide, decide_branch
from testyard.bot.pipeline import Ending, Order, Pipeline
from testyard.bot.served import Served
from testyard.bot.store import audit, outbox, pipelines, sightings
from testyard.bot.store.outbox import Rank
from testyard.core.model.run import Purpose
from testyard.core.report.markdown_text import inline_code
from testyard.core.report.text import one_line
from testyard.forge.values import CommitStatus

GATE = "testyard"
# Not the gate: a branch's tip can be a pull request's head, and was tested without the base.
BRANCH_STATUS = "testyard/branch"
MARKER = "<!-- testyard "

_log = logging.getLogger(__name__)


def say(
    connection: Connection, served: Served, pull: int, key: str, text: str, can_wait: bool = False
) -> None:
    """One comment for each key, which a later text replaces."""
    body = served.site.mask.text(text).encode(errors="replace").decode()
    rank = Rank.PROGRESS if can_wait else Rank.REPLY
    outbox.put(connection, served.key, f"{pull} {key}", body, rank, pull=pull)


def refresh(connection: Connection, served: Served, pipeline: Pipeline) -> Gate | None:
    """Every status that the pipeline has a part in. Returns that of its own commit."""
    order = pipeline.order
    around = pipelines.around(connection, served.key, order.head)
    others = {one.order.head for one in around if one.order.pull}
    if order.purpose is not Purpose.BRANCH:
        gate = refresh_gate(connection, served, order.head)
        others.discard(order.head)
    elif gate := decide_branch(order.head, around):
        _put_status(connection, served, gate, BRANCH_STATUS)
    for head in sorted(others):
        if sightings.open_at(connection, served.key, head):
            refresh_gate(connection, served, head)
    return gate


def put_into_effect(connection: Connection, served: Served, pipeline: Pipeline) -> str:
    """For an override or a reuse. Returns what to add to the reply if the gate stays shut."""
    gate, conclusion = refresh(connection, served, pipeline), pipeline.conclusion
    if conclusion.ending is Ending.OVERRIDDEN and not (gate and gate.text == conclusion.text):
        record(connection, served, pipeline.order, "overridden", conclusion.text, ground="override")
    if gate is None or gate.ground:
        return ""
    return f"\n\nThe commit's status is not green yet: {inline_code(gate.text, 400)}."


def gate_of(connection: Connection, served: Served, head: str) -> Gate | None:
    pulls = sightings.open_at(connection, served.key, head)
    return decide(head, pulls, pipelines.around(connection, served.key, head))


def refresh_gate(connection: Connection, served: Served, head: str) -> Gate | None:
    """No gate changes but through here. Call it after storing anything that a gate goes by."""
    if (gate := gate_of(connection, served, head)) is None:
        return None
    for number in gate.unfit:
        key, now = f"{number} hold {head}", str(time.time())
        outbox.put(connection, served.key, key, now, Rank.HOLD, pull=number, sha=head)
    if _put_status(connection, served, gate, GATE):
        order, run = gate.order, gate.run
        record(connection, served, order, gate.state, gate.text, run=run, ground=gate.ground)
    return gate


def _put_status(connection: Connection, served: Served, gate: Gate, context: str) -> bool:
    text, head = one_line(served.site.mask.text(gate.text)), gate.order.head
    status = CommitStatus(gate.state, text, served.page_of(gate.run) or gate.order.url, context)
    body = msgspec.json.encode(status).decode()
    return outbox.put(connection, served.key, f"{context} {head}", body, Rank.STATUS, sha=head)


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
    text = one_line(served.site.mask.text(text))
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
