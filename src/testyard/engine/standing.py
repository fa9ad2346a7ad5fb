"""A failure stands on its tree until the test passes after the tests that came before it."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from testyard.engine.ledger import Ledger
from testyard.engine.state import RunState
from testyard.engine.verdict import Ledgers, by_stage
from testyard.model.causes import outside_cause
from testyard.model.plan import StagePlan
from testyard.model.results import Outcome, Remark, Report, Result, Severity
from testyard.model.run import Run
from testyard.model.units import count
from testyard.store.database import Database
from testyard.store.failures import Failure, Failures, failures_on_tree, unfinished_on_tree
from testyard.store.history import load_history
from testyard.store.runs import Runs
from testyard.worker.job import Suspect

_FLAKY_FOR = 30 * 86400  # a test that has flaked twice within this time is known to be flaky
_PASSES = (Outcome.PASSED, Outcome.FLAKY)

Company = tuple[str, ...]  # tests, as one process ran them


class Earlier(Struct, frozen=True):
    """A test's failure in an earlier run."""

    run: int
    reason: str
    company: Company = ()
    before: int = 0  # how many tests of the company stand before it


Standing = dict[str, Earlier]  # by test


def load_standing(database: Database, run: Run) -> dict[str, Standing]:
    """By stage, without the failures of tests that are known to be flaky."""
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
                found[test] = Earlier(
                    number, failure.reason, found[test].company, found[test].before
                )
            else:
                found[test] = Earlier(number, failure.reason, company, failure.before)
    with database.read() as connection:
        for stage in (one for one in run.plan.stages if standing.get(one.name)):
            known = load_history(connection, run.provenance.repository, stage.hardware, ["flakes"])
            for test, times in known.flakes.items():
                if len(times) > 1 and time.time() - times[0] < _FLAKY_FOR:
                    standing[stage.name].pop(test, None)
    return dict(standing)


def unfinished_reports(database: Database, run: Run) -> list[tuple[RunState, Report]]:
    """Of the runs on the same tree that were killed, or are still under way."""
    runs = Runs(database)
    with database.read() as connection:
        numbers = unfinished_on_tree(connection, run)
    states = (RunState(runs.get(one), runs.attempts(one), cancelled=False) for one in numbers)
    return [(state, state.report()) for state in states]


def failures_of(
    stage: StagePlan, ledgers: Ledgers, results: Iterable[Result], standing: Standing
) -> Failures:
    """What the stage's results add to the failures that stand, and what they lift."""
    failed: dict[str, str] = {}
    passed = set()
    for one in results:
        if one.outcome.is_failure and not outside_cause(one.reason, one.detail):
            failed[one.id] = one.reason
        elif one.id in standing and one.outcome in _PASSES:
            passed.add(one.id)
    sequences = [one for shard in stage.shards for one in ledgers[shard.name].sequences]
    if benchmarks := stage.benchmarks:  # each has its own servers, and none is reused
        sequences = [[test for test in one if test not in benchmarks] for one in sequences]
    suspects, companies = as_suspects(_with_company(failed, sequences))
    new = {test: Failure(one.reason, one.company, one.before) for test, one in suspects.items()}
    return Failures(new, companies, tuple(sorted(_lifted(passed, standing, sequences))))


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


def unlifted(results: list[Result], standing: Standing, failures: Failures) -> Iterator[Remark]:
    lifted = set(failures.lifted)
    passes = [one for one in results if one.id in standing and one.outcome is Outcome.PASSED]
    if passes := [one for one in passes if one.id not in lifted]:
        message = (
            f"{count(len(passes), 'test')} passed without some that came before when it failed"
        )
        detail = "\n".join(f"{one.id} failed in run {standing[one.id].run}" for one in passes[:10])
        yield Remark(Severity.NOTE, f"{message}, so the failure stands", passes[0].stage, detail)


def cut_short(ledger: Ledger) -> Standing:
    """The tests that had failed when their attempt ended, and will run again."""
    failed = {test: one.reason for test, one in ledger.cut_short.items()}
    return _with_company(failed, ledger.sequences)


def as_suspects(standing: Standing) -> tuple[dict[str, Suspect], tuple[Company, ...]]:
    """Each company once, since a thousand tests can fail in the same one."""
    companies = {id(one.company): one.company for one in standing.values()}
    place = {key: at for at, key in enumerate(companies)}
    suspects = {t: Suspect(s.reason, place[id(s.company)], s.before) for t, s in standing.items()}
    return suspects, tuple(companies.values())
