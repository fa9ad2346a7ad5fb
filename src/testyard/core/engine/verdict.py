"""The verdict: the plan held against the events. Exit codes and JUnit files play no part."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct, structs

from testyard.core.engine.gates import _threshold_remarks
from testyard.core.engine.ledger import Ledger
from testyard.core.engine.outcomes import is_related, shard_results
from testyard.core.model.plan import Plan, StagePlan, fits_somewhere, unfit_everywhere
from testyard.core.model.results import (
    Outcome,
    Remark,
    RemarkKind,
    Report,
    Result,
    Severity,
    Verdict,
    partial_because,
)
from testyard.worker.job import VERIFY, PytestStep

Ledgers = Mapping[str, Ledger]  # by shard

_LEFT_OUT = (Outcome.WAIVED, Outcome.UNFIT)
# When two steps or shards report one test, the later of these wins.
_GRAVITY = ["unfit", "waived", "skipped", "xfailed", "reused", "passed", "flaky", "not_run"]


class Stop(Struct, frozen=True):
    """Why a shard did not finish."""

    reason: str
    kind: RemarkKind = RemarkKind.OTHER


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


def judge(plan: Plan, ledgers: Ledgers, stops: Stops, cancelled: bool = False) -> Report:
    results: list[Result] = []
    counted: list[Result] = []
    remarks = [remark for remark in plan.remarks if not remark.stage]
    for stage in plan.stages:
        report = judge_stage(plan, stage, ledgers, stops)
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
    """For what the events alone do not show. None of it is worse than incomplete."""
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


def judge_stage(plan: Plan, stage: StagePlan, ledgers: Ledgers, stops: Stops) -> StageReport:
    report = account_for(plan, stage, ledgers, stops)
    if report.verdict is Verdict.PASSED:
        report.remarks.extend(_empty_pass(plan, stage, _tests_of(report.results)))
    return report


def account_for(plan: Plan, stage: StagePlan, ledgers: Ledgers, stops: Stops) -> StageReport:
    """Without the rule that something must have run, which one shard alone cannot tell."""
    found = [Result(one.id, stage.name, one.outcome, reason=one.reason) for one in stage.left_out]
    remarks = [remark for remark in plan.remarks if remark.stage == stage.name]
    for shard in stage.shards:
        ledger = ledgers[shard.name]
        stop = None if ledger.ended else stops.get(shard.name, Stop("its events end too soon"))
        found += shard_results(stage, shard, ledger, stop.reason if stop else "")
        remarks += ledger.remarks
        for cause in sorted(ledger.narrowed_by - plan.request.inherited.keys()):
            remarks.append(partial_because(f"a job was given {cause}", stage.name))
        if stop:
            message = f"not finished: {stop.reason}"
            remarks.append(Remark(Severity.INCOMPLETE, message, stage.name, kind=stop.kind))
        for command in ledger.leaks.get("", ()):
            message = f"a process outlived pytest and was ended: {command}"
            remarks.append(Remark(Severity.NOTE, message, stage.name))
    results: dict[str, Result] = {}
    for result in found:
        if result.id not in results or _gravity(result) > _gravity(results[result.id]):
            results[result.id] = result
    if VERIFY in results:
        results[VERIFY] = _joined(results.pop(VERIFY), [one for one in found if one.id == VERIFY])
    remarks += _threshold_remarks(stage, results.values()) if stage.thresholds else ()
    remarks += _collection_faults(stage, ledgers)
    remarks += _unfit_everywhere(plan, stage, results.values())
    unique = {(remark.severity, remark.message): remark for remark in remarks}
    return StageReport(list(results.values()), list(unique.values()))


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


def _tests_of(results: list[Result]) -> list[Result]:
    """That `verify` passed does not show that anything was tested."""
    return [one for one in results if one.id != VERIFY]


def _gravity(result: Result) -> int:
    return len(_GRAVITY) if result.outcome.is_failure else _GRAVITY.index(result.outcome)


def _verdict(results: Sequence[Result], remarks: Iterable[Remark]) -> Verdict:
    severities = {remark.severity for remark in remarks}
    outcomes = {result.outcome for result in results}
    if Severity.FAILURE in severities or any(outcome.is_failure for outcome in outcomes):
        return Verdict.FAILED
    if severities - {Severity.NOTE} or Outcome.NOT_RUN in outcomes:
        return Verdict.INCOMPLETE
    return Verdict.PASSED


def _unfit_everywhere(plan: Plan, stage: StagePlan, results: Iterable[Result]) -> Iterator[Remark]:
    """Of tests found inside broad entries. The plan's own remarks speak of whole entries."""
    for one in results:
        is_inner = one.outcome is Outcome.UNFIT and one.shard
        if is_inner and not fits_somewhere(one.id, stage.config.root_of_test(one.id), plan.fitting):
            yield unfit_everywhere(one.id, stage.name)


