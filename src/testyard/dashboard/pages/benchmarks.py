"""Every metric that a branch's recent runs have measured."""

from statistics import median

from msgspec import Struct

from testyard.dashboard.charts import Chart
from testyard.dashboard.pages.tests import by_hardware, subject_of
from testyard.dashboard.plots import Plotter
from testyard.dashboard.queries import points as stored
from testyard.dashboard.queries.points import MetricKey, Point, Span
from testyard.dashboard.visit import Page, Visit
from testyard.slowdowns.model import Slowdown, Subject

_METRICS_A_PAGE = 32
_POINTS = 30
_USUAL = 5  # points before the latest, whose median it is held against


class Line(Struct, frozen=True):
    subject: Subject
    key: MetricKey
    latest: Point
    usual: float | None
    chart: Chart
    slowdown: Slowdown | None  # an open one


def listing(visit: Visit) -> Page:
    params, span = visit.params, Span(visit.repository, visit.branch)
    with visit.board.database.read() as connection:
        keys = stored.metrics_in(connection, stored.runs_with_metrics(connection, span))
        keys = [one for one in keys if (params.q or "").lower() in f"{one.test} {one.name}".lower()]
        shown = keys[(params.page - 1) * _METRICS_A_PAGE :][:_METRICS_A_PAGE]
        series = {key: stored.of_metric(connection, span, key, _POINTS) for key in shown}
    plotter = Plotter(visit, span.repository)
    lines: dict[tuple[str, str], list[Line]] = {}
    for key, points in series.items():
        for hardware, own in by_hardware(points).items():
            subject = subject_of(key, hardware)
            *earlier, latest = plotter.in_order(own)
            usual = median(one.value for one in earlier[-_USUAL:]) if earlier else None
            found = next((one for one, _ in plotter.steps_of(subject) if one.state == "open"), None)
            line = Line(subject, key, latest, usual, plotter.plot(subject, own, key.unit), found)
            lines.setdefault((key.test, key.stage), []).append(line)
    return Page("benchmarks.html", {"lines": lines, "total": len(keys), "size": _METRICS_A_PAGE})
