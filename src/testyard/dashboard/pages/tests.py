"""Finding a test, and its history on each kind of hardware."""

from collections.abc import Iterator
from statistics import median

from msgspec import Struct, structs

from testyard.core.model.results import Outcome
from testyard.costs.ranking import Costs, costs_since
from testyard.dashboard.charts import RAN, Plotter
from testyard.dashboard.page import Page, PageRequest, missing
from testyard.dashboard.pages.costs import since_of
from testyard.dashboard.queries import points as stored
from testyard.dashboard.queries.limits import judged, missed_limits
from testyard.dashboard.queries.points import MetricKey, Point, by_hardware
from testyard.dashboard.sources import Sources
from testyard.slowdowns.model import Subject
from testyard.worker.ids import file_of

_FOUND_SHOWN = 100
_RANKED_SHOWN = 15
_STAGES_CHARTED = 6
_METRICS_CHARTED = 6
_RESULTS_LISTED = 20


class _StageHistory(Struct, frozen=True):
    """A stage that has the test, and what became of it there on one kind of hardware."""

    subject: Subject
    number: int  # of the test on that stage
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


def search(request: PageRequest) -> Page:
    repository, text = request.repository, request.params.q
    with request.database.read() as connection:
        if text:
            found = stored.names_like(connection, repository, text, _FOUND_SHOWN + 1)
            return Page("tests.html", found=found, most=_FOUND_SHOWN)
        costs = costs_since(connection, repository, since_of(request), _RANKED_SHOWN)
    return Page("tests.html", costs=costs)


def places_of(request: PageRequest) -> list[_StageHistory]:
    name, places = request.params.id or "", []
    with request.database.read() as connection:
        stages = stored.stages_of_test(connection, request.repository, name)
    if not stages:
        raise missing(f"test {name or 'without an id'} in any run that has ended")
    span, file = request.span, file_of(name)
    order = {run.id: at for at, run in enumerate(span)}
    with request.database.read() as connection:
        of_file = (
            stored.stages_of_test(connection, request.repository, file) if file != name else {}
        )
        for stage, number in stages.items():
            points = stored.of_test(connection, span, stage, number)
            if points and stage in of_file:
                ran, first = {one.run.id for one in points}, order[points[-1].run.id]
                since = [run for run in span[:first] if run.id not in ran]
                found = stored.of_test(connection, since, stage, of_file[stage])
                points += (structs.replace(p, file=file) for p in found if p.outcome.is_failure)
                points = sorted(points, key=lambda one: order[one.run.id])[: stored.POINTS]
            for hardware, own in by_hardware(points).items():
                subject = Subject(kind="test", stage=stage, hardware=hardware, name=name)
                places.append(_StageHistory(subject, number, own))
    return places


def costs_of_test(request: PageRequest) -> Costs:
    repository, since = request.repository, since_of(request)
    with request.database.read() as connection:
        return costs_since(connection, repository, since, test=request.params.id or "")


def history(request: PageRequest) -> Page:
    params, sources, places = request.params, request.sources, places_of(request)
    own_places = [one for one in places if params.stage in (None, one.subject.stage)]
    keys: dict[MetricKey, None] = {}
    with request.database.read() as connection:
        for place in own_places:
            recent = [one.run.id for one in place.points[:_RESULTS_LISTED]]
            keys |= dict.fromkeys(stored.metrics_in(connection, recent, place.number))
    limited = [one for one in keys if _has_limit(sources, one, own_places)]
    ranked = dict.fromkeys([*limited, *keys])
    chosen = [one for one in ranked if params.metric in (None, one.name)][:_METRICS_CHARTED]
    with request.database.read() as connection:
        measured = {key: stored.of_metric(connection, request.span, key) for key in chosen}
    measured = {key: judged(sources, key, points) for key, points in measured.items()}
    shown = sorted(own_places, key=lambda one: not one.ran)[:_STAGES_CHARTED]
    plotter = Plotter(request, request.repository)
    series = list(_series(shown, measured))
    order = {run.id: at for at, run in enumerate(request.span)}
    latest = [(point, one.subject.stage) for one in own_places for point in one.points]
    full = [one.points[-1].run.id for one in shown if len(one.points) == stored.POINTS]
    return Page(
        "test.html",
        name=params.id,
        places=places,
        costs=costs_of_test(request),
        charts=[(title, one, plotter.plot(one, own, unit)) for title, one, own, unit in series],
        is_abridged=len(shown) < len(own_places),
        metrics=list(dict.fromkeys(key.name for key in ranked)) if len(keys) > len(chosen) else [],
        missed=missed_limits(sources, request.repository, params.id),
        steps=[step for _, subject, _, _ in series for step in plotter.steps_of(subject)],
        latest=sorted(latest, key=lambda one: order[one[0].run.id])[:_RESULTS_LISTED],
        older=min(full, key=order.__getitem__, default=None),
    )


def _has_limit(sources: Sources, key: MetricKey, places: list[_StageHistory]) -> bool:
    latest = (one.points[0].run.id for one in places if one.number == key.number)
    found = (sources.thresholds(run).get(key.stage, {}).get(key.test) for run in latest)
    return any(limit.metric == key.name for one in found if one for limit in one.limits)


def _series(
    places: list[_StageHistory], measured: dict[MetricKey, list[Point]]
) -> Iterator[tuple[str, Subject, list[Point], str]]:
    """Each with its title and its unit."""
    for key, points in measured.items():
        facts = ", ".join(filter(None, (key.unit, key.better and f"{key.better} is better")))
        title = f"{key.name} ({facts})" if facts else key.name
        for hardware, own in by_hardware(points).items():
            yield title, key.subject(hardware), own, key.unit
    yield from (("Duration", one.subject, one.points, "s") for one in places if one.ran)
    for place in (one for one in places if one.peak):
        peaks = [structs.replace(p, value=p.gpu_memory) for p in place.points if p.gpu_memory]
        yield "Peak GPU memory", structs.replace(place.subject, kind="metric"), peaks, "B"
