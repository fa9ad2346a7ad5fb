"""Finding a test, its history on each kind of hardware, and the metrics that tests measure."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from msgspec import Struct, structs

from testyard.core.model.results import Outcome
from testyard.costs.ranking import costs_since
from testyard.dashboard.charts import RAN, Chart, Plotter
from testyard.dashboard.page import Page, PageRequest, missing
from testyard.dashboard.pages.costs import since_of
from testyard.dashboard.queries import points as stored
from testyard.dashboard.queries.points import MetricKey, Point, Span
from testyard.slowdowns.model import Slowdown, Subject

_FOUND_SHOWN = 100
_RANKED_SHOWN = 15
_STAGES_CHARTED = 6
_METRICS_CHARTED = 6
_RESULTS_LISTED = 20
_METRICS_A_PAGE = 32
_POINTS = 30
_USUAL = 5  # points before the latest, whose median it is held against


class _StageHistory(Struct, frozen=True):
    """A stage that has the test, and what became of it there on one kind of hardware."""

    subject: Subject
    points: list[Point]  # latest first

    @property
    def ran(self) -> list[Point]:
        return [one for one in self.points if one.outcome in RAN]

    @property
    def typical(self) -> float | None:
        passes = [one.value for one in self.points if one.outcome is Outcome.PASSED][:5]
        return median(passes) if passes else None

    @property
    def peak(self) -> int:
        return max((one.gpu_memory or 0 for one in self.points), default=0)

    @property
    def failures(self) -> int:
        return sum(one.outcome.is_failure for one in self.points)

    @property
    def flakes(self) -> int:
        """Passes at a later try, and failures on a commit that it has also passed on."""
        plain = [one for one in self.ran if one.commit and not one.is_edited]
        passed_on = {one.commit for one in plain if not one.outcome.is_failure}
        unsteady = sum(one.outcome.is_failure and one.commit in passed_on for one in plain)
        return unsteady + sum(one.outcome is Outcome.FLAKY for one in self.points)


def search(request: PageRequest) -> Page:
    repository, text = request.repository, request.params.q
    with request.database.read() as connection:
        if text:
            found = stored.names_like(connection, repository, text, _FOUND_SHOWN + 1)
            return Page("tests.html", found=found, most=_FOUND_SHOWN)
        costs = costs_since(connection, repository, since_of(request), _RANKED_SHOWN)
    return Page("tests.html", costs=costs)


def history(request: PageRequest) -> Page:
    params, name = request.params, request.params.id or ""
    span = Span(request.repository, request.branch, params.before)
    places: list[_StageHistory] = []
    keys: list[MetricKey] = []
    with request.database.read() as connection:
        if not (stages := stored.stages_of_test(connection, span.repository, name)):
            raise missing(f"test {name or 'without an id'} in any run that has ended")
        for stage, number in stages.items():
            points = stored.of_test(connection, span, stage, number)
            for hardware, own in _by_hardware(points).items():
                subject = Subject(kind="test", stage=stage, hardware=hardware, name=name)
                places.append(_StageHistory(subject, own))
            if params.stage in (None, stage):
                recent = [one.run for one in points[:_RESULTS_LISTED]]
                keys += stored.metrics_in(connection, recent, number)
        chosen = [one for one in keys if params.metric in (None, one.name)][:_METRICS_CHARTED]
        measured = {key: stored.of_metric(connection, span, key) for key in chosen}
    own_places = [one for one in places if params.stage in (None, one.subject.stage)]
    shown = sorted(own_places, key=lambda one: not one.ran)[:_STAGES_CHARTED]
    plotter = Plotter(request, span.repository)
    series = list(_series(shown, measured))
    latest = [(point, one.subject.stage) for one in own_places for point in one.points]
    full = [one.points[-1].run for one in shown if len(one.points) == stored.POINTS]
    return Page(
        "test.html",
        name=name,
        places=places,
        charts=[(title, one, plotter.plot(one, own, unit)) for title, one, own, unit in series],
        is_abridged=len(shown) < len(own_places),
        metrics=list(dict.fromkeys(key.name for key in keys)) if keys != chosen else [],
        steps=[step for _, subject, _, _ in series for step in plotter.steps_of(subject)],
        latest=sorted(latest, key=lambda one: -one[0].run)[:_RESULTS_LISTED],
        older=max(full, default=None),
    )


def _series(
    places: list[_StageHistory], measured: dict[MetricKey, list[Point]]
) -> Iterator[tuple[str, Subject, list[Point], str]]:
    """Each with its title and its unit."""
    yield from (("Duration", one.subject, one.points, "s") for one in places if one.ran)
    for key, points in measured.items():
        facts = ", ".join(filter(None, (key.unit, key.better and f"{key.better} is better")))
        title = f"{key.name} ({facts})" if facts else key.name
        for hardware, own in _by_hardware(points).items():
            yield title, _subject_of(key, hardware), own, key.unit
    for place in (one for one in places if one.peak):
        peaks = [structs.replace(p, value=p.gpu_memory) for p in place.points if p.gpu_memory]
        yield "Peak GPU memory", structs.replace(place.subject, kind="metric"), peaks, "B"


class _MetricRow(Struct, frozen=True):
    subject: Subject
    key: MetricKey
    latest: Point
    usual: float | None
    chart: Chart
    slowdown: Slowdown | None  # an open one


def benchmarks(request: PageRequest) -> Page:
    """Every metric that the branch's recent runs have measured."""
    params, span = request.params, Span(request.repository, request.branch)
    with request.database.read() as connection:
        keys = stored.metrics_in(connection, stored.runs_with_metrics(connection, span))
        keys = [one for one in keys if (params.q or "").lower() in f"{one.test} {one.name}".lower()]
        shown = request.page_of(keys, _METRICS_A_PAGE)
        series = {key: stored.of_metric(connection, span, key, _POINTS) for key in shown}
    plotter = Plotter(request, span.repository)
    lines: dict[tuple[str, str], list[_MetricRow]] = {}
    for key, points in series.items():
        for hardware, own in _by_hardware(points).items():
            subject = _subject_of(key, hardware)
            *earlier, latest = plotter.in_order(own)
            usual = median(one.value for one in earlier[-_USUAL:]) if earlier else None
            found = next((one for one, _ in plotter.steps_of(subject) if one.state == "open"), None)
            chart = plotter.plot(subject, own, key.unit)
            line = _MetricRow(subject, key, latest, usual, chart, found)
            lines.setdefault((key.test, key.stage), []).append(line)
    return Page("benchmarks.html", lines=lines, total=len(keys), size=_METRICS_A_PAGE)


def _by_hardware(points: list[Point]) -> dict[str, list[Point]]:
    found = defaultdict(list)
    for point in points:
        found[point.hardware].append(point)
    return found


def _subject_of(key: MetricKey, hardware: str) -> Subject:
    return Subject(
        kind="metric", stage=key.stage, hardware=hardware, name=key.test, metric=key.name
    )
