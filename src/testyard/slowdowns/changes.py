"""One series' steps for the worse: what they cost, and whether they have passed."""

from collections.abc import Iterator, Sequence
from statistics import median

from msgspec import Struct
from sqlalchemy import Connection

from testyard.slowdowns.model import Change, Threat
from testyard.slowdowns.queries import StageRun, times_run
from testyard.slowdowns.series import NEGLIGIBLE, Series
from testyard.slowdowns.statistics.steps import Step, jump

NOTICEABLE = 1  # seconds; less is not worth a word if it rests on one sample
_BESIDE = 3  # runs on each side of a step that speak for it
_BACK = 0.06  # a level this near the old one has recovered
_WEEK = 7 * 86400


class Sighting(Struct, frozen=True):
    """A change, with the runs just before and just after it."""

    change: Change
    before: Sequence[StageRun]
    after: Sequence[StageRun]


def worsenings(series: Series, steps: Sequence[Step]) -> Iterator[tuple[Step, bool]]:
    """Each with whether it is certain. The last may be a jump, which is too new to be."""
    kind = series.subject.kind
    least = {"metric": 0, "stage": NOTICEABLE}.get(kind, NEGLIGIBLE)
    yield from ((step, True) for step in steps if _is_worse(series, step, least))
    start = steps[-1].index if steps else 0
    # A stage's one slow run is mostly a slow image pull, and no single test could repeat it.
    if kind != "stage" and (last := jump(series.values[start:])):
        step = Step(start + last.index, last.before, last.after)
        if _is_worse(series, step, least and NOTICEABLE):
            yield step, False


def _is_worse(series: Series, step: Step, least: float) -> bool:
    rise = step.after - step.before
    return {"lower": rise, "higher": -rise, None: abs(rise)}[series.better] > least


def has_recovered(change: Change, later: Sequence[float], levels: Sequence[float] = ()) -> bool:
    """`later` holds the values since the step, and `levels` those of the steps after it."""
    step = change.after - change.before
    margin = min(abs(step) / 2, max(_BACK * abs(change.before), abs(step) / 20))

    def is_back(value: float) -> bool:
        return (value - change.before) * (1 if step > 0 else -1) <= margin

    tail = later[-_BESIDE:]
    return any(map(is_back, levels)) or (len(tail) == _BESIDE and all(map(is_back, tail)))


def sighting(
    connection: Connection, repository: str, series: Series, step: Step, is_certain: bool
) -> Sighting:
    subject, at = series.subject, step.index
    before, after = series.runs[max(at - _BESIDE, 0) : at], series.runs[at : at + _BESIDE]
    hours, threat, latest = 0.0, None, series.runs[-1]
    if subject.kind != "metric":
        test = subject.name if subject.kind == "test" else None
        times, span = times_run(connection, repository, subject.stage, 4 * _WEEK, test)
        # A history shorter than a week is not stretched to one.
        weekly = times / max(span / _WEEK, 1)
        hours = (step.after - step.before) * max(latest.gpus, 1) * weekly / 3600
        if latest.budget:
            used = (median(one.longest for one in side) for side in (before, after))
            threat = Threat("budget", latest.budget, *used)
    change = Change(
        subject=subject,
        good=before[-1].commit,
        bad=after[0].commit,
        before=step.before,
        after=step.after,
        unit=series.unit,
        better=series.better,
        hours_a_week=hours,
        gpus=latest.gpus,
        threat=threat,
        is_certain=is_certain,
    )
    return Sighting(change, before, after)
