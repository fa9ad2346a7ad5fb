"""Each test's, fixture's, stage's and metric's values, in the order of a branch's commits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from sqlalchemy import Connection

from testyard.core.model.metrics import Direction, Metric
from testyard.core.model.results import Outcome
from testyard.core.workspace.git import Lineage
from testyard.slowdowns import queries as stored
from testyard.slowdowns.bisection import Question
from testyard.slowdowns.model import Kind, Subject
from testyard.slowdowns.queries import StageRun

RUNS_KEPT = 200  # of each stage
NEGLIGIBLE = 0.1  # seconds


class Series(Struct, frozen=True):
    subject: Subject
    runs: list[StageRun]  # one for each value; most commits may have none
    values: list[float]
    unit: str = "s"
    better: Direction | None = "lower"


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
    return {run: seconds for run, end, seconds in ends if end in stored.TIMED}


def _in_order(
    subject: Subject,
    runs: Sequence[StageRun],
    values: Mapping[int, float],
    unit: str = "s",
    better: Direction | None = "lower",
) -> Series:
    own = [one for one in runs if one.run in values]
    return Series(subject, own, [values[one.run] for one in own], unit, better)
