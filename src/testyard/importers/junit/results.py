"""One result for each test, however often the reports name it."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from testyard.core.model.metrics import Metric
from testyard.core.model.results import PASSES, Outcome, Result
from testyard.importers.junit.naming import OWN_PROPERTIES, Session, is_own
from testyard.importers.junit.reader import Ending, JunitCase, JunitSuite
from testyard.worker.events import Measured
from testyard.worker.metrics import metrics_of

_NOT_TRIED = (Outcome.NOT_RUN, Outcome.REUSED, Outcome.WAIVED, Outcome.UNFIT)
_SKIPPED = ("skip", "skipped", "ignored", "pending", "disabled")


def results_of(sessions: Iterable[Session], stage: str) -> list[Result]:
    """A session is a retry if it ran only tests that had not passed, after they had ended.

    Any other that has a test again may be another job of a matrix, and lifts no failure.
    """
    results: dict[str, Result] = {}
    # For a test that a retry can lift: when its last session ended, and its class and suites there.
    open_since: dict[str, tuple[float, tuple[str, ...]]] = {}
    for session in sorted(sessions, key=_began):
        own = _of_session(session, stage)
        spelled = {test: (case.classname, *case.place.suites) for test, case, _ in session.cases}
        began, ended = _began(session), _ended(session)
        is_retry = all(
            test in open_since
            and open_since[test][0] < began
            and open_since[test][1] == spelled[test]
            for test, result in own.items()
            if result.outcome in PASSES or result.outcome.is_failure
        )
        for test, result in own.items():
            before = results.get(test)
            retries = is_retry and (result.outcome in PASSES or result.outcome.is_failure)
            if before:
                result = (_retried if retries else _repeated)(before, result)
            results[test] = result
            if _is_red(result.outcome) and (retries or not before):
                open_since[test] = ended, spelled[test]
            else:
                open_since.pop(test, None)
    return list(results.values())


def seconds_of(suite: JunitSuite) -> float:
    """Tests that ran side by side add up to more than their suite. CTest rounds a suite's down."""
    cases = sum(case.seconds for case in suite.cases)
    return cases if not suite.seconds or 0 < cases - suite.seconds < 1 else suite.seconds


def _began(session: Session) -> float:
    return min((suite.began for suite in session.suites if suite.began), default=0)


def _ended(session: Session) -> float:
    """Up to a second early, since timestamps are often cut to whole ones, but after it began."""
    timed = [(suite.began, seconds_of(suite)) for suite in session.suites if suite.began]
    return max((began + max(0, seconds - 1) for began, seconds in timed), default=math.inf)


def _of_session(session: Session, stage: str) -> dict[str, Result]:
    by_suite: dict[tuple[str, int], Result] = {}
    is_repeated = _ran_each_again(session)
    for test, case, _ in session.cases:
        result = _result(case, test, stage)
        if before := by_suite.get((test, case.suite)):
            if is_repeated:
                result = _repeated(before, result)
            elif before.outcome in PASSES:
                # pytest-rerunfailures leaves a case that looks like a pass for each failed try.
                result = _retried(structs.replace(before, outcome=Outcome.FAILED), result)
            else:
                result = _joined(before, result)
        by_suite[test, case.suite] = result
    results: dict[str, Result] = {}
    for one in by_suite.values():
        results[one.id] = _repeated(results[one.id], one) if one.id in results else one
    return results


def _ran_each_again(session: Session) -> bool:
    """As under xdist's `--dist each`. pytest counts these cases, but no try that it reruns."""
    times = Counter(one.id for one in session.cases)
    is_counted = all(suite.counted == str(len(suite.cases)) for suite in session.suites)
    return is_counted and len(times) > 1 and min(times.values()) > 1


def _result(case: JunitCase, test: str, stage: str) -> Result:
    others = [mark for mark in case.marks if mark.is_other_try]
    outcome, told = _ending(case, others)
    attempts, properties = (outcome not in _NOT_TRIED) + len(others), case.properties
    if is_own(case):
        with contextlib.suppress(ValueError):
            said, tries = Outcome(properties["outcome"]), int(properties["attempts"][:6])
            if _is_red(said) or not case.has_failed:
                outcome, attempts = said, tries
        properties = {key: properties[key] for key in properties.keys() - OWN_PROPERTIES}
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


def _ending(case: JunitCase, others: list[Ending]) -> tuple[Outcome, Ending | None]:
    if case.has_failed:
        # Node's runner lets a test fail that is marked as still to do.
        if todo := next((m for m in case.marks if (m.tag, m.kind) == ("skipped", "todo")), None):
            return Outcome.XFAILED, todo
        return Outcome.FAILED, next((mark for mark in case.marks if mark.is_failure), None)
    if skip := next((mark for mark in case.marks if mark.tag == "skipped"), None):
        # CTest reports a missing program or a failed fixture as a skip too.
        if case.status == "notrun" and not skip.message.startswith("SKIP_"):
            return Outcome.NOT_RUN, skip
        return Outcome.XFAILED if skip.kind == "pytest.xfail" else Outcome.SKIPPED, skip
    if case.status in ("notrun", "disabled"):
        return Outcome.SKIPPED, Ending("skipped", "", "disabled", 0)
    if case.status.lower() in _SKIPPED or case.result.lower() in _SKIPPED:
        return Outcome.SKIPPED, None
    return (Outcome.FLAKY, others[0]) if others else (Outcome.PASSED, None)


def _metrics(test: str, properties: dict[str, str]) -> tuple[Metric, ...]:
    numbers = []
    for name, text in properties.items():
        with contextlib.suppress(ValueError):
            numbers.append((name, float(text)))
    measured = {one.name: one for one in metrics_of(test, numbers) if isinstance(one, Measured)}
    return tuple(Metric(one.name, one.value, one.unit, one.better) for one in measured.values())


def _is_red(outcome: Outcome) -> bool:
    return outcome.is_failure or outcome is Outcome.NOT_RUN


def _badness(result: Result) -> tuple[bool, ...]:
    outcome = result.outcome
    return outcome.is_failure, _is_red(outcome), outcome is Outcome.FLAKY, outcome in PASSES


def _retried(first: Result, second: Result) -> Result:
    """Only a pass lifts a failure."""
    last, other = second, first
    if second.outcome not in PASSES and not second.outcome.is_failure and first.attempts:
        last, other = first, second
    if last.outcome is Outcome.PASSED and (other.outcome.is_failure or other.outcome == "flaky"):
        last = structs.replace(
            last, outcome=Outcome.FLAKY, reason=other.reason, detail=other.detail
        )
    return _with_tries_of(last, other)


def _repeated(first: Result, second: Result) -> Result:
    """Each may have run in another environment, so the worse stands."""
    better, worse = sorted((first, second), key=_badness)
    return _with_tries_of(worse, better)


def _with_tries_of(kept: Result, other: Result) -> Result:
    retried = kept.retried + other.retried + other.seconds
    return structs.replace(kept, attempts=kept.attempts + other.attempts, retried=retried)


def _joined(first: Result, second: Result) -> Result:
    """Parts of one try, such as a failure and then its teardown's."""
    worse = max(first, second, key=_badness)
    return structs.replace(worse, seconds=first.seconds + second.seconds)
