"""Series of what runs measured, in the order of a branch's commits, and their steps for the worse.

There is one series for each test, fixture, stage and metric. They are read through `queries`, and
`detection` groups their steps into slowdowns.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from msgspec import Struct
from sqlalchemy import Connection

from testyard.core.model.metrics import Direction, Metric
from testyard.core.model.results import Outcome
from testyard.core.workspace.git import Lineage
from testyard.slowdowns import queries as stored
from testyard.slowdowns.model import Kind, Question, SeriesChange, Subject, Threat
from testyard.slowdowns.queries import StageRun, times_run
from testyard.slowdowns.statistics.steps import ChangePoint, jump

RUNS_KEPT = 200  # of each stage
NEGLIGIBLE = 0.1  # seconds
NOTICEABLE = 1  # seconds; less is not worth a word if it rests on one sample
_BESIDE = 3  # runs on each side of a step that speak for it
_BACK = 0.06  # a level this near the old one has recovered
_WEEK = 7 * 86400


class Series(Struct, frozen=True):
    subject: Subject
    runs: list[StageRun]  # one for each value; most commits may have none
    values: list[float]
    unit: str = "s"
    better: Direction | None = "lower"


class DetectedChange(Struct, frozen=True):
    """A change, with the runs just before and just after it."""

    change: SeriesChange
    before: Sequence[StageRun]
    after: Sequence[StageRun]


def along(lineage: Lineage, found: Sequence[StageRun]) -> dict[tuple[str, str], list[StageRun]]:
    """By stage and hardware. The runs of one commit stay in the order in which they ran."""
    groups = defaultdict(list)
    for one in found:
        if one.commit in lineage.positions:
            groups[one.stage, one.hardware].append(one)
    return {
        key: sorted(group, key=lambda one: lineage.positions[one.commit])
        for key, group in groups.items()
    }


def series_of(
    connection: Connection, repository: str, runs: Sequence[StageRun]
) -> Iterator[Series]:
    """`runs` are those of one stage on one kind of hardware, in order."""
    stage, hardware, ids = runs[0].stage, runs[0].hardware, [one.run for one in runs]
    values: dict[tuple[Kind, str], dict[int, float]] = defaultdict(dict)
    whole = [one for one in runs if one.is_whole]
    values["stage", ""] = {one.run: one.seconds for one in whole if not one.is_imported}
    # A report leaves out the start of its job, so one series of both would rise where they meet.
    if imported := {one.run: one.seconds for one in whole if one.is_imported}:
        subject = Subject(kind="stage", stage=stage, hardware=hardware, is_imported=True)
        yield _in_order(subject, runs, imported)
    for test, run, seconds in stored.durations(connection, repository, stage, ids, NEGLIGIBLE):
        values["test", test][run] = seconds
    for fixture, run, seconds in stored.fixtures(connection, stage, ids):
        values["fixture", fixture][run] = seconds
    if ("test", stage) in values:  # a command, which is its stage's one test
        del values["stage", ""]
    for (kind, name), by_run in values.items():
        if max(by_run.values(), default=0) < NEGLIGIBLE:
            continue
        subject = Subject(kind=kind, stage=stage, hardware=hardware, name=name)
        yield _in_order(subject, runs, by_run)
    metrics: dict[tuple[str, str], dict[int, Metric]] = defaultdict(dict)
    for test, run, metric in stored.measured(connection, repository, stage, ids):
        metrics[test, metric.name][run] = metric
    for (test, name), measured in metrics.items():
        latest = next(measured[run] for run in reversed(ids) if run in measured)
        same = {run: one.value for run, one in measured.items() if one.unit == latest.unit}
        subject = Subject(kind="metric", stage=stage, hardware=hardware, name=test, metric=name)
        yield _in_order(subject, runs, same, latest.unit, latest.better)


def values_of(
    connection: Connection, repository: str, question: Question, ids: Sequence[int]
) -> dict[int, float]:
    """By run: what a sample for the question would have said."""
    stage = question.stage
    if question.metric:
        found = stored.measured(connection, repository, stage, ids)
        wanted = (question.test, question.metric)
        return {run: metric.value for test, run, metric in found if (test, metric.name) == wanted}
    if question.fixture:
        values: dict[int, float] = defaultdict(float)
        for key, run, seconds in stored.fixtures(connection, stage, ids):
            if question.fixture in (key, key.partition("@")[0]):
                values[run] += seconds
        return values
    ends = list(stored.outcomes(connection, repository, stage, ids, question.test))
    if question.symptom == "failure":
        told = ((run, end) for run, end, _ in ends if end.is_failure or end in stored.TIMED)
        return {run: float(end is not Outcome.PASSED) for run, end in told}
    return {run: took for run, end, took in ends if end in stored.TIMED and took is not None}


def _in_order(
    subject: Subject,
    runs: Sequence[StageRun],
    values: Mapping[int, float],
    unit: str = "s",
    better: Direction | None = "lower",
) -> Series:
    own = [one for one in runs if one.run in values]
    return Series(subject, own, [values[one.run] for one in own], unit, better)


def worsenings(series: Series, steps: Sequence[ChangePoint]) -> Iterator[tuple[ChangePoint, bool]]:
    """Each with whether it is certain. The last may be a jump, which is too new to be."""
    kind = series.subject.kind
    least = {"metric": 0, "stage": NOTICEABLE}.get(kind, NEGLIGIBLE)
    yield from ((step, True) for step in steps if _is_worse(series, step, least))
    start = steps[-1].index if steps else 0
    # A stage's one slow run is mostly a slow image pull, and no single test could repeat it.
    if kind != "stage" and (last := jump(series.values[start:])):
        step = ChangePoint(start + last.index, last.before, last.after)
        if _is_worse(series, step, least and NOTICEABLE):
            yield step, False


def _is_worse(series: Series, step: ChangePoint, least: float) -> bool:
    rise = step.after - step.before
    return {"lower": rise, "higher": -rise, None: abs(rise)}[series.better] > least


def has_recovered(
    change: SeriesChange, later: Sequence[float], levels: Sequence[float] = ()
) -> bool:
    """`later` holds the values since the step, and `levels` those of the steps after it."""
    step = change.after - change.before
    margin = min(abs(step) / 2, max(_BACK * abs(change.before), abs(step) / 20))

    def is_back(value: float) -> bool:
        return (value - change.before) * (1 if step > 0 else -1) <= margin

    tail = later[-_BESIDE:]
    return any(map(is_back, levels)) or (len(tail) == _BESIDE and all(map(is_back, tail)))


def detected_change(
    connection: Connection, repository: str, series: Series, step: ChangePoint, is_certain: bool
) -> DetectedChange:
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
    change = SeriesChange(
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
    return DetectedChange(change, before, after)
