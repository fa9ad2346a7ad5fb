"""The dashboard's addresses, and the access check, headers and errors that all of them share."""

import asyncio
from collections.abc import Callable
from functools import partial

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from testyard.core.model.errors import UsageError
from testyard.core.store.database import Database, StoreError
from testyard.dashboard import api
from testyard.dashboard.access import Access
from testyard.dashboard.page import STATIC, Page, PageRequest, missing, templates
from testyard.dashboard.pages import (
    audit,
    benchmarks,
    commits,
    costs,
    incidents,
    logs,
    pools,
    run,
    runs,
    slowdowns,
    tests,
    waivers,
)
from testyard.dashboard.queries import runs as run_lists
from testyard.dashboard.sources import Sources

View = Callable[[PageRequest], Page | Response]

# On SQLite the bot queues for the database behind every page that is being made.
_PAGES_AT_ONCE = 4
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
}


def _static(name: str, kind: str) -> View:
    data = (STATIC / name).read_bytes()
    headers = {"Cache-Control": "private, max-age=600"}
    return lambda _: Response(data, media_type=kind, headers=headers)


def _api(view: View, *parameters: str) -> View:
    def checked(request: PageRequest) -> Page | Response:
        request.takes_only(*parameters)
        return view(request)

    return checked


VIEWS: dict[str, View] = {
    "/": runs.listing,
    "/commits": commits.grid,
    "/runs/{number}": run.summary,
    "/runs/{number}/tests": run.tests,
    "/runs/{number}/result": run.result,
    "/runs/{number}/files": logs.files,
    "/runs/{number}/log": logs.log,
    "/runs/{number}/log/raw": logs.raw_log,
    "/runs/{number}/artifact": logs.artifact,
    "/tests": tests.search,
    "/test": tests.history,
    "/incidents": incidents.listing,
    "/incidents/{number}": incidents.incident,
    "/slowdowns": slowdowns.listing,
    "/slowdowns/{number}": slowdowns.slowdown,
    "/bisections/{number}": slowdowns.bisection,
    "/benchmarks": benchmarks.listing,
    "/costs": costs.rankings,
    "/costs.csv": costs.as_csv,
    "/waivers": waivers.listing,
    "/pools": pools.listing,
    "/audit": audit.log,
    "/api/runs": _api(api.runs, *runs.FILTERS),
    "/api/runs/{number}": _api(api.run),
    "/api/runs/{number}/plan": _api(api.plan),
    "/api/incidents": _api(api.incident_list, "repository", "run", "before"),
    "/api/incidents/{number}": _api(api.incident),
    "/api/slowdowns": _api(api.slowdowns, "repository", "show"),
    "/api/bisections/{number}": _api(api.bisection),
    "/api/costs": _api(api.costs, *costs.FILTERS),
    "/api/test": _api(api.test, "id", "repository", "branch", "days", "since"),
    "/api/waivers": _api(api.waivers, "repository", "branch"),
    "/api/audit": _api(api.audit_log, "repository", "pull", "before"),
    "/metrics": pools.metrics,
    "/static/style.css": _static("style.css", "text/css"),
    "/static/page.js": _static("page.js", "text/javascript"),
    "/static/icon.svg": _static("icon.svg", "image/svg+xml"),
}


def application(sources: Sources, access: Access, *routes: Route) -> Starlette:
    """The dashboard beside `/healthz` and `routes`, which `access` does not guard."""
    turns = asyncio.Semaphore(_PAGES_AT_ONCE)

    async def respond(view: View, http: Request) -> Response:
        if not (response := access.refusal(http)):
            async with turns:
                response = await run_in_threadpool(_answer, view, PageRequest(sources, http))
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def not_found(http: Request, _: Exception) -> Response:
        return await respond(_nowhere, http)

    pages = [Route(path, partial(respond, view)) for path, view in VIEWS.items()]
    routes = (*routes, health_route(sources.database), *pages)
    return Starlette(routes=routes, exception_handlers={404: not_found})


def health_route(database: Database) -> Route:
    def health(_: Request) -> Response:
        try:
            with database.read() as connection:
                run_lists.get(connection, 1)  # SQLite opens nothing before the first query
            return PlainTextResponse("ok\n")
        except StoreError:
            return PlainTextResponse("the database cannot be used\n", 503)

    return Route("/healthz", health)


def _nowhere(_: PageRequest) -> Page:
    raise missing("such page")


def _answer(view: View, request: PageRequest) -> Response:
    try:
        found = view(request)
        return _render(found, request) if isinstance(found, Page) else found
    except HTTPException as error:
        status, message = error.status_code, error.detail
    except StoreError:  # whose message names the database
        status, message = 503, "The database cannot be used just now."
    except UsageError as error:
        status, message = 400, str(error)
    if request.path.startswith("api/"):
        return api.answer(status, error=message)
    return _render(Page("error.html", message=message), request, status)


def _render(page: Page, request: PageRequest, status: int = 200) -> Response:
    template = templates.get_template(page.template)
    text = template.render(page.values, request=request, link=request.link)
    return HTMLResponse(text.encode(errors="replace"), status)
