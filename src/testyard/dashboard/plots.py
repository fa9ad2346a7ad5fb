"""Charts of what was measured on a branch, with its steps and their culprits marked."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from testyard.core.model.results import Outcome
from testyard.dashboard.charts import Chart, Dot, Mark, chart
from testyard.dashboard.queries.findings import latest_bisections, latest_slowdowns
from testyard.dashboard.queries.points import Point
from testyard.dashboard.rendering import quantity, ratio
from testyard.dashboard.visit import Visit
from testyard.slowdowns.bisection import Bisection
from testyard.slowdowns.model import Change, Slowdown, State, Subject

RAN = (Outcome.PASSED, Outcome.FLAKY, Outcome.FAILED, Outcome.CRASHED, Outcome.TIMED_OUT)
_FINDINGS_READ = 100


class Plotter:
    def __init__(self, visit: Visit, repository: str, slowdowns: list[Slowdown] | None = None):
        """Marks the steps of `slowdowns`, by default those of the latest."""
        self._visit = visit
        self._repository = repository
        with visit.board.database.read() as connection:
            self.slowdowns = slowdowns or latest_slowdowns(connection, repository, _FINDINGS_READ)
            self.bisections = latest_bisections(connection, repository, _FINDINGS_READ)

    @cached_property
    def _steps(self) -> dict[Subject, list[tuple[Slowdown, Change]]]:
        steps: dict[Subject, list[tuple[Slowdown, Change]]] = {}
        for slowdown in (one for one in self.slowdowns if one.state is not State.DISMISSED):
            for change in slowdown.changes:
                steps.setdefault(change.subject, []).append((slowdown, change))
        return steps

    def steps_of(self, subject: Subject) -> list[tuple[Slowdown, Change]]:
        return self._steps.get(subject, [])

    def in_order(self, points: Sequence[Point]) -> list[Point]:
        """Of their commits, oldest first, so that an old one that is run again keeps its place."""
        commits = self._visit.board.clone(self._repository).commits(one.commit for one in points)

        def moment(point: Point) -> tuple[float, int]:
            return commits[
                point.commit
            ].time if point.commit in commits else point.created, point.run

        return sorted(points, key=moment)

    def plot(self, subject: Subject, points: Sequence[Point], unit: str) -> Chart:
        points = self.in_order([one for one in points if one.outcome is not Outcome.REUSED])
        dots = [self._dot(slot, point, subject, unit) for slot, point in enumerate(points)]
        slots = [point.commit[:7] if point.commit else f"run {point.run}" for point in points]
        return chart(dots, slots, unit, self._marks(subject, [one.commit for one in points]))

    def _dot(self, slot: int, point: Point, subject: Subject, unit: str) -> Dot:
        value = point.value if point.outcome in RAN else None
        facts = [f"Run {point.run}", (point.commit or "")[:8] + " with edits" * point.is_edited]
        facts += [point.outcome.replace("_", " "), "" if value is None else quantity(value, unit)]
        path, query = f"runs/{point.run}", {}
        if subject.kind in ("test", "metric"):
            path, query = f"{path}/result", {"stage": subject.stage, "id": subject.name}
        text = " · ".join(filter(None, facts))
        return Dot(slot, value, point.outcome, text, self._visit.link(path, **query))

    def _marks(self, subject: Subject, commits: list[str | None]) -> Iterator[Mark]:
        last = {commit: slot for slot, commit in enumerate(commits)}
        for slowdown, change in self.steps_of(subject):
            if change.good in last and change.bad in last:
                text = ratio(change.before, change.after) or "step"
                if culprit := culprit_of(slowdown, self.bisections):
                    text += f", by {culprit[:8]}"
                after, until = sorted((last[change.good], commits.index(change.bad)))
                yield Mark(after, until, text, self._visit.link(f"slowdowns/{slowdown.id}"))
        for one in self.bisections:
            asked, culprit = one.question, one.answer.commit if one.answer else None
            is_ours = one.slowdown is None and asked.subject == subject
            if is_ours and culprit and asked.good in last and asked.bad in last:
                until = commits.index(culprit if culprit in last else asked.bad)
                after = until - 1 if culprit in last else last[asked.good]
                href = self._visit.link(f"bisections/{one.id}")
                yield Mark(max(0, min(after, until)), until, f"culprit {culprit[:8]}", href)


def culprit_of(slowdown: Slowdown, bisections: Sequence[Bisection]) -> str | None:
    answers = (one.answer for one in bisections if one.slowdown == slowdown.id and one.answer)
    return next((answer.commit for answer in answers if answer.conclusion == "culprit"), None)