def _collection_faults(stage: StagePlan, ledgers: Ledgers) -> Iterator[Remark]:
    for at, step in enumerate(stage.steps):
        sharing = [ledgers[shard.name] for shard in stage.shards if at in shard.steps]
        if not isinstance(step, PytestStep) or not sharing:
            continue
        collections = [
            one.collections[step.name] for one in sharing if step.name in one.collections
        ]
        owned = [test for collected in collections for test in collected.tests]
        if len({digest for one in sharing for digest in one.digests.get(step.name, ())}) > 1:
            detail = (
                "Test ids must be the same in every process. Look for parameters made from random "
                "values, times or addresses and give them ids, or for files that changed meanwhile."
            )
            message = "its processes collected different sets of tests"
            yield Remark(Severity.INCOMPLETE, message, stage.name, detail)
        elif len(collections) < len(sharing):
            explained = (not one.ended or one.remarks or one.failing for one in sharing)
            if not any(explained):
                yield Remark(Severity.INCOMPLETE, "a shard reported no collection", stage.name)
        elif len(set(owned)) != len(owned) or (stage.whole and len(owned) != collections[0].total):
            message = f"its shards took {len(owned)} of the {collections[0].total} tests collected"
            yield Remark(Severity.INCOMPLETE, message, stage.name)


def _is_skip(result: Result) -> bool:
    is_unrun = result.outcome is Outcome.XFAILED and result.caveat == "xfail_not_run"
    return is_unrun or result.outcome is Outcome.SKIPPED


def _empty_pass(plan: Plan, stage: StagePlan, results: list[Result]) -> Iterator[Remark]:
    ran = {result.outcome for result in results}.difference(_LEFT_OUT)
    request = plan.request
    is_narrowed = request.targets or request.deselects or request.selection.waived
    skip = next(filter(_is_skip, results), None)
    if skip and ran <= {Outcome.XFAILED, Outcome.SKIPPED}:
        detail = f"The first gave this reason: {skip.reason}"
        yield Remark(Severity.FAILURE, "all its tests skipped themselves", stage.name, detail)
    elif stage.shards and stage.whole and not is_narrowed and not any(r.shard for r in results):
        detail = "pytest looks for test_*.py and *_test.py. Check the folder, and -k or -m options."
        yield Remark(Severity.MISUSE, "no tests found", stage.name, detail)


def _nothing_ran(plan: Plan, results: list[Result]) -> Iterator[Remark]:
    needed = {name for stage in plan.stages for name in stage.needs}
    asked_for = [result for result in results if result.stage not in needed]
    for target, scopes in plan.targets.items():
        if not any(is_related(result.id, scope) for result in results for scope in scopes):
            yield Remark(Severity.MISUSE, f"no tests found in {target}")
            return
    suites = {stage.name for stage in plan.stages if stage.suites}
    if not asked_for or (suites and not any(result.stage in suites for result in results)):
        yield Remark(Severity.MISUSE, "no tests found")
    elif all(result.outcome in _LEFT_OUT for result in results):
        yield Remark(Severity.MISUSE, "every test is left out, so nothing ran")
