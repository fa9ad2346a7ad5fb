"""`/bot status`: where a pull request stands, and what would move it on. It only reads."""

from collections import Counter
from collections.abc import Iterator

from testyard.bot.comment import EXCUSE, listing, paused_pools, standing_faults, started_by
from testyard.bot.context import RepoContext
from testyard.bot.gate import (
    OpenFault,
    decide,
    decide_alone,
    open_faults,
    rerun_command,
    skips_a_failure,
)
from testyard.bot.incidents.model import Incident
from testyard.bot.pipeline import ACTIVE, Pipeline, PipelineEnding
from testyard.bot.pulls import needs_approval
from testyard.bot.store import incidents, last_seen, pipelines
from testyard.bot.store.last_seen import SeenPull
from testyard.core.engine.progress import progress_of
from testyard.core.engine.state import RunState
from testyard.core.model.results import Severity, Verdict
from testyard.core.model.run import Progress
from testyard.core.model.units import count, format_duration
from testyard.core.report.text import code_block, inline_code
from testyard.core.store.pauses import load_pauses
from testyard.core.store.results import load_report
from testyard.core.store.runs import Runs
from testyard.forge.values import PullRequest, StatusState

_RUNS_ROOM, _LIST_ROOM, _COMMAND_ROOM = 5_000, 1_500, 2_500
_WAITS_SHOWN = 8
_STATES = {
    StatusState.SUCCESS: "is green",
    StatusState.PENDING: "is pending",
    StatusState.FAILURE: "is red",
    StatusState.ERROR: "shows an error",
}


def status_comment(repo: RepoContext, pull: PullRequest, seen: SeenPull) -> str:
    if not seen.is_open:
        return f"This pull request is {pull.state}, so it has no gate."
    return "\n\n".join(_Status(repo, pull, seen).blocks())


