"""Where the GPU hours go."""

import time

from starlette.responses import Response

from testyard.costs.ranking import Costs, costs_since
from testyard.costs.report import costs_csv
from testyard.dashboard.activity import DAY
from testyard.dashboard.visit import Page, Visit

_DAYS = 30
_RANKED = 20


def since_of(visit: Visit) -> float:
    return time.time() - (visit.params.days or _DAYS) * DAY


def costs_of(visit: Visit, limit: int | None = None) -> Costs:
    repository = visit.repository
    with visit.board.database.read() as connection:
        return costs_since(connection, repository, since_of(visit), limit, visit.params.stage)


def rankings(visit: Visit) -> Page:
    return Page(
        "costs.html", {"costs": costs_of(visit, _RANKED), "days": visit.params.days or _DAYS}
    )


def as_csv(visit: Visit) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="costs.csv"'}
    return Response(costs_csv(costs_of(visit)), headers=headers, media_type="text/csv")
