"""A failure stands on its tree until the test passes after the tests that came before it."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct, structs

from testyard.core.engine.ledger import Ledger
from testyard.core.engine.state import RunState
from testyard.core.engine.verdict import Ledgers, by_stage
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import PASSES, Outcome, Remark, Report, Result, Severity, is_outage
from testyard.core.model.run import Run
from testyard.core.model.units import count
from testyard.core.store.database import Database
from testyard.core.store.failures import Failures, failures_on_tree, unfinished_on_tree
from testyard.core.store.history import load_history
from testyard.core.store.runs import Runs
from testyard.worker.ids import narrowest_of, reach_of, scopes_of
from testyard.worker.job import FAILURES, Suspect

_FLAKY_FOR = 30 * 86400  # a test that has flaked twice within this time is known to be flaky

Company = tuple[str, ...]  # tests, as one process ran them


class Earlier(Struct, frozen=True):
    """A test's failure in an earlier run."""

    run: int
    reason: str
    company: Company = ()
    before: int = 0  # how many tests of the company stand before it
    ended_process: bool = False


Standing = dict[str, Earlier]  # by test


def load_standing(database: Database, run: Run) -> dict[str, Standing]:
    """By stage. A test that is known to be flaky needs no company."""
    with database.read() as connection:
        changes = failures_on_tree(connection, run)
    for state, report in unfinished_reports(database, run):
        reports = by_stage(state.run.plan, report)
        changes += (
            (state.run.id, one.name, failures_of(one, state.ledgers, reports[one.name].results, {}))
            for one in state.run.plan.stages
        )
    standing: dict[str, Standing] = defaultdict(dict)
    for number, name, change in changes:
        found = standing[name]
        for test in change.lifted:
            found.pop(test, None)
        for test, failure in change.new.items():
            company = change.companies[failure.company]
            if test in found and found[test].before > failure.before:  # it failed in its trial
                found[test] = structs.replace(found[test], run=number, reason=failure.reason)
            else:
                place = company, failure.before, failure.ended_process
                found[test] = Earlier(number, failure.reason, *place)
    with database.read() as connection:
        for stage in (one for one in run.plan.stages if standing.get(one.name)):
            known = load_history(connection, run.provenance.repository, stage.hardware, ["flakes"])
            found = standing[stage.name]
            for test, times in known.flakes.items():
                if test in found and len(times) > 1 and time.time() - times[0] < _FLAKY_FOR:
                    found[test] = Earlier(found[test].run, found[test].reason)
    return dict(standing)


def unfinished_reports(database: Database, run: Run) -> list[tuple[RunState, Report]]:
    """Of the runs on the same tree that were killed, or are still under way."""
    runs = Runs(database)
    with database.read() as connection:
        numbers = unfinished_on_tree(connection, run)
    states = (RunState(runs.get(one), runs.attempts(one), cancelled=False) for one in numbers)
    return [(state, state.report()) for state in states]


def failures_of(
    stage: StagePlan, ledgers: Ledgers, results: list[Result], standing: Standing
) -> Failures:
    """What the stage's results add to the failures that stand, and what they lift."""
    own = [ledgers[shard.name] for shard in stage.shards]
    # A crash or a hang at exit stands as a failure of the last test that passed before it.
    failed = {test: one.message for ledger in own for test, one in ledger.bad_endings.items()}
    # So does a test that no attempt got through, since it may hang only after the others.
    failed |= {t: "it never ended" for one in own for t in one.need_company if t not in one.tries}
    failed |= {r.id: r.reason for r in results if r.outcome.is_failure and not is_outage(r.reason)}
    passed = {one.id for one in results if standing and one.outcome in PASSES} - failed.keys()
    sequences = [one for ledger in own for one in ledger.sequences]
    if benchmarks := stage.benchmarks:  # each has its own servers, and none is reused
        failed = {test: why for test, why in failed.items() if test not in benchmarks}
        sequences = [[test for test in one if test not in benchmarks] for one in sequences]
    found = {test: Earlier(0, reason) for test, reason in failed.items()}
    suspects, companies = as_suspects(found | _with_company(failed, sequences))
    enders = {test for ledger in own for test in _process_enders(ledger)}
    new = {t: dataclasses.replace(s, ended_process=t in enders) for t, s in suspects.items()}
    lifted = _lifted(passed & standing.keys(), standing, sequences)
    lifted |= _collected_again(standing, results)
    return Failures(new, companies, tuple(sorted(lifted)))


