"""One result for each test, however often a build's reports name it."""

import contextlib
from collections.abc import Iterable

from msgspec import structs

from testyard.core.model.metrics import Metric
from testyard.core.model.results import PASSES, Outcome, Result
from testyard.importers.junit.names import Namer, plain_name
from testyard.importers.junit.reader import Case, Mark, Suite
from testyard.worker.events import Measured
from testyard.worker.metrics import metrics_of

_OWN_PROPERTIES = {"id", "outcome", "attempts"}  # which `--junit` writes
_NOT_TRIED = (Outcome.NOT_RUN, Outcome.REUSED, Outcome.WAIVED, Outcome.UNFIT)


def results_of(suites: Iterable[Suite], stage: str, namer: Namer) -> list[Result]:
    """A test that a later suite has again was retried, as when a CI runs a shard once more."""
    results: dict[str, Result] = {}
    for suite in sorted(suites, key=lambda one: one.began or 0):
        for test, result in _of_suite(suite, stage, namer).items():
            results[test] = _retried(results[test], result) if test in results else result
    return list(results.values())


def _of_suite(suite: Suite, stage: str, namer: Namer) -> dict[str, Result]:
    results: dict[str, Result] = {}
    for case in suite.cases:
        is_ours = case.properties.keys() >= _OWN_PROPERTIES
        node = case.properties["id"] if is_ours else namer.node_id(case)
        result = _result(case, node or plain_name(case), stage, is_ours)
        if before := results.get(result.id):
            if node and before.outcome in PASSES:
                # pytest-rerunfailures leaves a case that looks like a pass for each failed try.
                result = _retried(structs.replace(before, outcome=Outcome.FAILED), result)
            else:
                result = _joined(before, result)
        results[result.id] = result
    return results


def _result(case: Case, test: str, stage: str, is_ours: bool) -> Result:
    others = [mark for mark in case.marks if mark.is_other_try]
    outcome, told = _ending(case, others)
    attempts, properties = (outcome not in _NOT_TRIED) + len(others), case.properties
    if is_ours:
        with contextlib.suppress(ValueError):
            outcome, attempts = Outcome(properties["outcome"]), int(properties["attempts"][:6])
        properties = {key: properties[key] for key in properties.keys() - _OWN_PROPERTIES}
    return Result(
        id=test,
        stage=stage,
        outcome=outcome,
        seconds=case.seconds,
        attempts=attempts,
        reason=" ".join((told.message or told.kind).split())[:1000] if told else "",
        detail=told.text.strip() if told and told.tag != "skipped" else "",
        metrics=_metrics(test, properties) if properties else (),
        retried=sum(mark.seconds for mark in others),
    )


def _ending(case: Case, others: list[Mark]) -> tuple[Outcome, Mark | None]:
    failure = next((mark for mark in case.marks if mark.tag in ("failure", "error")), None)
    if failure or case.status == "fail":
        return Outcome.FAILED, failure
    if skip := next((mark for mark in case.marks if mark.tag == "skipped"), None):
        # CTest reports a missing program or a failed fixture as a skip too.
        if case.status == "notrun" and not skip.message.startswith("SKIP_"):
            return Outcome.NOT_RUN, skip
        return Outcome.XFAILED if skip.kind == "pytest.xfail" else Outcome.SKIPPED, skip
    if case.status in ("notrun", "disabled"):
        return Outcome.SKIPPED, Mark("skipped", "", "disabled", 0)
    return (Outcome.FLAKY, others[0]) if others else (Outcome.PASSED, None)


def _metrics(test: str, properties: dict[str, str]) -> tuple[Metric, ...]:
    numbers = []
    for name, text in properties.items():
        with contextlib.suppress(ValueError):
            numbers.append((name, float(text)))
    measured = {one.name: one for one in metrics_of(test, numbers) if isinstance(one, Measured)}
    return tuple(Metric(one.name, one.value, one.unit, one.better) for one in measured.values())


def _retried(first: Result, second: Result) -> Result:
    """Only a pass lifts a failure."""
    last, other = second, first
    if second.outcome not in PASSES and not second.outcome.is_failure and first.attempts:
        last, other = first, second
    if last.outcome is Outcome.PASSED and (other.outcome.is_failure or other.outcome == "flaky"):
        last = structs.replace(
            last, outcome=Outcome.FLAKY, reason=other.reason, detail=other.detail
        )
    retried = first.retried + second.retried + other.seconds
    return structs.replace(last, attempts=first.attempts + second.attempts, retried=retried)


def _joined(first: Result, second: Result) -> Result:
    """Parts of one try: a failure and then its teardown's, or cases that share a name."""
    worse = min(first, second, key=lambda r: (not r.outcome.is_failure, r.outcome not in PASSES))
    return structs.replace(worse, seconds=first.seconds + second.seconds)
