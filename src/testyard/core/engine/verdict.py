"""The verdict: the plan held against the events. Exit codes and JUnit files play no part.

`judge` goes from the run down to each stage, and `shard_results` from a shard's events to each
test's result. The run's state calls them as the run proceeds, and `ending` stores the last report.
Nothing here reads a file or the database.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct, structs

from testyard.core.engine.events import EventsByShard, ShardEvents
from testyard.core.model.metrics import compare
from testyard.core.model.plan import Plan, Shard, StagePlan, fits_somewhere, unfit_everywhere
from testyard.core.model.results import (
    PASSES,
    Outcome,
    Remark,
    RemarkKind,
    Report,
    Result,
    Severity,
    StageState,
    Verdict,
    is_idle,
    partial_because,
    stage_state,
)
from testyard.core.model.units import MIB, count
from testyard.worker.events import Finished
from testyard.worker.ids import EVERYTHING, is_within
from testyard.worker.job import FAILURES, VERIFY, SuiteStep

_LEFT_OUT = (Outcome.WAIVED, Outcome.UNFIT)
# When two steps or shards report one test, the later of these wins.
_GRAVITY = ["unfit", "waived", "skipped", "xfailed", "reused", "passed", "flaky", "not_run"]
_CREDIT = ("passed", "xfailed", "reused")
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}  # quicker than calling the class
_MOST_LISTED = 1000
_NO_ATTEMPT = ("waived", "unfit", "reused", "not_run")


class Stop(Struct, frozen=True):
    """Why a shard did not finish."""

    reason: str
    kind: RemarkKind = RemarkKind.UNFINISHED


Stops = Mapping[str, Stop]  # by shard


class StageReport(Struct, frozen=True):
    results: list[Result]
    remarks: list[Remark]

    @property
    def verdict(self) -> Verdict:
        """`allow_failure` turns a stage's remarks into notes, but does not make it a pass."""
        verdict = _verdict(self.results, self.remarks)
        is_excused = any(one.kind is RemarkKind.ALLOWED_FAILURE for one in self.remarks)
        return Verdict.INCOMPLETE if is_excused and verdict is Verdict.PASSED else verdict

    @property
    def state(self) -> StageState:
        return stage_state(self.verdict, is_idle(self.results))


def judge(plan: Plan, shard_events: EventsByShard, stops: Stops, cancelled: bool = False) -> Report:
    results: list[Result] = []
    counted: list[Result] = []
    remarks = [remark for remark in plan.remarks if not remark.stage]
    for stage in plan.stages:
        report = judge_stage(plan, stage, shard_events, stops)
        results += report.results
        if not stage.config.allow_failure:
            counted += report.results
            remarks += report.remarks
        else:
            remarks += (structs.replace(one, severity=Severity.NOTE) for one in report.remarks)
            if report.verdict is not Verdict.PASSED:
                message, kind = "not a pass, but allow_failure", RemarkKind.ALLOWED_FAILURE
                remarks.append(Remark(Severity.NOTE, message, stage.name, kind=kind))
    verdict = _verdict(counted, remarks)
    if verdict is Verdict.PASSED and plan.stages:
        remarks += _nothing_ran(plan, _tests_of(results))
        verdict = _verdict(counted, remarks)
    if cancelled and stops:
        verdict = Verdict.CANCELLED
    return Report(verdict=verdict, tests=tuple(results), remarks=tuple(remarks))


def with_remarks(plan: Plan, report: Report, remarks: Iterable[Remark]) -> Report:
    """Adds what the events alone do not show, none of which is worse than incomplete."""
    excused = {stage.name for stage in plan.stages if stage.config.allow_failure}
    added = [
        structs.replace(r, severity=Severity.NOTE) if r.stage in excused else r for r in remarks
    ]
    verdict = _verdict((), added) if report.verdict is Verdict.PASSED else report.verdict
    return structs.replace(report, verdict=verdict, remarks=(*report.remarks, *added))


def by_stage(plan: Plan, report: Report) -> dict[str, StageReport]:
    reports = {stage.name: StageReport([], []) for stage in plan.stages}
    for result in report.tests:
        reports[result.stage].results.append(result)
    for remark in (remark for remark in report.remarks if remark.stage in reports):
        reports[remark.stage].remarks.append(remark)
    return reports


