"""The JSON API. Where a command has an answer's name, it prints the same shape."""

from typing import Any

from msgspec import structs
from starlette.responses import Response

from testyard.core.engine.state import report_of
from testyard.core.model.run import Run
from testyard.core.report.as_json import document, listed_run, plan_fields, report_fields
from testyard.costs.report import cost_fields, costs_fields
from testyard.dashboard.page import PageRequest, missing
from testyard.dashboard.pages import audit, incidents, tests
from testyard.dashboard.pages.costs import costs_of
from testyard.dashboard.pages.runs import matching
from testyard.dashboard.pages.slowdowns import standing, stored_bisection
from testyard.dashboard.pages.waivers import branch_asked
from testyard.dashboard.queries import runs as run_lists
from testyard.dashboard.queries.waivers import waivers_on
from testyard.slowdowns import store
from testyard.slowdowns.model import SlowdownState
from testyard.slowdowns.report import bisection_fields, by_urgency, listed_fields


def answer(status: int = 200, /, **fields: Any) -> Response:
    return Response(document(**fields), status, media_type="application/json")


def runs(request: PageRequest) -> Response:
    rows, older = matching(request)
    listed = [listed_run(one.id, one.verdict, one.created, one.provenance) for one in rows]
    return answer(runs=listed, before=older)


def _run(request: PageRequest) -> Run:
    with request.database.read() as connection:
        if not run_lists.get(connection, request.params.number):
            raise missing(f"run {request.params.number}")
    return request.sources.run(request.params.number)


def run(request: PageRequest) -> Response:
    found = _run(request)
    return answer(**report_fields(found.plan, report_of(request.database, found)))


def plan(request: PageRequest) -> Response:
    return answer(**plan_fields(_run(request).plan))


def incident_list(request: PageRequest) -> Response:
    entries, older = incidents.matching(request)
    return answer(incidents=[one.fields() for one in entries], before=older)


def incident(request: PageRequest) -> Response:
    entry = incidents.stored_entry(request)
    found = entry.bisection
    return answer(**entry.fields(), evidence=bisection_fields(found)["evidence"] if found else [])


def slowdowns(request: PageRequest) -> Response:
    repository = request.repository
    which = {} if request.params.show else {"state": SlowdownState.OPEN.value}
    with request.database.read() as connection:
        found = store.find_slowdowns(connection, repository=repository, **which)
    found = standing(request, found)
    with request.database.read() as connection:
        listed = [
            listed_fields(one, store.find_bisections(connection, slowdown=one.id))
            for one in by_urgency(found)
        ]
    return answer(slowdowns=listed)


def bisection(request: PageRequest) -> Response:
    return answer(**bisection_fields(stored_bisection(request)))


def costs(request: PageRequest) -> Response:
    return answer(**costs_fields(costs_of(request)))


def test(request: PageRequest) -> Response:
    latest = [
        {
            "stage": one.subject.stage,
            "hardware": one.subject.hardware,
            "run": one.points[0].run.id,
            "commit": one.points[0].run.commit,
            "edited": one.points[0].run.edited,
            "outcome": one.points[0].outcome,
            "seconds": one.points[0].value,
        }
        for one in tests.places_of(request)
    ]
    cost = next(map(cost_fields, tests.costs_of_test(request).tests), None)
    return answer(id=request.params.id, branch=request.branch, latest=latest, cost=cost)


def waivers(request: PageRequest) -> Response:
    found = waivers_on(request.sources, request.repository, branch_asked(request))
    listed = [
        {
            "id": one.line.id,
            "path": one.line.source.path,
            "line": one.line.source.line,
            "since": one.since,
            "state": one.state,
            "stages": [
                {
                    "name": place.stage,
                    "outcome": trial.result.outcome if trial and trial.result else None,
                    "run": trial.run.id if trial else None,
                }
                for place, trial in one.trials.items()
            ],
        }
        for one in found.found
    ]
    return answer(waivers=listed, problems=found.problems)


def audit_log(request: PageRequest) -> Response:
    entries, older = audit.matching(request, only_overrides=False)
    return answer(entries=list(map(structs.asdict, reversed(entries))), before=older)
