"""The bot's pipelines."""

import time
from collections.abc import Collection

import msgspec
from sqlalchemy import Connection, insert, select, update

from testyard.model.pipeline import Order, Phase, Pipeline, Tested
from testyard.store.schema import pipelines


def add(connection: Connection, repository: str, order: Order, reports: bool) -> None:
    new = insert(pipelines).values(
        repository=repository,
        pull=order.pull,
        head=order.head,
        purpose=order.purpose,
        order=msgspec.json.encode(order).decode(),
        phase=Phase.WAITING,
        created=time.time(),
        reports=reports,
        full_pass=False,
        has_failed=False,
    )
    connection.execute(new)


def find(
    connection: Connection, phases: Collection[Phase] = tuple(Phase), /, **equal: object
) -> list[Pipeline]:
    """Oldest first."""
    query = select(pipelines).where(pipelines.c.phase.in_(list(phases))).filter_by(**equal)
    return [
        Pipeline(
            id=row.id,
            repository=row.repository,
            order=msgspec.json.decode(row.order, type=Order),
            phase=Phase(row.phase),
            created=row.created,
            run=row.run,
            tested=msgspec.json.decode(row.tested, type=Tested) if row.tested else None,
            reports=row.reports,
            stopped=row.stopped,
            full_pass=row.full_pass,
            has_failed=row.has_failed,
        )
        for row in connection.execute(query.order_by(pipelines.c.id))
    ]


def get(connection: Connection, pipeline: int) -> Pipeline:
    return find(connection, id=pipeline)[0]


def running(connection: Connection) -> list[int]:
    query = select(pipelines.c.id).where(pipelines.c.phase == Phase.RUNNING)
    return list(connection.scalars(query.order_by(pipelines.c.id)))


def change(connection: Connection, pipeline: int, **values: object) -> Pipeline:
    if "tested" in values:
        values["tested"] = msgspec.json.encode(values["tested"]).decode()
    connection.execute(update(pipelines).where(pipelines.c.id == pipeline).values(values))
    return get(connection, pipeline)
