"""The pages of one run: why it is red, where its time went, and what became of each test."""

import base64
import hashlib
import itertools
from functools import cache, partial
from pathlib import Path
from typing import Any

from markupsafe import Markup
from msgspec import Struct, structs

from testyard.bot.triage import LabelledFailure
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Unmatched
from testyard.core.model.results import Outcome, Result
from testyard.dashboard.page import STATIC, Page, PageRequest, missing, templates
from testyard.dashboard.pages.incidents import of_run
from testyard.dashboard.pages.logs import LogFile, PrintedOutput, logs_of, logs_of_shard, outputs_of
from testyard.dashboard.queries import results
from testyard.dashboard.queries.results import FAILURES, ResultFilter
from testyard.dashboard.run_view import RunView, view_of
from testyard.dashboard.sources import Sources
from testyard.dashboard.timeline import timeline_of
from testyard.worker.ids import is_within

_TESTS_A_PAGE = 100
_FAILURES_SHOWN = 50
_FAILURES_GROUPED = 20_000
_CAUSES_LISTED = 300
_LOGS_LINKED = 6
_FLAKY_SHOWN = 10
_TAILS_SHOWN = 4
_FAILURES_IN_FULL = 200
_TESTS_LISTED = 20_000  # a browser is slow beyond this; those that need a look come first


class _ResultDetails(Struct, frozen=True):
    """A result, with all that helps to understand it."""

    view: RunView
    result: Result
    logs: list[LogFile]  # of its shard
    label: str
    is_new: bool | None = None

    @property
    def command(self) -> str | None:
        return self.view.reproduce(self.result)

    @property
    def outputs(self) -> list[PrintedOutput]:
        return outputs_of(self.result, self.logs)

    @property
    def leading(self) -> PrintedOutput | None:
        return next((one for one in self.outputs if one.is_leading), None)

    @property
    def log_address(self) -> dict[str, object] | None:
        """Of its own output, or if it printed nothing, of its shard's last log."""
        if found := self.leading or next(iter(self.outputs), None):
            return found.address
        written = (log for log in self.logs if log.size)
        last = max(written, key=lambda log: log.attempt.number, default=None)
        return last.address if last else None


def summary(request: PageRequest) -> Page:
    view = view_of(request)
    running = [one for one in view.attempts if view.state_of(one) == "running"]
    tails = [log for one in running[:_TAILS_SHOWN] for log in logs_of(one)[:1]]
    with request.database.read() as connection:
        incidents = of_run(connection, view.row)
    return Page("run.html", **_overview(view, _FAILURES_SHOWN), tails=tails, incidents=incidents)


def tests(request: PageRequest) -> Page:
    params, view = request.params, view_of(request)
    narrowed = ResultFilter(stage=params.stage, text=params.q)
    counts = view.counts(narrowed)
    outcomes = [params.outcome] if params.outcome else ()
    wanted = structs.replace(narrowed, outcomes=outcomes, slowest_first=bool(params.sort))
    return Page(
        "run_tests.html",
        run=view,
        counts=counts,
        total=counts.get(params.outcome, 0) if params.outcome else sum(counts.values()),
        results=view.results(wanted, (params.page - 1) * _TESTS_A_PAGE, _TESTS_A_PAGE),
        size=_TESTS_A_PAGE,
        unmatched=_unmatched(view, params.q) if params.q else [],
    )


def _unmatched(view: RunView, text: str) -> list[tuple[str, Unmatched]]:
    """The entries that hold the text, or a test that it names, and that a condition kept out."""
    entries = ((name, one) for one in view.plan.unmatched for name in one.ids)
    found = (
        pair for pair in entries if text.lower() in pair[0].lower() or is_within(text, pair[0])
    )
    return list(itertools.islice(found, _TESTS_A_PAGE))


def result(request: PageRequest) -> Page:
    params, view = request.params, view_of(request)
    found = view.results(ResultFilter(stage=params.stage, test=params.id or ""), 0, 1)
    if not found:
        raise missing(f"test {params.id or 'without an id'} in run {view.id}")
    label = next((group.failures[0].label for group in view.triage(found, 1)), "")
    case = _ResultDetails(view, found[0], logs_of_shard(view, found[0].shard), label)
    return Page("result.html", run=view, case=case)


def write_page(sources: Sources, run_id: int, path: Path) -> None:
    """The run as one file, which asks for nothing else and runs no script."""
    view, style = RunView(sources, run_id, is_saved=True), (STATIC / "style.css").read_text()
    text = templates.get_template("standalone.html").render(
        _overview(view, _FAILURES_IN_FULL),
        results=view.results(ResultFilter(), 0, _TESTS_LISTED),
        style=Markup(style),
        style_digest=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        link=None,
    )
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _overview(view: RunView, most_failures: int) -> dict[str, Any]:
    counts, logs = view.counts(), cache(partial(logs_of_shard, view))

    def details(one: LabelledFailure) -> _ResultDetails:
        return _ResultDetails(view, one.result, logs(one.result.shard), one.label, one.is_new)

    failed = sum(counts.get(outcome, 0) for outcome in FAILURES)
    failures = view.results(ResultFilter(outcomes=FAILURES), 0, _FAILURES_GROUPED) if failed else []
    groups = view.triage(failures, most_failures)
    only_flaky = ResultFilter(outcomes=[Outcome.FLAKY])
    return {
        "run": view,
        "counts": counts,
        "failed": failed,
        "groups": [(one, list(map(details, one.failures))) for one in groups[:_CAUSES_LISTED]],
        "causes": len(groups),
        "ungrouped": failed - len(failures),
        "last_logs": partial(_last_logs, view),
        "flaky": view.results(only_flaky, 0, _FLAKY_SHOWN) if Outcome.FLAKY in counts else [],
        "timeline": timeline_of(view, _failed_shards(view) if failed else set()),
    }


def _last_logs(view: RunView, stage: str) -> list[LogFile]:
    """Of each of the stage's shards, for what has gone wrong outside any test."""
    latest = {one.shard: one for one in view.attempts if one.stage == stage}
    written = ([log for log in logs_of(one) if log.size] for one in latest.values())
    return [logs[0] for logs in itertools.islice(written, _LOGS_LINKED) if logs]


def _failed_shards(view: RunView) -> set[str]:
    if view.live:
        return {name for name, shard in view.shards.items() if shard.failed}
    with view.sources.database.read() as connection:
        return results.failed_shards(connection, view.id)