def _verdict(results: Sequence[Result], remarks: Iterable[Remark]) -> Verdict:
    severities = {remark.severity for remark in remarks}
    outcomes = {result.outcome for result in results}
    if Severity.FAILURE in severities or any(outcome.is_failure for outcome in outcomes):
        return Verdict.FAILED
    if severities - {Severity.NOTE} or Outcome.NOT_RUN in outcomes:
        return Verdict.INCOMPLETE
    return Verdict.PASSED


def _nothing_ran(plan: Plan, results: list[Result]) -> Iterator[Remark]:
    needed = {name for stage in plan.stages for name in stage.needs}
    asked_for = [result for result in results if result.stage not in needed]
    for target, scopes in plan.targets.items():
        if not any(_is_related(result, scope) for result in results for scope in scopes):
            yield Remark(Severity.MISUSE, f"no tests found in {target}", kind=RemarkKind.NO_TESTS)
            return
    suites = {stage.name for stage in plan.stages if stage.suites}
    if not asked_for or (suites and not any(result.stage in suites for result in results)):
        yield Remark(Severity.MISUSE, "no tests found", kind=RemarkKind.NO_TESTS)
    elif all(result.outcome in _LEFT_OUT for result in results):
        yield Remark(Severity.MISUSE, "every test is left out, so nothing ran")


def _is_related(result: Result, scope: str) -> bool:
    """A result for a whole file speaks for a test within it, too. A script's pass does not."""
    has_passed = result.outcome in (*PASSES, Outcome.REUSED)
    return is_within(result.id, scope) or (not has_passed and is_within(scope, result.id))


def _tests_of(results: list[Result]) -> list[Result]:
    """That `verify` passed does not show that anything was tested."""
    return [one for one in results if one.id != VERIFY]


def judge_stage(
    plan: Plan, stage: StagePlan, shard_events: EventsByShard, stops: Stops
) -> StageReport:
    report = account_for(plan, stage, shard_events, stops)
    if report.verdict is Verdict.PASSED:
        found = (c for one in stage.shards for c in shard_events[one.name].collections.values())
        fixtures = {test for collected in found for test in collected.fixture_tests}
        tests = [one for one in _tests_of(report.results) if one.id not in fixtures]
        report.remarks.extend(_empty_pass(plan, stage, tests))
    return report


def account_for(
    plan: Plan, stage: StagePlan, shard_events: EventsByShard, stops: Stops
) -> StageReport:
    """The stage's results and remarks. It may be empty, which one shard alone cannot judge."""
    found = [Result(one.id, stage.name, one.outcome, reason=one.reason) for one in stage.left_out]
    remarks = [remark for remark in plan.remarks if remark.stage == stage.name]
    for shard in stage.shards:
        events = shard_events[shard.name]
        stop = None if events.ended else stops.get(shard.name, Stop("its events end too soon"))
        found += shard_results(stage, shard, events, stop.reason if stop else "")
        remarks += events.remarks
        for cause in sorted(events.narrowed_by - plan.request.inherited.keys()):
            remarks.append(partial_because(f"a job was given {cause}", stage.name))
        if stop:
            message = f"not finished: {stop.reason}"
            remarks.append(Remark(Severity.INCOMPLETE, message, stage.name, kind=stop.kind))
        for command in events.leaks.get("", ()):
            program = "ctest" if stage.config.ctest else "pytest"
            message = f"a process outlived {program} and was ended: {command}"
            remarks.append(Remark(Severity.NOTE, message, stage.name))
    found += _never_taken(stage, shard_events, stops) if stage.queued else ()
    results: dict[str, Result] = {}
    for result in found:
        if result.id not in results or _gravity(result) > _gravity(results[result.id]):
            results[result.id] = result
    if VERIFY in results:
        results[VERIFY] = _joined(results.pop(VERIFY), [one for one in found if one.id == VERIFY])
    remarks += _threshold_remarks(stage, results.values()) if stage.thresholds else ()
    remarks += _collection_faults(stage, shard_events)
    remarks += _set_aside(stage, shard_events)
    remarks += _unfit_everywhere(plan, stage, results.values())
    unique = {(remark.severity, remark.message): remark for remark in remarks}
    return StageReport(list(results.values()), list(unique.values()))


