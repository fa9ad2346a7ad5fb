"""Charts of what was measured on a branch, with its steps and their culprits marked.

Positions are percentages, so that a chart fits any width.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from testyard.core.model.metrics import Limit
from testyard.core.model.results import PASSES, Outcome
from testyard.dashboard.page import PageRequest, quantity, ratio
from testyard.dashboard.queries.points import Point
from testyard.dashboard.queries.results import FAILURES
from testyard.slowdowns.model import Bisection, SeriesChange, Slowdown, SlowdownState, Subject
from testyard.slowdowns.store import latest_bisections, latest_slowdowns

RAN = (*PASSES, *FAILURES, Outcome.XFAILED)
_DURATIONS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600)
_DOTS = {"regressed": "failed", "warned": "warned"}
_ON_THE_LINE = ("passed", "flaky", "warned")
_LABELS = 5
_LATEST_READ = 100


class Dot(Struct, frozen=True):
    slot: int  # its place among the commits
    value: float | None  # None for a result that measured nothing
    state: str
    text: str
    href: str | None
    limit: Limit | None = None


class ChartMark(Struct, frozen=True):
    """Something that happened between two slots."""

    after: int
    until: int
    text: str
    href: str | None = None


class Chart(Struct, frozen=True):
    dots: list[tuple[float, float, Dot]]
    line: str  # these three are in a square of 100
    baseline: str
    limit: str
    levels: list[tuple[float, str]]
    labels: list[tuple[float, str]]
    marks: list[tuple[float, float, ChartMark]]  # with their left edges and widths


def round_step(least: float, unit: str) -> float:
    """The smallest round number of the unit that is at least so large."""
    if unit == "s" and 1 <= least <= _DURATIONS[-1]:
        return next(one for one in _DURATIONS if one >= least)
    if unit == "B":
        return float(2 ** math.ceil(math.log2(least)))
    power = 10.0 ** math.floor(math.log10(least))
    return next(one * power for one in (1, 2, 5, 10, 20) if one * power >= least)


def chart(
    dots: Sequence[Dot], slots: Sequence[str], unit: str, marks: Iterable[ChartMark] = ()
) -> Chart:
    """The scale takes in zero, so that noise does not look like a step.

    Where there is a limit, that says what is noise, and the scale is made to show it.
    """
    limits = {dot.slot: dot.limit for dot in dots if dot.limit and dot.limit.baseline}
    baselines = {slot: one.baseline or 0 for slot, one in limits.items()}
    worst = {slot: one.worst or 0 for slot, one in limits.items()}
    values = [dot.value for dot in dots if dot.value is not None]
    values += [*baselines.values(), *worst.values()] or [0]
    least = max(abs(one) for one in values) / 100 or 1
    step = round_step(max(max(values) / 3 - min(values) / 3, least, 1e-12), unit)
    low = math.floor(min(values) / step)
    high = max(math.ceil(max(values) / step), low + 1)

    def x(slot: int) -> float:
        return round(100 * (slot + 0.5) / len(slots), 2)

    def y(value: float) -> float:
        return round(100 * (high - value / step) / (high - low), 2)

    def levels(by_slot: dict[int, float]) -> str:
        """A path with one level stretch for each run, since each run has its own."""
        width = round(100 / len(slots), 2)
        return "".join(f"M{x(at) - width / 2:.2f} {y(to)}h{width}" for at, to in by_slot.items())

    placed = [(x(dot.slot), 100 if dot.value is None else y(dot.value), dot) for dot in dots]
    joined = [(a, b) for a, b, dot in placed if dot.state in _ON_THE_LINE or dot.limit]
    every = math.ceil(len(slots) / _LABELS)
    return Chart(
        dots=placed,
        line=" ".join(f"{a},{b}" for a, b in joined),
        baseline=levels(baselines),
        limit=levels(worst),
        levels=[(y(n * step), tick(n * step, unit)) for n in range(low, high + 1)],
        labels=[(x(at), slots[at]) for at in range(every // 2, len(slots), every)],
        marks=[(x(one.after), round(x(one.until) - x(one.after), 2), one) for one in marks],
    )


def tick(value: float, unit: str) -> str:
    if unit == "s" and 1 <= value < 60:  # whose usual form has too few digits to tell two apart
        return f"{value:.4g}s"
    return quantity(value, unit if unit in ("s", "B") and value else "")


class Plotter:
    def __init__(
        self, request: PageRequest, repository: str, slowdowns: list[Slowdown] | None = None
    ):
        """Marks the steps of `slowdowns`, by default of the latest on the request's branch."""
        self._request = request
        with request.database.read() as connection:
            self.slowdowns = slowdowns or latest_slowdowns(connection, repository, _LATEST_READ)
            self.bisections = latest_bisections(connection, repository, _LATEST_READ)
        if not slowdowns and self.slowdowns and (commits := request.history.positions):
            self.slowdowns = [one for one in self.slowdowns if one.is_on(commits)]

    @cached_property
    def _steps(self) -> dict[Subject, list[tuple[Slowdown, SeriesChange]]]:
        steps: dict[Subject, list[tuple[Slowdown, SeriesChange]]] = {}
        for slowdown in (one for one in self.slowdowns if one.state is not SlowdownState.DISMISSED):
            for change in slowdown.changes:
                steps.setdefault(change.subject, []).append((slowdown, change))
        return steps

    def steps_of(self, subject: Subject) -> list[tuple[Slowdown, SeriesChange]]:
        return self._steps.get(subject, [])

    def plot(self, subject: Subject, points: Sequence[Point], unit: str) -> Chart:
        """`points` come latest first."""
        points = [one for one in reversed(points) if one.outcome is not Outcome.REUSED]
        dots = [self._dot(slot, point, subject, unit) for slot, point in enumerate(points)]
        runs = [point.run for point in points]
        slots = [run.commit[:7] if run.commit else f"run {run.id}" for run in runs]
        return chart(dots, slots, unit, self._marks(subject, [run.commit for run in runs]))

    def _dot(self, slot: int, point: Point, subject: Subject, unit: str) -> Dot:
        run, judged = point.run, point.comparison
        value = point.value if point.outcome in RAN else None
        state, said = point.outcome.value, point.outcome.replace("_", " ")
        if subject.metric:  # A test's failure is a metric's only if that has missed its limit.
            state = _DOTS.get(judged.state if judged else "", "passed")
            said = f"its test {said}" if point.outcome.is_failure else ""
            state = "unsound" if said and not judged else state
        facts = [f"Run {run.id}", (run.commit or "")[:8] + " with edits" * run.edited]
        facts += [said, "" if value is None else quantity(value, unit)]
        if judged and judged.change is not None:
            facts.append(f"{judged.change:+.1%} against its baseline")
        path, query = f"runs/{run.id}", {}
        if subject.kind in ("test", "metric"):
            path, query = (
                f"{path}/result",
                {"stage": subject.stage, "id": point.file or subject.name},
            )
        text, href = " · ".join(filter(None, facts)), self._request.link(path, **query)
        return Dot(slot, value, state, text, href, judged.limit if judged else None)

    def _marks(self, subject: Subject, commits: list[str | None]) -> Iterator[ChartMark]:
        last = {commit: slot for slot, commit in enumerate(commits)}
        for slowdown, change in self.steps_of(subject):
            if change.good in last and change.bad in last:
                text = ratio(change.before, change.after) or "step"
                if culprit := culprit_of(slowdown, self.bisections):
                    text += f", by {culprit[:8]}"
                after, until = sorted((last[change.good], commits.index(change.bad)))
                yield ChartMark(after, until, text, self._request.link(f"slowdowns/{slowdown.id}"))
        for one in self.bisections:
            asked, culprit = one.question, one.answer.commit if one.answer else None
            is_ours = one.slowdown is None and asked.subject == subject
            if is_ours and culprit and asked.good in last and asked.bad in last:
                until = commits.index(culprit if culprit in last else asked.bad)
                after = until - 1 if culprit in last else last[asked.good]
                href = self._request.link(f"bisections/{one.id}")
                yield ChartMark(max(0, min(after, until)), until, f"culprit {culprit[:8]}", href)


def culprit_of(slowdown: Slowdown, bisections: Sequence[Bisection]) -> str | None:
    answers = (one.answer for one in bisections if one.slowdown == slowdown.id and one.answer)
    return next((answer.commit for answer in answers if answer.conclusion == "culprit"), None)