def _process_enders(ledger: Ledger) -> Iterator[str]:
    for test in ledger.failing:
        failures = (one for one in ledger.tries[test] if one.outcome in FAILURES)
        if any(one.restart or one.outcome != "failed" for one in failures):
            yield test


def _collected_again(standing: Standing, results: list[Result]) -> set[str]:
    """The files that could not be collected, and whose tests have now run."""
    if not (files := standing and standing.keys() - {one.id for one in results}):
        return set()
    ran = {scope for one in results if one.attempts for scope in scopes_of(one.id)[1:]}
    return {file for file in files if reach_of(file) in ran}


def _with_company(failed: Mapping[str, str], sequences: Iterable[list[str]]) -> Standing:
    """Of several tries, each test gets the company of that which came latest in its process."""
    found: Standing = {}
    for sequence in sequences if failed else ():
        places = {test: at for at, test in enumerate(sequence) if test in failed}
        company = tuple(sequence[: max(places.values(), default=0) + 1])
        for test, at in places.items():
            if test not in found or at > found[test].before:
                found[test] = Earlier(0, failed[test], company, at)
    return found


def _lifted(passed: set[str], standing: Standing, sequences: Iterable[list[str]]) -> set[str]:
    """Only a test's last try counts, since that is the one that passed."""
    had_company: dict[str, bool] = {}
    for sequence in sequences if passed else ():
        seen: set[str] = set()
        for test in sequence:
            if test in passed:
                had_company[test] = seen.issuperset(standing[test].company[: standing[test].before])
            seen.add(test)
    return {test for test in had_company if had_company[test]}


def unlifted(
    stage: str, results: list[Result], standing: Standing, failures: Failures
) -> Iterator[Remark]:
    def listed(tests: list[str]) -> str:
        return "\n".join(f"{test} failed in run {standing[test].run}" for test in tests[:10])

    left = standing.keys() - failures.lifted - failures.new.keys()
    if passes := [one.id for one in results if one.id in left and one.outcome is Outcome.PASSED]:
        message = f"{count(len(passes), 'test')} passed without the company in which it failed"
        yield Remark(Severity.NOTE, f"{message}, so the failure stands", stage, listed(passes))
    if skips := [test for test in untested(results, standing) if test in left]:
        message = f"skipped {count(len(skips), 'test')} whose failure stands on this tree"
        fix = "If that is meant, run once with --accept-lost."
        yield Remark(Severity.INCOMPLETE, message, stage, f"{listed(skips)}\n{fix}")


def untested(results: list[Result], standing: Standing) -> list[str]:
    """The failures that stand, and whose tests now skip."""
    skipped = {one.id for one in results if standing and one.outcome is Outcome.SKIPPED}
    return [test for test in standing if narrowest_of(test, skipped)]


def with_cut_short(standing: Standing, ledger: Ledger) -> Standing:
    """Adds the tests in which an attempt ended. One that was in its trial keeps its company."""
    failed = dict.fromkeys(ledger.need_company, "")
    failed |= {test: one.reason for test, one in ledger.cut_short.items()}
    found = _with_company(failed, ledger.sequences)
    return standing | {
        test: one
        for test, one in found.items()
        if test not in standing or one.before > standing[test].before
    }


def seconds_of_company(ledger: Ledger) -> float:
    """That the next attempt spends on tests that have run already."""
    owed = (one for test, one in with_cut_short({}, ledger).items() if test not in ledger.tries)
    again = {test for one in owed for test in one.company[: one.before]}
    withdrawn = (one for test, one in ledger.withdrawn_seconds.items() if test not in ledger.tries)
    kept = (ledger.tries[test][-1].seconds for test in again if test in ledger.tries)
    return sum(withdrawn) + sum(kept)


def as_suspects(standing: Standing) -> tuple[dict[str, Suspect], tuple[Company, ...]]:
    """Each company once, since a thousand tests can fail in the same one."""
    companies = {id(one.company): one.company for one in standing.values()}
    place = {key: at for at, key in enumerate(companies)}
    suspects = {
        test: Suspect(one.reason, place[id(one.company)], one.before, one.ended_process)
        for test, one in standing.items()
    }
    return suspects, tuple(companies.values())