def _never_taken(stage: StagePlan, shard_events: EventsByShard, stops: Stops) -> Iterator[Result]:
    """The tests that were left in the stage's queue."""
    own = [shard_events[shard.name] for shard in stage.shards]
    stop = next((stops[shard.name].reason for shard in stage.shards if shard.name in stops), "")
    for test in left_in_queue(stage, own):
        tried = (events.tries[test] for events in own if test in events.tries)
        if test != EVERYTHING and not any(map(_is_news, tried)):
            yield Result(test, stage.name, Outcome.NOT_RUN, reason=stop or "no shard took it")


def left_in_queue(stage: StagePlan, own: Sequence[ShardEvents]) -> Iterator[str]:
    """Its tests that no shard has taken, or its planned entries if none has collected them."""
    for at, step in enumerate(stage.steps):
        if not step.reports_tests:
            tests = [step.name]
        elif any(step.name in events.queued or step.name in events.collections for events in own):
            tests = next((one.queued[step.name] for one in own if step.name in one.queued), [])
        else:
            tests = [one.id for shard in stage.shards for one in shard.entries if one.step == at]
        taken = set[str]().union(*(events.taken.get(step.name, ()) for events in own))
        yield from (test for test in tests if test not in taken)


def _set_aside(stage: StagePlan, shard_events: EventsByShard) -> Iterator[Remark]:
    own = (shard_events[shard.name] for shard in stage.shards)
    if tries := [one for events in own for one in events.set_aside.values()]:
        message = f"set aside {count(len(tries), 'result')} that sharing may have changed"
        detail = "\n".join(f"{one.test}: {one.reason}" for one in tries[:_MOST_LISTED])
        yield Remark(Severity.NOTE, f"{message}, for a try alone", stage.name, detail)


def _gravity(result: Result) -> int:
    return len(_GRAVITY) if result.outcome.is_failure else _GRAVITY.index(result.outcome)


def _joined(gravest: Result, of_shards: list[Result]) -> Result:
    """A stage has one result for `verify`, since a shard's tests change from run to run."""
    failed = [one for one in of_shards if one.outcome.is_failure]
    reason = gravest.reason
    if failed and len(of_shards) > 1:
        reason += f", in {', '.join(one.shard for one in failed)}"
    # The last output leads in reports.
    output = tuple(span for one in reversed(failed or of_shards) for span in one.output)
    seconds = sum(one.seconds for one in of_shards)
    return structs.replace(gravest, reason=reason, output=output, seconds=seconds)


def _collection_faults(stage: StagePlan, shard_events: EventsByShard) -> Iterator[Remark]:
    for at, step in enumerate(stage.steps):
        sharing = [shard_events[one.name] for one in stage.shards if at in stage.steps_of(one)]
        if not isinstance(step, SuiteStep) or not sharing:
            continue
        collections = [
            one.collections[step.name] for one in sharing if step.name in one.collections
        ]
        owned = [test for collected in collections for test in collected.tests]
        # One that is still in the queue has the result `not_run`.
        known = set(owned).union(*(one.queued.get(step.name, ()) for one in sharing))
        if len({digest for one in sharing for digest in one.digests.get(step.name, ())}) > 1:
            detail = (
                "Test ids must be the same in every process. Look for parameters made from random "
                "values, times or addresses and give them ids, or for files that changed meanwhile."
            )
            message = "its processes collected different sets of tests"
            yield Remark(Severity.INCOMPLETE, message, stage.name, detail)
        elif len(collections) < (1 if stage.queued else len(sharing)):
            explained = (not one.ended or one.remarks or one.failing for one in sharing)
            if not any(explained):
                yield Remark(Severity.INCOMPLETE, "a shard reported no collection", stage.name)
        elif len(set(owned)) != len(owned) or (stage.whole and len(known) != collections[0].total):
            message = f"its shards took {len(owned)} of the {collections[0].total} tests collected"
            yield Remark(Severity.INCOMPLETE, message, stage.name)


def _unfit_everywhere(plan: Plan, stage: StagePlan, results: Iterable[Result]) -> Iterator[Remark]:
    """For tests found inside broad entries. The plan's own remarks speak of whole entries."""
    for one in results:
        is_inner = one.outcome is Outcome.UNFIT and one.shard
        if is_inner and not fits_somewhere(one.id, stage.config.root_of_test(one.id), plan.fitting):
            yield unfit_everywhere(one.id, stage.name)


