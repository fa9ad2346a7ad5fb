"""The metrics that tests measure, each against the baseline and the limit that its run had."""

from msgspec import Struct

from testyard.dashboard.charts import Chart, Plotter
from testyard.dashboard.page import Page, PageRequest
from testyard.dashboard.queries import points as stored
from testyard.dashboard.queries.limits import judged, missed_limits
from testyard.dashboard.queries.points import MetricKey, Point, by_hardware
from testyard.slowdowns.model import Slowdown

_METRICS_A_PAGE = 32
_POINTS = 30


class _MetricRow(Struct, frozen=True):
    key: MetricKey
    latest: Point
    chart: Chart
    slowdown: Slowdown | None  # an open one


def listing(request: PageRequest) -> Page:
    """Every metric that the branch's recent runs have measured."""
    sources, span, text = request.sources, request.span, (request.params.q or "").lower()
    with request.database.read() as connection:
        keys = stored.metrics_in(connection, stored.runs_with_metrics(connection, span))
        keys = [one for one in keys if text in f"{one.test} {one.name}".lower()]
        shown = request.page_of(keys, _METRICS_A_PAGE)
        series = {key: stored.of_metric(connection, span, key, _POINTS) for key in shown}
    plotter = Plotter(request, request.repository)
    lines: dict[tuple[str, str], list[_MetricRow]] = {}
    for key, points in series.items():
        for hardware, own in by_hardware(judged(sources, key, points)).items():
            subject = key.subject(hardware)
            found = next((one for one, _ in plotter.steps_of(subject) if one.state == "open"), None)
            line = _MetricRow(key, own[0], plotter.plot(subject, own, key.unit), found)
            lines.setdefault((key.test, key.stage), []).append(line)
    for rows in lines.values():
        rows.sort(key=lambda one: not one.latest.comparison)
    missed = missed_limits(sources, request.repository)
    return Page(
        "benchmarks.html",
        lines=lines,
        missed=[
            one for one in missed if text in f"{one.test} {one.comparison.measured.name}".lower()
        ],
        total=len(keys),
        size=_METRICS_A_PAGE,
    )
