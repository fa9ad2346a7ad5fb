"""Counts how each waiver's tests have fared on each stage, and says when that proves them mended.

Each run is counted once. The tallies are stored, since they outlast the runs that a query reads.
"""

import posixpath
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache

from msgspec import structs

from testyard.bot.context import RepoContext
from testyard.bot.pipeline import Phase
from testyard.bot.repairs.admission import declined_subjects
from testyard.bot.repairs.repair import State
from testyard.bot.store import baselines, incidents, last_seen, pipelines, repairs, trials
from testyard.bot.store.last_seen import Tallies, Tally
from testyard.bot.waivers.listing import Place, Waiver, waivers_at
from testyard.core.config.files import without_bom
from testyard.core.model.plan import Plan
from testyard.core.model.request import without_display
from testyard.core.model.results import Outcome, RemarkKind, Report, Result, Verdict
from testyard.core.model.run import Gone, Purpose
from testyard.core.report.text import outage_of
from testyard.core.store.results import load_report
from testyard.core.store.runs import Runs
from testyard.slowdowns.model import Cause
from testyard.worker.ids import is_within, reach_of

# Passes in a row. A test that fails one time in three has 10 in 1.7% of cases, and 20 in 0.03%.
_USUALLY, _IF_DOUBTED, _AT_MOST = 10, 20, 100
_FIRST_REST = 7 * 86400
_SAYS_FLAKY = re.compile(r"flak|intermittent|sporadic", re.IGNORECASE)
_NO_PASS = (Outcome.SKIPPED, Outcome.XFAILED)


class Round(Enum):
    """What one run made of all that a waiver covers on a stage."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    ABSENT = "absent"  # the stage turned out to hold none of its tests


class Standing:
    """The waivers at the branch's tip whose removal may be proposed, with their tallies."""

    def __init__(
        self, waivers: Sequence[Waiver], tallies: Mapping[str, Tally], flaky: Collection[str]
    ) -> None:
        self.waivers, self._tallies, self._flaky = waivers, tallies, flaky

    def tally(self, waiver: Waiver, place: Place) -> Tally:
        return self._tallies.get(waiver.key(place), Tally())

    def needed(self, waiver: Waiver) -> int:
        """Each change gives a flaky test a new chance, so what it has reached by luck counts."""
        own = [self.tally(waiver, place) for place in waiver.places]
        was_flaky = any(place.holds(test) for place in waiver.places for test in self._flaky)
        if was_flaky or _SAYS_FLAKY.search(waiver.line.skip or "") or any(t.failures for t in own):
            return min(max(_IF_DOUBTED, *(3 * one.longest for one in own)), _AT_MOST)
        return _USUALLY

    def rests(self, waiver: Waiver, now: float) -> bool:
        return any(now < self.tally(waiver, one).rests_until for one in waiver.places)

    def held(self, waiver: Waiver) -> list[Place]:
        return [one for one in waiver.places if not self.tally(waiver, one).is_absent]

    def is_mended(self, waiver: Waiver) -> bool:
        passes = (self.tally(waiver, place).passes for place in self.held(waiver))
        return min(passes, default=0) >= self.needed(waiver)


def standing_at(repo: RepoContext, tip: str) -> Standing:
    with repo.database.read() as connection:
        tallies = last_seen.load(connection, repo.key, Tallies, "").by_key
        declined = declined_subjects(repairs.find(connection, repository=repo.key), "unwaive")
        found = incidents.recent(connection, repo.key)
    flaky = {i.failures[0].test for i in found if i.answer and i.answer.conclusion is Cause.FLAKY}
    waivers = (one for one in waivers_at(repo, tip) if one.subject not in declined)
    # A simulated stage proves nothing, so a waiver that covers one stays.
    real = [one for one in waivers if not any(place.is_simulated for place in one.places)]
    return Standing(real, tallies, flaky)


def results_in(place: Place, report: Report) -> list[Result]:
    of_stage = [one for one in report.tests if one.stage == place.stage]
    return [one for one in of_stage if place.holds(one.id)] or [
        one  # such as its file, which could not be collected
        for one in of_stage
        if not place.is_by_name and any(is_within(s, reach_of(one.id)) for s in place.scopes)
        if one.outcome is not Outcome.PASSED
    ]


def round_of(place: Place, plan: Plan, report: Report) -> Round | None:
    """None if the run does not tell. Only a test that ran once and passed is a pass."""
    stage = next((one for one in plan.stages if one.name == place.stage), None)
    if stage is None or stage.hardware != place.hardware:
        return None
    own = results_in(place, report)
    if any((one.id, one.outcome) == (place.entry, Outcome.WAIVED) for one in own):
        return None
    if any(map(_has_failed, own)):
        return Round.FAILED
    outcomes, request = {one.outcome for one in own} - {Outcome.UNFIT}, plan.request
    asked = request.targets or place.targets
    is_whole = stage.whole and all(any(is_within(t, one) for one in asked) for t in place.targets)
    if outcomes.intersection(_NO_PASS):
        return Round.SKIPPED
    if not is_whole or without_display(request.all_pytest_args):
        return None
    if outcomes:
        return Round.PASSED if outcomes == {Outcome.PASSED} else None
    # Any other run would not have looked for a waived test.
    is_short = any(one.is_of_unfinished_shard for one in report.remarks)
    found_none = any(one.kind is RemarkKind.NO_TESTS for one in report.remarks)
    has_looked = request.selection.waived and (found_none or report.verdict is Verdict.PASSED)
    return Round.ABSENT if has_looked and stage.shards and not is_short else None


