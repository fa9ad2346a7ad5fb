"""Proposes a waiver for each flaky test, and for what a culprit broke if no revert applies."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import partial

from testyard.bot.context import RepoContext
from testyard.bot.incidents.history import BranchHistory, State
from testyard.bot.incidents.model import MASS, Failure, Incident
from testyard.bot.incidents.text import evidence, failure_list, link
from testyard.bot.repairs import repair, revert
from testyard.bot.repairs.proposal import Proposal
from testyard.bot.store import baselines, incidents, repairs
from testyard.bot.waivers.editing import Wanted, add
from testyard.core.model.results import Outcome
from testyard.core.model.units import count
from testyard.core.report.text import inline_code, one_line
from testyard.slowdowns.model import Cause
from testyard.slowdowns.store import find_bisections

_TERM = timedelta(30)
_MENDED = 12  # passes in a row, which a test that fails one time in three has in 0.8% of cases
_LEFT_OUT = (Outcome.WAIVED, Outcome.SKIPPED, Outcome.XFAILED, Outcome.UNFIT)


def proposals(repo: RepoContext, branch: str, tip: str) -> Iterator[Proposal]:
    with repo.database.read() as connection:
        found = [one for one in incidents.recent(connection, repo.key) if one.branch == branch]
        earlier = repairs.find(connection, repository=repo.key) if found else []
    history, today = BranchHistory(repo, branch), datetime.now(UTC).date()
    merged = {one.incident for one in earlier if one.state is repair.State.MERGED}
    flaky: dict[str, dict[str, Incident]] = {}  # by test and stage: the first that still counts
    for incident in found:
        if not (failures := waivable(incident, found)) or until_of(incident) < today:
            continue
        assert incident.answer
        test, stage = failures[0].test, failures[0].stage
        if incident.answer.conclusion is not Cause.FLAKY:
            # It is untold again for a moment when it takes over another's failures.
            is_known = incident.is_told or any(one.incident == incident.id for one in earlier)
            if is_known and revert.is_ruled_out(repo, incident):
                yield _proposal(repo, revert.key_of(incident), [(incident, f) for f in failures])
            continue
        is_first = incident.id not in merged and stage not in flaky.get(test, ())
        if is_first and not is_over(_outcomes_since(repo, history, incident)):
            flaky.setdefault(test, {})[stage] = incident
    for test, stages in flaky.items():
        covered = [(one, one.failures[0]) for one in stages.values()]
        yield _proposal(repo, f"flaky test {repo.server.mask.text(test)!a}", covered)


def waivable(incident: Incident, others: Iterable[Incident]) -> list[Failure]:
    """A flaky test's incident closes when it passes by luck, so that says nothing."""
    answer = incident.answer
    if not answer or incident.same_as or incident.is_outage or incident.is_mass:
        return []
    beside = [f for one in others if one.run == incident.run for f in one.failures]
    beside += incident.failures
    if len({one.test for one in beside}) > MASS:
        return []
    covered = {
        Cause.FLAKY: incident.failures[:1],  # No other was run again.
        Cause.CULPRIT: incident.standing,
        Cause.PAIR: incident.standing,
    }
    # An outage looks like a flaky test, or like the fault of the first commit that meets it.
    return [one for one in covered.get(answer.conclusion, ()) if not one.mentions_outage]


def until_of(incident: Incident) -> date:
    return datetime.fromtimestamp(incident.opened, UTC).date() + _TERM


def is_over(outcomes: Iterable[Outcome | None]) -> bool:
    """Whether a flaky test has been waived, removed or mended. None stands for a run without it."""
    passes = 0
    for outcome in outcomes:
        if outcome is None or outcome in _LEFT_OUT:
            return True
        has_failed = outcome.is_failure or outcome is Outcome.FLAKY
        if (passes := 0 if has_failed else passes + (outcome is Outcome.PASSED)) >= _MENDED:
            return True
    return False


def _outcomes_since(
    repo: RepoContext, history: BranchHistory, incident: Incident
) -> Iterator[Outcome | None]:
    """In the later runs of its stage, oldest first."""
    failure = incident.failures[0]
    with repo.database.read() as connection:
        whole = baselines.whole_runs(connection, repo.key, incident.branch, failure.stage)
        later = {one.id: one.commit for one in whole if one.id > (incident.run or 0)}
        found = baselines.precedents(connection, list(later), failure.stage, failure.test)
    outcomes = {one.run: one.outcome for one in found}
    for run in sorted(later):
        tells = run in outcomes or history.state_in(failure, run) is State.OFF
        if tells and history.is_ancestor(incident.bad, later[run]):
            yield outcomes.get(run)


def _proposal(repo: RepoContext, key: str, covered: Sequence[tuple[Incident, Failure]]) -> Proposal:
    first, failures = covered[0][0], [failure for _, failure in covered]
    assert first.answer
    tests = tuple(dict.fromkeys(one.test for one in failures))
    named = one_line(repo.server.mask.text(tests[0]), 150)
    title = f"Waive {named if len(tests) == 1 else count(len(tests), 'test')}"
    why = "It is flaky."
    if culprit := first.answer.commit:
        why = f"The cause is {culprit[:10]}, and I have no revert to offer."
    blocks = [
        f"This waives, on {inline_code(first.branch)} and until {until_of(first)}:",
        failure_list(failures),
        f"{why} A waiver drops a test, so this pull request runs only once a writer has "
        "commented `/bot run`.",
    ]
    for incident in {one.id: one for one, _ in covered}.values():
        with repo.database.read() as connection:
            found = find_bisections(connection, id=incident.bisection or 0)
        page = link(f"incident {incident.id}", repo.page_of_incident(incident.id))
        blocks += [*(evidence(incident, one) for one in found), f"This is {page}."]
    wanted = [Wanted(f.stage, f.test, _reason(repo, one), until_of(one)) for one, f in covered]
    return Proposal(
        kind="waive",
        key=key,
        subjects=tests,
        incident=first.id,
        tell=first.pulls.get(culprit or ""),
        title=title,
        body="\n\n".join(blocks),
        message=f"{title}\n\n{why}",
        stages=tuple(dict.fromkeys(one.stage for one in failures)),
        edit=partial(add, repo.starter, wanted),
    )


def _reason(repo: RepoContext, incident: Incident) -> str:
    culprit, address = incident.answer and incident.answer.commit, repo.forge.address
    commit = f"{address.url.rstrip('/')}/{address.name}/commit/{culprit or incident.bad}"
    what = f"broken by {culprit[:10]}" if culprit else "flaky"
    return f"{what}, {repo.page_of_incident(incident.id) or commit}"
