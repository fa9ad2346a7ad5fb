"""Labels failures, and groups those with one cause. No label changes a verdict."""

import hashlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

from msgspec import Struct
from sqlalchemy import Connection

from testyard.bot.gate import PASSED_OR_REUSED
from testyard.bot.store import baselines
from testyard.bot.store.baselines import Precedent
from testyard.core.model.results import Outcome, Result, outside_cause
from testyard.core.report.text import excerpt_of, read_span
from testyard.core.store.results import decode_details

_MOST_LABELLED = 300  # more than a comment can show
_SEARCHED = 32_768
_VARYING = re.compile(r"0x[0-9a-f]+|\d+\.\d+|\d{3,}|/tmp/\S+")


class LabelledFailure(Struct, frozen=True):
    result: Result
    label: str
    is_new: bool | None  # None if no earlier run tells


class FailureGroup(Struct, frozen=True):
    cause: str
    excerpt: str
    failures: list[LabelledFailure]  # as many as were labelled
    size: int
    first: Result


def triage(
    connection: Connection,
    runs: list[int],
    results: Iterable[Result],
    has_base: bool = True,
    most: int = _MOST_LABELLED,
) -> list[FailureGroup]:
    """Every cause, the largest first. `runs` are the `earlier_runs`.

    The `most` labels are dealt out in turn, so that no large group crowds a small one out.
    """
    signature = cache(_signature)  # Many failures of a large run have the same words.
    by_cause = defaultdict(list)
    for result in (one for one in results if one.outcome.is_failure):
        excerpt = excerpt_of(result)
        by_cause[signature(result.reason, excerpt, _place_of(result, excerpt))].append(result)
    groups = sorted(by_cause.values(), key=len, reverse=True)
    turns = (at for turn in range(most) for at, own in enumerate(groups) if turn < len(own))
    shares = Counter(itertools.islice(turns, most))

    def labelled(result: Result) -> LabelledFailure:
        if outside_cause(result.reason, excerpt_of(result)):
            return LabelledFailure(result, "infrastructure", False)
        precedents = baselines.precedents(connection, runs, result.stage, result.id)
        return LabelledFailure(result, *_label(precedents, runs, has_base))

    def group(at: int, own: list[Result]) -> FailureGroup:
        excerpt = excerpt_of(first := own[0])
        cause = outside_cause(first.reason, excerpt) or first.reason
        return FailureGroup(cause, excerpt, list(map(labelled, own[: shares[at]])), len(own), first)

    return list(itertools.starmap(group, enumerate(groups)))


def mentions_outage(result: Result) -> bool:
    """As in the log of a server that the test started. It is no proof, as it may be handled."""
    span = result.leading_output
    return bool(span and any(map(outside_cause, read_span(span, _SEARCHED).splitlines())))


def signature_of(result: Result, excerpt: str) -> str:
    """Of the same words from the same place. A command that says nothing shares no cause."""
    return _signature(result.reason, excerpt, _place_of(result, excerpt))


def _place_of(result: Result, excerpt: str) -> object:
    return excerpt.strip().rpartition("\n")[2] or (result.stage, result.id)


def _signature(reason: str, excerpt: str, place: object) -> str:
    words = outside_cause(reason, excerpt) or (_VARYING.sub("#", reason), place)
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]


def _label(precedents: list[Precedent], runs: list[int], has_base: bool) -> tuple[str, bool | None]:
    telling = [one for one in precedents if _is_telling(one)]
    passed_on = {one.commit for one in telling if one.outcome in PASSED_OR_REUSED}
    failed_on = {one.commit for one in telling if one.outcome.is_failure}
    if passed_on & failed_on or any(one.outcome is Outcome.FLAKY for one in telling):
        return "known flaky", False
    if telling and telling[0].outcome.is_failure:
        words = "also fails on the base" if has_base else "failed before"
        return f"{words} (run {telling[0].run})", False
    if not has_base:
        return (f"new since run {telling[0].run}", True) if telling else ("no earlier result", None)
    doubt = "" if runs else ", for all I know: the base has had no run"
    return f"new in this change{doubt}", True


def _is_telling(precedent: Precedent) -> bool:
    """An outage that failed a test says nothing of that test."""
    text = decode_details(precedent.details)
    has_run = precedent.outcome.is_failure or precedent.outcome in PASSED_OR_REUSED
    return has_run and not outside_cause(text.reason, text.detail)