def _has_failed(result: Result) -> bool:
    is_own = result.outcome.is_failure and not outage_of(result)
    return is_own or result.outcome is Outcome.FLAKY


def counted(tally: Tally, round: Round, run: int, commit: str) -> Tally:
    tally = structs.replace(tally, commit=commit, misses=0, is_absent=round is Round.ABSENT)
    if round is Round.PASSED:
        first = tally.first if tally.passes else run
        return structs.replace(tally, passes=tally.passes + 1, first=first, last=run)
    if round is Round.FAILED:
        longest = max(tally.longest, tally.passes)
        tally = structs.replace(tally, failures=tally.failures + 1, longest=longest)
    return structs.replace(tally, passes=0)


def set_back(tally: Tally, now: float) -> Tally:
    """A test that fails only after others passes every trial, so more of them prove nothing."""
    if not tally.passes:  # The same removal has failed before.
        return tally
    rest = _FIRST_REST * 2**tally.setbacks
    return structs.replace(tally, setbacks=tally.setbacks + 1, rests_until=now + rest)


def ended_runs(repo: RepoContext, branch: str) -> list[int]:
    """Those that may have run waived tests: the branch's, trials, and those of an open removal."""
    with repo.database.read() as connection:
        found = baselines.latest_runs(connection, repo.key, branch)
        found += (one.run for one in trials.latest_trials(connection, repo.key) if one.has_ended)
        for repair in repairs.find(connection, repository=repo.key, state=State.LIVE.value):
            if repair.kind == "unwaive" and repair.pull and not repair.is_taken:
                own = pipelines.find(connection, repository=repo.key, pull=repair.pull)
                found += (one.run for one in own if one.run and one.phase is Phase.ENDED)
    return sorted(found)


def count_runs(repo: RepoContext, ended: Sequence[int], tip: str) -> bool:
    """True if a tally has changed. Read `tip` after `ended`, so that it holds their commits."""
    with repo.database.read() as connection:
        before = last_seen.load(connection, repo.key, Tallies, "")
    waivers = waivers_at(repo, tip)
    keys = {one.key(place) for one in waivers for place in one.places}
    tallies = {key: tally for key, tally in before.by_key.items() if key in keys}

    @cache
    def lines_at(commit: str, path: str) -> set[str]:
        is_known = repo.mirror.is_ancestor(commit, tip)
        text = repo.mirror.read(commit, posixpath.normpath(path)) if is_known else ""
        return {one.strip() for one in re.split("[\r\n]", without_bom(text or ""))}

    for run in (one for one in ended if waivers and one not in before.counted):
        tallies |= dict(_after_run(repo, run, tip, waivers, tallies, lines_at))
    if (after := Tallies(tallies, tuple(ended))) != before:
        with repo.database.write() as connection:
            last_seen.save(connection, repo.key, "", after)
    return tallies != before.by_key


def _after_run(
    repo: RepoContext,
    number: int,
    tip: str,
    waivers: Sequence[Waiver],
    tallies: Mapping[str, Tally],
    lines_at: Callable[[str, str], Collection[str]],
) -> Iterator[tuple[str, Tally]]:
    if not (report := load_report(repo.database, number)):
        return
    run = Runs(repo.database).get(number)
    # A pull request's passes serve only itself, but its failures are a warning.
    is_removal = run.provenance.purpose is Purpose.PULL_REQUEST
    commit = tip if is_removal else run.provenance.commit or ""
    for stage in () if run.pruned is Gone.RESULTS else run.plan.stages:
        its = structs.replace(report, tests=tuple(t for t in report.tests if t.stage == stage.name))
        for waiver, place in ((w, p) for w in waivers for p in w.places if p.stage == stage.name):
            round = round_of(place, run.plan, its)
            if round is None or (is_removal and round is not Round.FAILED):
                continue
            if waiver.text in lines_at(commit, waiver.line.source.path):
                tally = tallies.get(waiver.key(place), Tally())
                tally = set_back(tally, time.time()) if is_removal else tally
                tally = counted(tally, round, number, commit)
                seconds = sum(one.seconds for one in its.tests if place.holds(one.id))
                cost = seconds * max(stage.config.gpus or 0, 1)
                yield waiver.key(place), structs.replace(tally, gpu_seconds=cost)
