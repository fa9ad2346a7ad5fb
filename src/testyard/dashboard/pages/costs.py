"""Where the GPU hours go."""

import time

from starlette.exceptions import HTTPException
from starlette.responses import Response

from testyard.core.model.units import parse_since
from testyard.costs.ranking import Costs, costs_since, stage_names
from testyard.costs.report import costs_csv
from testyard.dashboard.page import DAY, Page, PageRequest

FILTERS = ("repository", "stage", "days", "since")
_DAYS = 30
_RANKED = 20


def since_of(request: PageRequest) -> float:
    params = request.params
    if params.since and params.days:
        raise HTTPException(400, "Give either since or days.")
    try:
        return parse_since(params.since or f"{params.days or _DAYS}d")
    except ValueError as error:
        raise HTTPException(400, f"The parameter since is wrong: {error}.") from None


def costs_of(request: PageRequest, limit: int | None = None) -> Costs:
    repository = request.repository
    with request.database.read() as connection:
        return costs_since(connection, repository, since_of(request), limit, request.params.stage)


def rankings(request: PageRequest) -> Page:
    costs = costs_of(request, _RANKED)
    with request.database.read() as connection:
        stages = stage_names(connection, costs.repository)
    days = max(1, int((time.time() - costs.since) // DAY))
    return Page("costs.html", costs=costs, stages=stages, days=days)


def as_csv(request: PageRequest) -> Response:
    request.takes_only(*FILTERS)
    headers = {"Content-Disposition": 'attachment; filename="costs.csv"'}
    return Response(costs_csv(costs_of(request)), headers=headers, media_type="text/csv")
