"""Every metric that a branch's recent runs have measured."""

from statistics import median

from msgspec import Struct

from testyard.model.slowdown import Slowdown, Subject
from testyard.server.dashboard.charts import Chart
from testyard.server.dashboard.pages.tests import by_hardware
from testyard.server.dashboard.plots import Plotter
from testyard.server.dashboard.visit import Page, Visit
from testyard.store import points as stored
from testyard.store.points import MetricKey, Point, Span

_TESTS_A_PAGE = 8
_METRICS_A_TEST = 12
_POINTS = 40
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
    plotter, series = Plotter(visit, span.repository), []
    with visit.board.database.read() as connection:
        runs = stored.runs_with_metrics(connection, span)
        tests = stored.tests_with_metrics(connection, runs)
        tests = [one for one in tests if (params.q or "").lower() in one[0].lower()]
        for name, stage, number in tests[(params.page - 1) * _TESTS_A_PAGE :][:_TESTS_A_PAGE]:
            for key in stored.metrics_of(connection, number, runs)[:_METRICS_A_TEST]:
                points = stored.of_metric(connection, span, stage, number, key, _POINTS)
                series += [(name, stage, key, *own) for own in by_hardware(points).items()]
    lines: dict[tuple[str, str], list[Line]] = {}
    for name, stage, key, hardware, points in series:
        subject = Subject(kind="metric", stage=stage, hardware=hardware, name=name, metric=key.name)
        *earlier, latest = plotter.in_order(points)
        usual = median(one.value for one in earlier[-_USUAL:]) if earlier else None
        found = next((one for one, _ in plotter.steps_of(subject) if one.state == "open"), None)
        line = Line(subject, key, latest, usual, plotter.plot(subject, points, key.unit), found)
        lines.setdefault((name, stage), []).append(line)
    return Page("benchmarks.html", {"lines": lines, "total": len(tests), "size": _TESTS_A_PAGE})
