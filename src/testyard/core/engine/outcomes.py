"""One shard's results: its plan and its collection, held against its events."""

from collections.abc import Iterator

from testyard.core.engine.gates import _within_thresholds
from testyard.core.engine.ledger import Ledger
from testyard.core.model.plan import Shard, StagePlan
from testyard.core.model.results import Outcome, Result
from testyard.core.model.units import MIB
from testyard.worker.events import Finished
from testyard.worker.ids import EVERYTHING, is_within
from testyard.worker.job import FAILURES, VERIFY

_CREDIT = ("passed", "xfailed", "reused")
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}  # quicker than calling the class
_NO_ATTEMPT = ("waived", "unfit", "reused", "not_run")


def shard_results(stage: StagePlan, shard: Shard, ledger: Ledger, stop: str) -> Iterator[Result]:
    """`stop` says why the shard did not finish, if it did not."""

    def not_run(test: str, reason: str) -> Result:
        return Result(test, stage.name, Outcome.NOT_RUN, reason=reason, shard=shard.name)

    owned: dict[str, None] = {}
    for at in shard.steps:
        step = stage.steps[at]
        if not step.reports_tests:
            owned[step.name] = None
        elif collected := ledger.collections.get(step.name):
            owned |= dict.fromkeys(collected.tests)
            yield from (not_run(entry, "listed, but not collected") for entry in collected.missing)
        else:
            planned = (s.id for s in shard.entries if s.step == at and s.id != EVERYTHING)
            reason = stop or "pytest did not get to collect it"
            yield from (not_run(entry, reason) for entry in planned if entry not in ledger.tries)
    if stage.config.verify:
        owned[VERIFY] = None
    for test, tries in ledger.tries.items():
        # Beyond its own tests, a shard can speak only of files that it could not collect,
        # and of a failure in a test that it ran for the sake of one of its own.
        if test not in owned and _is_news(tries):
            yield _result(stage, shard, ledger, tries)
    known = {} if ledger.unchanged is None else ledger.unchanged
    for test in owned:
        if test in known:
            yield known[test]
        elif test in ledger.tries:
            known[test] = _within_thresholds(
                stage, _result(stage, shard, ledger, ledger.tries[test])
            )
            yield known[test]
        else:
            yield not_run(test, stop or "the job ended without running it")


def _is_news(tries: list[Finished]) -> bool:
    outcomes = {one.outcome for one in tries}
    return outcomes.isdisjoint(_CREDIT) or not outcomes.isdisjoint(FAILURES)


def _result(stage: StagePlan, shard: Shard, ledger: Ledger, tries: list[Finished]) -> Result:
    if early := ledger.cut_short.get(tries[0].test):
        tries = [Finished(tries[0].test, "failed", 0, early.reason, early.detail), *tries]
    last = told = tries[-1]
    trial = ledger.trials.get(last.test)
    failures, attempts = [], int(trial is not None)
    for one in tries:
        attempts += 0 if one.outcome in _NO_ATTEMPT else 1 + one.reruns
        if one.outcome in FAILURES:
            failures.append(one)
    outcome, reason = _OUTCOMES[last.outcome], last.reason
    is_unconfirmed = last.test in ledger.unconfirmed.tests
    if is_unconfirmed and not failures:
        outcome, reason = Outcome.NOT_RUN, f"{outcome}, but its wrapper has not ended cleanly"
    elif is_unconfirmed:
        told = failures[-1]
        reason = f"{told.reason} (then {outcome}, but its wrapper has not ended cleanly)"
        outcome = Outcome(told.outcome)
    elif last.outcome == "passed" and (failures or last.reruns):
        told = failures[0] if failures else last
        outcome, reason = Outcome.FLAKY, f"passed {_how(told)}: {told.reason or 'a failure'}"
    elif failures and last is not failures[-1]:  # only a pass lifts a failure
        last = told = failures[-1]
        outcome, reason = Outcome(told.outcome), f"{told.reason} (then {outcome} when retried)"
    elif last.blocked_by and ledger.tries.get(last.blocked_by, [last])[-1].outcome == "passed":
        outcome, reason = Outcome.NOT_RUN, f"it depends on {last.blocked_by}, which passed too late"
    elif outcome is Outcome.SKIPPED and stage.config.fail_on_skip:
        outcome, reason = Outcome.FAILED, f"skipped, and the stage has fail_on_skip: {reason}"
    elif outcome is Outcome.SKIPPED and _has_lost_its_pass(stage, tries):
        outcome, reason = Outcome.NOT_RUN, f"passed, then skipped when it ran again: {reason}"
    is_as_told = outcome == told.outcome
    return Result(
        id=last.test,
        stage=stage.name,
        outcome=outcome,
        seconds=last.seconds,
        attempts=attempts,
        reason=reason,
        detail=told.detail,
        shard=shard.name,
        leaked=tuple(ledger.leaks.get(last.test, ())),
        output=tuple(ledger.output.get(last.test, ())),
        gpu_memory=ledger.peaks[last.test].mib * MIB if last.test in ledger.peaks else None,
        metrics=tuple(ledger.metrics[last.test].values()) if last.test in ledger.metrics else (),
        retried=sum(one.seconds for one in (*tries, trial) if one and one is not last),
        tmp_path=ledger.kept.get(last.test),
        caveat=told.caveat if is_as_told else "",
        rank=told.rank if is_as_told else None,
        reused_from=told.reused_from if is_as_told else 0,
    )


def _has_lost_its_pass(stage: StagePlan, tries: list[Finished]) -> bool:
    """`verify` or a wrapper has then not judged what the test did."""
    is_judged = stage.config.verify or stage.config.wrapper
    return bool(is_judged) and any(one.outcome == "passed" for one in tries)


def _how(failure: Finished) -> str:
    if failure.outcome == "passed":  # a plugin ran it again
        return "after"
    return "in its turn, and failed alone" if failure.trial else "only in a fresh process, after"


def is_related(test: str, scope: str) -> bool:
    """A result for a whole file speaks for a test within it, too."""
    return is_within(test, scope) or is_within(scope, test)