def _threshold_remarks(stage: StagePlan, results: Iterable[Result]) -> Iterator[Remark]:
    """Tells of each pass that its thresholds did not vouch for."""
    for result in (one for one in results if one.id in stage.thresholds and one.outcome in PASSES):
        thresholds = stage.thresholds[result.id]
        comparisons = compare(thresholds, result.metrics)
        if warned := [one for one in comparisons if one.state == "warned"]:
            base = warned[0].limit.on_base
            why = thresholds.leniency or f"the base has regressed too, in run {base and base.run}"
            message = f"{result.id} has regressed, and passes since {why}"
            yield Remark(Severity.NOTE, message, stage.name, "\n".join(map(str, warned)))
        if not comparisons or any(one.state == "no_baseline" for one in comparisons):
            message = f"{result.id} has no baseline with equal settings, so it passes unchecked"
            yield Remark(Severity.NOTE, message, stage.name)


def _empty_pass(plan: Plan, stage: StagePlan, results: list[Result]) -> Iterator[Remark]:
    ran = {result.outcome for result in results}.difference(_LEFT_OUT)
    request = plan.request
    is_narrowed = request.targets or request.deselects or request.selection.waived
    skip = next(filter(_is_skip, results), None)
    if skip and ran <= {Outcome.XFAILED, Outcome.SKIPPED}:
        detail = f"The first gave this reason: {skip.reason}"
        yield Remark(Severity.FAILURE, "all its tests skipped themselves", stage.name, detail)
    elif stage.shards and stage.whole and not is_narrowed and not any(r.shard for r in results):
        detail = "pytest looks for test_*.py and *_test.py. Check the folder."
        if stage.config.ctest:
            detail = f"Check args, and what `ctest -N` lists in {stage.config.ctest}."
        yield Remark(
            Severity.MISUSE, "no tests found", stage.name, detail, kind=RemarkKind.NO_TESTS
        )


def _is_skip(result: Result) -> bool:
    is_unrun = result.outcome is Outcome.XFAILED and result.caveat == "xfail_not_run"
    return is_unrun or result.outcome is Outcome.SKIPPED


def shard_results(
    stage: StagePlan, shard: Shard, events: ShardEvents, stop: str
) -> Iterator[Result]:
    """`stop` says why the shard did not finish, if it did not."""

    def not_run(test: str, reason: str) -> Result:
        return Result(test, stage.name, Outcome.NOT_RUN, reason=reason, shard=shard.name)

    owned: dict[str, None] = {}
    for at in stage.steps_of(shard):
        step = stage.steps[at]
        if not step.reports_tests:
            if not stage.queued or step.name in events.taken:
                owned[step.name] = None
        elif collected := events.collections.get(step.name):
            owned |= dict.fromkeys(collected.tests)
            yield from (not_run(entry, "listed, but not collected") for entry in collected.missing)
        elif not stage.queued:
            planned = (s.id for s in shard.entries if s.step == at and s.id != EVERYTHING)
            reason = stop or f"{step.kind} did not get to collect it"
            yield from (not_run(entry, reason) for entry in planned if entry not in events.tries)
    if stage.config.verify:
        owned[VERIFY] = None
    for test, tries in events.tries.items():
        # Beyond its own tests, a shard can speak only of files that it could not collect,
        # and of a failure in a test that it ran for the sake of one of its own.
        if test not in owned and _is_news(tries):
            yield _result(stage, shard, events, tries)
    known = {} if events.unchanged is None else events.unchanged
    scripts = stage.inner_suites
    for test in owned:
        if test in scripts and test in events.tries:
            yield from _script_results(stage, shard, events, events.tries[test])
        elif test in known:
            yield known[test]
        elif test in events.tries:
            result = _result(stage, shard, events, events.tries[test])
            known[test] = _within_thresholds(stage, result)
            yield known[test]
        else:
            yield not_run(test, stop or "the job ended without running it")


def _script_results(
    stage: StagePlan, shard: Shard, events: ShardEvents, tries: list[Finished]
) -> Iterator[Result]:
    """Those of its tests, and then its own. Each try of the script is a try of its tests."""
    own = _result(stage, shard, events, tries)
    by_test: dict[str, list[Finished]] = defaultdict(list)
    for inner in (inner for one in tries for inner in one.inner):
        by_test[inner.test].append(inner)
    for some in by_test.values():
        yield structs.replace(_result(stage, shard, events, some), script=own.id, output=own.output)
    seconds = sum(one.seconds for some in by_test.values() for one in some)
    yield structs.replace(own, inner_seconds=seconds + events.fixture_seconds[own.id])