class _Status:
    def __init__(self, repo: RepoContext, pull: PullRequest, seen: SeenPull) -> None:
        self._repo, self._pull, self._seen = repo, pull, seen
        with repo.database.read() as connection:
            around = pipelines.around(connection, repo.key, seen.head)
            self._pulls = last_seen.open_at(connection, repo.key, seen.head)
            self._active = pipelines.find(connection, ACTIVE, repository=repo.key, pull=pull.number)
            self._pauses = load_pauses(connection, repo.server.pools.values())
            self._incidents = incidents.find(connection, repository=repo.key, is_open=True)
        self._gate = decide(seen.head, self._pulls, around)  # what the forge shows
        self._own = decide_alone(pull.number, seen, around)
        self._faults = open_faults(self._own.spec, around)
        own = [p for p in around if (p.spec.pull, p.spec.head) == (pull.number, seen.head)]
        # The pipeline that the gate goes by, or else the latest, tells which stages there are.
        deciding = [one for one in around if one.run and one.run == self._own.run]
        self._latest = next(iter(deciding or own[::-1] or around[::-1]), None)
        self._report = load_report(repo.database, self._own.run) if self._own.run else None

    def blocks(self) -> Iterator[str]:
        yield from self._heading()
        yield from self._under_way()
        yield from standing_faults(self._faults)
        yield from self._gaps()
        base = self._pull.base_ref
        lines = (_incident(one) for one in self._incidents if one.branch == base)
        yield from listing(f"Open incidents of {inline_code(base)}", lines, _LIST_ROOM)
        yield "#### Next"
        yield from self._advice()

    def _heading(self) -> Iterator[str]:
        gate, own = self._gate, self._own
        state = _STATES[gate.state] if gate else "is not set"
        yield f"### The gate of {self._seen.head[:10]} {state}"
        page = self._repo.page_of((gate or own).run)
        yield inline_code((gate or own).text, 400) + f" ([details]({page}))" * bool(page)
        if gate and gate.ground and not own.ground:
            yield f"That pass is another pull request's. For this one: {inline_code(own.text, 400)}"

    def _under_way(self) -> Iterator[str]:
        found = [(one, self._progress(one.run) if one.run else None) for one in self._active]
        yield from listing("Under way", (self._pipeline(*one) for one in found), _RUNS_ROOM)
        pauses = (pause for _, progress in found if progress for pause in progress.pauses)
        yield from paused_pools(dict.fromkeys(pauses))

    def _progress(self, run: int) -> Progress:
        runs = Runs(self._repo.database)
        state = RunState(runs.get(run), runs.attempts(run))
        state.infer_waits(self._pauses, is_stalled=False)
        return progress_of(state, [])

    def _pipeline(self, pipeline: Pipeline, progress: Progress | None) -> str:
        how = started_by(pipeline.spec) + ", which cannot pass the gate" * (not pipeline.is_full)
        if progress is None:
            return f"- A run that is being prepared, {how}."
        page = self._repo.page_of(pipeline.run)
        name = f"[Run {pipeline.run}]({page})" if page else f"Run {pipeline.run}"
        if pipeline.stopped:
            return f"- {name} is being stopped: {inline_code(pipeline.stopped)}."
        states = Counter(one.state for one in progress.shards)
        facts = [f"{count(number, 'shard')} {state}" for state, number in states.items()]
        if left := progress.seconds_left:
            facts.append(f"about {format_duration(left)} left")
        waits: dict[str, list[str]] = {}
        for shard in (one for one in progress.shards if one.state == "waiting"):
            waits.setdefault(shard.activity, []).append(shard.name)
        lines = [f"  - {inline_code(', '.join(waits[w]))}: waiting {inline_code(w)}" for w in waits]
        return "\n".join([f"- {name}, {how}: {', '.join(facts)}.", *lines[:_WAITS_SHOWN]])

    def _gaps(self) -> Iterator[str]:
        """These name the label or the secrets that a stage was held back for."""
        report, latest = self._report, self._latest
        if not (report and report.verdict is Verdict.INCOMPLETE) or (latest and latest.stopped):
            return
        lines = (
            f"- {inline_code(one.message, 300)} {inline_code(one.detail, 300)}".rstrip()
            for one in report.remarks
            if one.severity in (Severity.INCOMPLETE, Severity.MISUSE)
        )
        yield from listing(f"Why run {self._own.run} is no pass", lines, _LIST_ROOM)

    def _advice(self) -> Iterator[str]:
        pull, seen, own = self._pull, self._seen, self._own
        is_unapproved = pull.is_fork and seen.approved != seen.head
        is_awaited = own.state is StatusState.PENDING and own.run
        if is_awaited or any(one.is_full and not one.stopped for one in self._active):
            yield "Wait for the run to end. `/bot kill` stops it."
        elif own.ground and self._gate and self._gate.ground:
            yield "Nothing is missing: this pull request has passed the gate."
        elif own.ground:
            others = ", ".join(f"#{number}" for number in self._pulls if number != pull.number)
            yield f"This one has passed, but {others} has the same head, and must pass or close."
        elif is_unapproved and seen.is_strangers:
            yield needs_approval(seen.head)
        else:
            yield from self._command(is_unapproved)

    def _command(self, needs_writer: bool) -> Iterator[str]:
        faults, command = self._faults, "/bot run"
        excuses = bool(self._report and skips_a_failure(self._report, faults))
        if faults and self._latest:
            command = rerun_command(faults, self._latest, excuses)
        has_losses = any(one.fault.is_loss for one in faults)
        who = "someone with write access can " * (needs_writer or has_losses)
        if excuses:
            yield EXCUSE
        elif faults and all(map(self._fails_on_base, faults)):
            base = inline_code(self._pull.base_ref)
            yield f"All that failed here also fails on {base}. Once it passes there, {who}comment:"
        elif any(not one.fault.is_loss for one in faults):
            yield f"Push a fix, or run what failed again. For either, {who}comment:"
        elif faults:
            yield f"If the lost tests are meant to go, {who}comment:"
        elif self._is_refused():
            yield "See the comment that says why it was not tested. Then a writer can comment:"
        elif any(self._gaps()):
            yield f"First put right why run {self._own.run} is no pass. Then {who}comment:"
        else:
            yield f"For a full run, {who}comment:"
        yield code_block(command, _COMMAND_ROOM)

    def _fails_on_base(self, one: OpenFault) -> bool:
        red = (incident for incident in self._incidents if incident.branch == self._pull.base_ref)
        failing = {(f.stage, f.test) for incident in red for f in incident.standing}
        return not one.fault.is_loss and failing.issuperset(one.fault.places)

    def _is_refused(self) -> bool:
        """The refusal of a runner's command leaves the gate as it was."""
        own, latest = self._own, self._latest
        if own.run or own.state is StatusState.ERROR or latest is None:
            return not own.run and own.state is StatusState.ERROR
        is_refusal = latest.conclusion.ending is PipelineEnding.ERROR and not latest.run
        return is_refusal and latest.spec.head == self._seen.head and not latest.spec.is_partial


def _incident(incident: Incident) -> str:
    first, *others = incident.standing or incident.failures
    what = inline_code(first.test or first.stage or incident.cause, 200)
    more = f" and {len(others):,} more" * bool(others)
    answer, found = incident.answer, "not explained yet"
    if answer:
        found = f"broken by {answer.commit[:10]}" if answer.commit else str(answer.conclusion)
    return f"- {what}{more}, failing since {incident.bad[:10]}: {found}"
