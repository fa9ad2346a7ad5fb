"""The slowdowns, and the evidence of each bisection."""

from statistics import median

from sqlalchemy import Connection

from testyard.bot.store import incidents
from testyard.core.model.run import Purpose
from testyard.core.store.branches import Branch
from testyard.dashboard.charts import RAN, Chart, ChartMark, Dot, Plotter, chart, culprit_of
from testyard.dashboard.page import Page, PageRequest, missing, quantity
from testyard.dashboard.queries import points
from testyard.dashboard.queries.points import MetricKey, Point
from testyard.slowdowns import store
from testyard.slowdowns.model import Bisection, Sample, SeriesChange, Slowdown
from testyard.slowdowns.report import advice, evidence_sides
from testyard.slowdowns.store import latest_bisections, latest_slowdowns

_MOST_OPEN = 100
_CLOSED_A_PAGE = 20
_BISECTIONS_SHOWN = 20
_CHANGES_CHARTED = 4


def _branch_of(request: PageRequest, found: Slowdown) -> Branch:
    return request.sources.branch(
        found.repository, None if found.branch == "HEAD" else found.branch
    )


def standing(request: PageRequest, found: list[Slowdown]) -> list[Slowdown]:
    """Those whose commits are still on their own branch or the main one, as far as git can tell."""
    of_each = {one.branch: one for one in found}
    commits = {name: _branch_of(request, one).positions for name, one in of_each.items()}

    def stands(one: Slowdown) -> bool:
        if one.is_on(commits[one.branch]) or one.is_on(main := request.history.positions):
            return True
        return not (commits[one.branch] or main)

    return list(filter(stands, found))


def listing(request: PageRequest) -> Page:
    repository, before = request.repository, request.params.before
    with request.database.read() as connection:
        unsolved = latest_slowdowns(connection, repository, _MOST_OPEN, is_open=True)
        closed = latest_slowdowns(
            connection, repository, _CLOSED_A_PAGE + 1, is_open=False, before=before
        )
        searches = latest_bisections(connection, repository, _MOST_OPEN)
    return Page(
        "slowdowns.html",
        unsolved=sorted(standing(request, unsolved), key=lambda one: -one.hours_a_week),
        closed=closed[:_CLOSED_A_PAGE],
        older=closed[-2].id if len(closed) > _CLOSED_A_PAGE else None,
        culprits={one.id: culprit_of(one, searches) for one in (*unsolved, *closed)},
        bisections=searches[:_BISECTIONS_SHOWN],
    )


def slowdown(request: PageRequest) -> Page:
    number = request.params.number
    with request.database.read() as connection:
        if not (found := next(iter(store.find_slowdowns(connection, id=number)), None)):
            raise missing(f"slowdown {number}")
        searches = store.find_bisections(connection, slowdown=number)
    branch, culprit = _branch_of(request, found), culprit_of(found, searches)
    with request.database.read() as connection:
        charted = found.changes[:_CHANGES_CHARTED]
        series = [(one, _around(connection, branch, found, one)) for one in charted]
    plotter = Plotter(request, found.repository, [found])
    plotter.bisections = searches
    return Page(
        "slowdown.html",
        slowdown=found,
        culprit=culprit,
        is_gone=bool(branch.positions) and not found.is_on(branch.positions),
        bisections=searches,
        advice=advice(found, any(one.is_certain for one in found.changes)),
        charts=[(one, plotter.plot(one.subject, own, one.unit)) for one, own in series if own],
        commits=request.sources.clone(found.repository).commits([found.good, found.bad, culprit]),
    )


def _around(
    connection: Connection, branch: Branch, found: Slowdown, change: SeriesChange
) -> list[Point]:
    """The points on both sides of the step, however long ago it was."""
    subject, stage = change.subject, change.subject.stage
    span = [one for one in branch.runs if not one.edited and one.purpose != Purpose.BISECTION]
    step = max((at for at, one in enumerate(span) if one.commit == change.bad), default=0)
    span = span[max(0, step - points.POINTS // 2) :]
    if subject.kind == "stage":
        own = points.of_stage(connection, span, stage, subject.is_imported)
    elif subject.kind == "fixture":
        own = points.of_fixture(connection, span, stage, subject.name)
    elif not (test := points.stages_of_test(connection, found.repository, subject.name).get(stage)):
        own = []
    elif subject.kind == "test":
        own = points.of_test(connection, span, stage, test)
    else:
        key = MetricKey(subject.name, stage, test, subject.metric, change.unit, change.better)
        own = points.of_metric(connection, span, key)
    return [one for one in own if one.outcome in RAN and one.hardware == subject.hardware]


def stored_bisection(request: PageRequest) -> Bisection:
    with request.database.read() as connection:
        if not (found := store.find_bisections(connection, id=request.params.number)):
            raise missing(f"bisection {request.params.number}")
    return found[0]


def bisection(request: PageRequest) -> Page:
    found = stored_bisection(request)
    left = found.answer.left if found.answer else ()
    hashes = {*left[:20], *(one.commit for one in found.samples)}
    sides: dict[tuple[str, str], list[float]] = {}
    for one in found.samples:
        if one.suspect and one.value is not None:
            sides.setdefault((one.suspect, one.role), []).append(one.value)
    with request.database.read() as connection:
        incident = incidents.of_bisection(connection, found.id)
    return Page(
        "bisection.html",
        incident=incident,
        evidence=evidence_sides(found) if found.question.breakage and found.answer else {},
        bisection=found,
        chart=_search_chart(request, found),
        sides=[(*key, own, median(own)) for key, own in sorted(sides.items())],
        commits=request.sources.clone(found.repository).commits(hashes),
    )


def _search_chart(request: PageRequest, found: Bisection) -> Chart | None:
    slots = {commit: slot for slot, commit in enumerate(found.commits)}
    is_failure = found.question.symptom == "failure"
    unit = "" if is_failure else found.question.unit

    def dot(sample: Sample, value: float) -> Dot:
        state = "failed" if is_failure and value else "passed"
        text = f"{sample.commit[:8]} · {state if is_failure else quantity(value, unit)}"
        href = request.link(f"runs/{sample.run}") if sample.run else None
        return Dot(slots[sample.commit], value, state, text, href)

    searched = [one for one in found.samples if one.commit in slots and one.is_of(one.commit)]
    dots = [dot(one, one.value) for one in searched if one.value is not None and not one.is_absent]
    at = slots.get(found.answer.commit or "") if found.answer else None
    role = "later of the pair" if found.answer and found.answer.partner else "culprit"
    marks = [ChartMark(at - 1, at, f"{role} {found.commits[at][:8]}")] if at else []
    labels = [commit[:7] for commit in found.commits]
    dots.sort(key=lambda one: one.slot)
    return chart(dots, labels, unit, marks) if dots and len(labels) > 2 else None
