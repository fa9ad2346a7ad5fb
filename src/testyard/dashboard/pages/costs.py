"""Where the GPU hours go."""

import time

from starlette.responses import Response

from testyard.costs.ranking import Costs, costs_since
from testyard.costs.report import costs_csv
from testyard.dashboard.page import DAY, Page, PageRequest

_DAYS = 30
_RANKED = 20


def since_of(request: PageRequest) -> float:
    return time.time() - (request.params.days or _DAYS) * DAY


def costs_of(request: PageRequest, limit: int | None = None) -> Costs:
    repository = request.repository
    with request.database.read() as connection:
        return costs_since(connection, repository, since_of(request), limit, request.params.stage)


def rankings(request: PageRequest) -> Page:
    return Page("costs.html", costs=costs_of(request, _RANKED), days=request.params.days or _DAYS)


def as_csv(request: PageRequest) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="costs.csv"'}
    return Response(costs_csv(costs_of(request)), headers=headers, media_type="text/csv")
