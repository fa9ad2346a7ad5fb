"""Finding a test, and its history on each kind of hardware."""

from collections import defaultdict
from statistics import median

from msgspec import Struct, structs

from testyard.investigate.costs import costs_since
from testyard.model.results import Outcome
from testyard.model.slowdown import Subject
from testyard.server.dashboard.charts import Chart
from testyard.server.dashboard.pages.costs import since_of
from testyard.server.dashboard.plots import RAN, Plotter
from testyard.server.dashboard.visit import Page, Visit, missing
from testyard.store import points as stored
from testyard.store.points import MetricKey, Point, Span

_FOUND_SHOWN = 100
_RANKED_SHOWN = 15
_STAGES_CHARTED = 6
_METRICS_CHARTED = 12
_RESULTS_LISTED = 20


class Place(Struct, frozen=True):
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


def search(visit: Visit) -> Page:
    repository, text = visit.repository, visit.params.q
    with visit.board.database.read() as connection:
        if text:
            found = stored.names_like(connection, repository, text, _FOUND_SHOWN + 1)
            return Page("tests.html", {"found": found, "most": _FOUND_SHOWN})
        costs = costs_since(connection, repository, since_of(visit), _RANKED_SHOWN)
    return Page("tests.html", {"costs": costs})


def history(visit: Visit) -> Page:
    params, name = visit.params, visit.params.id or ""
    span = Span(visit.repository, visit.branch, params.before)
    places: list[Place] = []
    measured: list[tuple[Subject, MetricKey, list[Point]]] = []
    with visit.board.database.read() as connection:
        if not (stages := stored.stages_of_test(connection, span.repository, name)):
            raise missing(f"test {name or 'without an id'} in any run that has ended")
        charted = [params.stage] if params.stage in stages else list(stages)[:_STAGES_CHARTED]
        for stage, number in stages.items():
            points = stored.of_test(connection, span, stage, number)
            for hardware, own in by_hardware(points).items():
                subject = Subject(kind="test", stage=stage, hardware=hardware, name=name)
                places.append(Place(subject, own))
            among = [one.run for one in points[:_RESULTS_LISTED]] if stage in charted else []
            keys = stored.metrics_of(connection, number, among) if among else []
            for key in keys[: _METRICS_CHARTED * (len(charted) == 1) or 2]:
                series = stored.of_metric(connection, span, stage, number, key)
                for hardware, own in by_hardware(series).items():
                    subject = Subject(kind="metric", stage=stage, hardware=hardware, name=name)
                    measured.append((structs.replace(subject, metric=key.name), key, own))
    plotter, shown = (
        Plotter(visit, span.repository),
        [p for p in places if p.subject.stage in charted],
    )
    charts: list[tuple[str, Subject, Chart]] = [
        ("Duration", one.subject, plotter.plot(one.subject, one.points, "s"))
        for one in shown
        if one.ran
    ]
    for subject, key, points in measured:
        charts.append((title_of(key), subject, plotter.plot(subject, points, key.unit)))
    for one in (one for one in shown if one.peak):
        peaks = [structs.replace(p, value=p.gpu_memory) for p in one.points if p.gpu_memory]
        subject = structs.replace(one.subject, kind="metric")
        charts.append(("Peak GPU memory", subject, plotter.plot(subject, peaks, "B")))
    latest = [(point, one.subject.stage) for one in shown for point in one.points[:_RESULTS_LISTED]]
    subjects = [*(one.subject for one in places), *(subject for subject, _, _ in measured)]
    full = [one.points[-1].run for one in shown if len(one.points) == stored.POINTS]
    values = {
        "name": name,
        "places": places,
        "charts": charts,
        "is_abridged": len(charted) < len(stages) and not params.stage,
        "steps": [step for subject in subjects for step in plotter.steps_of(subject)],
        "latest": sorted(latest, key=lambda one: -one[0].run)[:_RESULTS_LISTED],
        "older": max(full, default=None),
    }
    return Page("test.html", values)


def by_hardware(points: list[Point]) -> dict[str, list[Point]]:
    found = defaultdict(list)
    for point in points:
        found[point.hardware].append(point)
    return found


def title_of(key: MetricKey) -> str:
    facts = ", ".join(filter(None, (key.unit, key.better and f"{key.better} is better")))
    return f"{key.name} ({facts})" if facts else key.name