def _is_news(tries: list[Finished]) -> bool:
    outcomes = {one.outcome for one in tries}
    return outcomes.isdisjoint(_CREDIT) or not outcomes.isdisjoint(FAILURES)


def _result(stage: StagePlan, shard: Shard, events: ShardEvents, tries: list[Finished]) -> Result:
    if early := events.cut_short.get(tries[0].test):
        tries = [Finished(tries[0].test, "failed", 0, early.reason, early.detail), *tries]
    last = told = tries[-1]
    trial = events.trials.get(last.test)
    failures, attempts = [], int(trial is not None)
    for one in tries:
        attempts += 0 if one.outcome in _NO_ATTEMPT else 1 + one.reruns
        if one.outcome in FAILURES:
            failures.append(one)
    outcome, reason = _OUTCOMES[last.outcome], last.reason
    is_unconfirmed = last.test in events.unconfirmed.tests
    if is_unconfirmed and not failures:
        outcome, reason = Outcome.NOT_RUN, f"{outcome}, but its wrapper has not ended cleanly"
    elif is_unconfirmed:
        told = failures[-1]
        reason = f"{told.reason} (then {outcome}, but its wrapper has not ended cleanly)"
        outcome = Outcome(told.outcome)
    elif last.outcome == "passed" and (failures or last.reruns):
        told = failures[0] if failures else last
        outcome = Outcome.FLAKY
        reason = f"passed {_how_it_passed(told)}: {told.reason or 'a failure'}"
    elif failures and last is not failures[-1]:  # only a pass lifts a failure
        last = told = failures[-1]
        outcome, reason = Outcome(told.outcome), f"{told.reason} (then {outcome} when retried)"
    elif last.blocked_by and events.tries.get(last.blocked_by, [last])[-1].outcome == "passed":
        outcome, reason = Outcome.NOT_RUN, f"it depends on {last.blocked_by}, which passed too late"
    elif outcome is Outcome.SKIPPED and stage.config.fail_on_skip:
        outcome, reason = Outcome.FAILED, f"skipped, and the stage has fail_on_skip: {reason}"
    elif outcome is Outcome.SKIPPED and _has_lost_its_pass(stage, tries):
        outcome, reason = Outcome.NOT_RUN, f"passed, then skipped when it ran again: {reason}"
    is_as_told = outcome == told.outcome
    spent = (one for one in (*tries, trial) if one and one is not last)
    return Result(
        id=last.test,
        stage=stage.name,
        outcome=outcome,
        seconds=last.seconds,
        attempts=attempts,
        reason=reason,
        detail=told.detail,
        shard=shard.name,
        leaked=tuple(events.leaks.get(last.test, ())),
        output=tuple(events.output.get(last.test, ())),
        gpu_memory=events.peaks[last.test].mib * MIB if last.test in events.peaks else None,
        metrics=tuple(events.metrics[last.test].values()) if last.test in events.metrics else (),
        retried=sum(one.seconds / (one.shared or 1) for one in spent),
        tmp_path=events.kept.get(last.test),
        compiled=last.compiled,
        caveat=told.caveat if is_as_told else "",
        rank=told.rank if is_as_told else None,
        reused_from=told.reused_from if is_as_told else 0,
        shared=last.shared,
    )


def _has_lost_its_pass(stage: StagePlan, tries: list[Finished]) -> bool:
    """`verify` or a wrapper has then not judged what the test did."""
    is_judged = stage.config.verify or stage.config.wrapper
    return bool(is_judged) and any(one.outcome == "passed" for one in tries)


def _how_it_passed(failure: Finished) -> str:
    if failure.outcome == "passed":  # a plugin ran it again
        return "after"
    return "in its turn, and failed alone" if failure.trial else "only in a fresh process, after"


def _within_thresholds(stage: StagePlan, result: Result) -> Result:
    thresholds = stage.thresholds.get(result.id)
    if thresholds is None or result.outcome not in PASSES:
        return result
    comparisons = compare(thresholds, result.metrics)
    faults = [str(one) for one in comparisons if one.state == "regressed"]
    measured = {one.measured.name for one in comparisons}
    faults += (
        f"{one.metric} was not measured" for one in thresholds.limits if one.metric not in measured
    )
    if not faults:
        return result
    return structs.replace(
        result, outcome=Outcome.FAILED, reason=faults[0], detail="\n".join(faults[1:])
    )
