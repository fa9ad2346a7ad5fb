"""Joins the sessions of one script into its tests' results, and judges the script by them.

The dispatcher reports these just before the script's own result. A script passes only if it exits
with status 0 and its tests make a pass, so that retries, reuse and `-x` need know only the script.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .. import events as ev
from ..ids import inner_id
from ..job import FAILURES, narrowing_variables
from ..masking import Mask, holds_secret
from ..task import Task
from .sessions import Session
from .unseen import Unseen

_UNSEEN = (
    "A script that sets PYTHONPATH must keep what is there, as in PYTHONPATH=src:$PYTHONPATH. "
    "Its pytest needs version 7 and Python 3.9, without -I or -E, and the script's own container."
)


def with_inner_tests(
    task: Task, sessions: Sequence[Session], own: ev.Finished, unseen: Unseen
) -> Iterator[ev.Event]:
    """`own` goes by the script's exit status."""
    sessions = [one for one in sessions if one.has_collected or one.results or one.fault]
    if has_unseen := bool(unseen.summaries or unseen.has_died):
        some = "some" if sessions else "the"
        yield ev.Problem("note", f"{some} tests inside {own.test} could not be seen", _UNSEEN)
    if not sessions:
        yield _judged(own, [], "", unseen) if has_unseen or unseen.was_left else own
        return
    if not task.job.container:
        yield from map(ev.Narrowed, narrowing_variables(os.environ, task.job.env))
    mask = Mask.of_job()

    def safe(name: str) -> str:
        """The script may have hidden a secret from its pytest, and passed it on by another name."""
        return mask.text(name) if mask and holds_secret(mask, name) else name

    results = []
    runs: Counter[str] = Counter()
    for test, ranks in _runs_of_tests(sessions):
        name = inner_id(own.test, safe(test))
        runs[name] += 1
        name += f"[#{runs[name]}]" if runs[name] > 1 else ""
        for metric in ranks[0].metrics.get(test, ()):
            yield replace(metric, test=name, name=safe(metric.name))
        result = _joined(test, ranks)
        fixtures = list(map(safe, result.fixtures))
        results.append(replace(result, test=name, script=own.test, fixtures=fixtures))
    for session in (one for one in sessions if not one.place.rank):
        yield from (replace(one, key=safe(one.key)) for one in session.fixtures)
    yield from results
    if crash := next(filter(None, (one.crash for one in sessions)), ""):
        own = replace(own, detail=crash)
    yield _judged(own, results, next(filter(None, (one.fault for one in sessions)), ""), unseen)


def _runs_of_tests(sessions: Sequence[Session]) -> Iterator[tuple[str, list[Session]]]:
    """Each time that a test ran, with the ranks that ran it together."""
    together: dict[tuple[str, int, int], list[Session]] = defaultdict(list)
    seen: Counter[tuple[str, int, int]] = Counter()
    for session in sessions:
        rank, ranks = session.place.rank, session.place.ranks
        for test in session.results:
            seen[test, ranks, rank] += 1
            together[test, ranks, seen[test, ranks, rank]].append(session)
    for (test, _, _), some in together.items():
        yield test, sorted(some, key=lambda one: one.place.rank)


def _joined(test: str, ranks: list[Session]) -> ev.Finished:
    """A pass only if every rank passed. The earliest failure leads: it is the likely cause."""
    results = [one.results[test] for one in ranks]
    seconds = max(one.seconds for one in results)
    unrun = [one for one in results if one.outcome == "not_run"]
    spared = [one for one in ranks if _is_spared(test, one, ranks)]
    unrun += [ev.Finished(test, "not_run", reason="another rank stopped") for _ in spared]
    failed = [one for one in ranks if test in one.failed_at and one not in spared]
    if not failed:
        lead = max(unrun or results, key=lambda one: (one.outcome != "passed", one.reruns))
        return replace(lead, seconds=seconds)
    first = min(failed, key=lambda one: one.failed_at[test])
    lead = replace(first.results[test], seconds=seconds)
    if first.place.ranks == 1:
        return lead
    return replace(lead, reason=f"rank {first.place.rank}: {lead.reason}")


def _is_spared(test: str, rank: Session, ranks: list[Session]) -> bool:
    """It was killed in this test because another rank had stopped before it, or had died."""
    if test not in rank.unfinished:
        return False
    behind = [one for one in ranks if one.results[test].outcome == "not_run"]
    if rank.is_bystander:
        return bool(behind) or any(one.unfinished and not one.is_bystander for one in ranks)
    return any(not one.is_bystander for one in behind)


def _judged(
    own: ev.Finished, results: list[ev.Finished], fault: str, unseen: Unseen
) -> ev.Finished:
    counts = Counter(one.outcome for one in results)
    if failures := sum(one.outcome in FAILURES for one in results):
        fault = f"{failures:,} of its tests did not pass"
    if own.outcome in FAILURES:
        return replace(own, reason=f"{own.reason}, and {fault}") if failures else own
    if not fault and counts["not_run"]:
        fault = f"its pytest stopped before {counts['not_run']:,} of its tests"
    skips = [one for one in results if one.outcome == "skipped" or one.caveat == "xfail_not_run"]
    fault = fault or unseen.fault
    if not fault and unseen.has_passes:
        return own
    if not (fault or results) and unseen.summaries:
        fault = f"its pytest said: {unseen.summaries[-1]}"
    if not fault and skips and not counts["passed"]:
        fault = f"all its tests skipped themselves: {skips[0].reason}"
    if fault or not results:
        return replace(own, outcome="failed", reason=fault or "its pytest found no tests")
    if counts["waived"] == len(results):
        return replace(own, outcome="waived", reason="all its tests are waived")
    return own
