"""What the server has stored and not yet done."""

from sqlalchemy import Connection, func, select

from testyard.bot.pipeline import Phase
from testyard.core.store.schema import inbox, outbox, pipelines


def sizes(connection: Connection) -> dict[str, int]:
    queries = {
        "events": select(func.count()).select_from(inbox),
        "pipelines": select(func.count()).where(pipelines.c.phase == Phase.WAITING),
        "writes": select(func.count()).where(outbox.c.is_due),
    }
    return {kind: connection.execute(query).scalar_one() for kind, query in queries.items()}
