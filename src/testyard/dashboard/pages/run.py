"""A run: why it is red, where its time went, and what became of each test."""

from typing import Any

from msgspec import Struct, structs

from testyard.core.model.results import Outcome, Result
from testyard.dashboard.logs import Log, Output, logs_of, outputs_of
from testyard.dashboard.queries import results
from testyard.dashboard.queries.results import FAILURES, Wanted
from testyard.dashboard.run_view import RunView
from testyard.dashboard.timeline import timeline
from testyard.dashboard.visit import Page, Visit, missing

TESTS_A_PAGE = 100
_FAILURES_SHOWN = 50
_FLAKY_SHOWN = 10
_TAILS_SHOWN = 4


class Case(Struct, frozen=True):
    """A result, with all that helps to understand it."""

    result: Result
    label: str
    command: str | None
    outputs: list[Output]
    logs: list[Log]  # of its shard

    @property
    def leading(self) -> Output | None:
        return next((one for one in self.outputs if one.is_leading), None)

    @property
    def log_address(self) -> dict[str, object] | None:
        """Of its own output, or if it printed nothing, of its shard's last log."""
        if found := self.leading or next(iter(self.outputs), None):
            return found.address
        written = (log for log in self.logs if log.size)
        last = max(written, key=lambda log: log.attempt.number, default=None)
        return last.address if last else None


class _Cases:
    def __init__(self, view: RunView) -> None:
        self._view = view
        self._logs: dict[str, list[Log]] = {}

    def of(self, result: Result, label: str = "") -> Case:
        if result.shard not in self._logs:
            own = (one for one in self._view.attempts if one.shard == result.shard)
            self._logs[result.shard] = [log for one in own for log in logs_of(one)]
        logs = self._logs[result.shard]
        return Case(result, label, self._view.reproduce(result), outputs_of(result, logs), logs)


def overview(view: RunView, most_failures: int) -> dict[str, Any]:
    counts, cases = view.counts(), _Cases(view)
    failed = sum(counts.get(outcome, 0) for outcome in FAILURES)
    failures = view.results(Wanted(outcomes=FAILURES), 0, most_failures) if failed else []
    groups = [
        (group.cause, [cases.of(one.result, one.label) for one in group.failures])
        for group in view.triage(failures)
    ]
    only_flaky = Wanted(outcomes=[Outcome.FLAKY])
    return {
        "run": view,
        "counts": counts,
        "failed": failed,
        "groups": groups,
        "unshown": failed - sum(len(group) for _, group in groups),
        "flaky": view.results(only_flaky, 0, _FLAKY_SHOWN) if Outcome.FLAKY in counts else [],
        "timeline": timeline(view, _failed_shards(view) if failed else set()),
    }


def _failed_shards(view: RunView) -> set[str]:
    if view.live:
        return {name for name, shard in view.shards.items() if shard.failed}
    with view.board.database.read() as connection:
        return results.failed_shards(connection, view.id)


def summary(visit: Visit) -> Page:
    view = RunView(visit.board, visit.params.number)
    running = [one for one in view.attempts if one.is_active and view.began(one)]
    tails = [log for one in running[:_TAILS_SHOWN] for log in logs_of(one)[:1]]
    return Page("run.html", overview(view, _FAILURES_SHOWN) | {"tails": tails})


def tests(visit: Visit) -> Page:
    params, view = visit.params, RunView(visit.board, visit.params.number)
    narrowed = Wanted(stage=params.stage, text=params.q)
    counts = view.counts(narrowed)
    outcomes = [params.outcome] if params.outcome else ()
    wanted = structs.replace(narrowed, outcomes=outcomes, slowest_first=bool(params.sort))
    return Page(
        "run_tests.html",
        {
            "run": view,
            "counts": counts,
            "total": counts.get(params.outcome, 0) if params.outcome else sum(counts.values()),
            "results": view.results(wanted, (params.page - 1) * TESTS_A_PAGE, TESTS_A_PAGE),
            "size": TESTS_A_PAGE,
        },
    )


def result(visit: Visit) -> Page:
    params, view = visit.params, RunView(visit.board, visit.params.number)
    found = view.results(Wanted(stage=params.stage, test=params.id or ""), 0, 1)
    if not found:
        raise missing(f"test {params.id or 'without an id'} in run {view.id}")
    label = next((group.failures[0].label for group in view.triage(found)), "")
    return Page("result.html", {"run": view, "case": _Cases(view).of(found[0], label)})
