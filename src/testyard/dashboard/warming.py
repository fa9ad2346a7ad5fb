"""Does ahead of time what would make a first request slow.

That is to compile the templates, to read a branch's history and its waivers, and to read the events
of a large run that goes on.
"""

import logging

from starlette.requests import Request

from testyard.dashboard.app import VIEWS
from testyard.dashboard.page import PageRequest, templates
from testyard.dashboard.queries import runs
from testyard.dashboard.run_view import RunView
from testyard.dashboard.sources import RUNS_KEPT, Sources

_LARGE = 10_000  # tests
_log = logging.getLogger(__name__)


def warm_up(sources: Sources) -> None:
    for name in templates.list_templates():
        templates.get_template(name)
    try:
        for path in ("/commits", "/waivers", "/benchmarks"):
            scope = {"type": "http", "path": path, "query_string": b""}
            VIEWS[path](PageRequest(sources, Request(scope)))
        follow_large_runs(sources)
    except Exception:  # One page's trouble must not keep the others from being served.
        _log.warning("a page cannot be made", exc_info=True)


def follow_large_runs(sources: Sources) -> None:
    with sources.database.read() as connection:
        rows = runs.unended(connection, RUNS_KEPT)
    for row in rows:
        if row.state == "running" and sources.size(row.id) > _LARGE:
            RunView(sources, row.id)
