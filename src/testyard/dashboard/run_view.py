"""One run as its pages show it, alike whether it has ended or goes on."""

from collections import Counter
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from msgspec import Struct

from testyard.bot.triage import FailureGroup, triage
from testyard.core.model.metrics import Comparison
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Miss, Outcome, Remark, Report, Result, Severity, Verdict
from testyard.core.model.run import Attempt, Purpose, ShardProgress
from testyard.core.report.affected import StageAccount, accounts_of
from testyard.core.report.metrics import comparisons_of
from testyard.core.report.terminal import pinned_commit, reproduce
from testyard.core.store.accounts import find_misses, load_units
from testyard.core.store.branches import earlier_runs
from testyard.core.store.results import load_stage_results
from testyard.core.store.runs import Runs
from testyard.dashboard.page import PageRequest, missing
from testyard.dashboard.queries import results as result_pages
from testyard.dashboard.queries import runs
from testyard.dashboard.queries.results import ResultFilter
from testyard.dashboard.sources import Sources

_BENCHMARKS_SHOWN = 40
_URGENCY = ("failed", "incomplete", "stalled", "running", "waiting", "nothing_ran", "passed")


class StageLine(Struct, frozen=True, kw_only=True):
    name: str
    state: str
    hardware: str
    tests: int
    failed: int
    plan: StagePlan | None  # an imported run has none
    done: int | None = None  # while the run goes on
    activity: str = ""
    longest: float = 0
    queued: float = 0
    gpu_seconds: float = 0
    saved: float = 0  # by reuse
    gpu_saved: float = 0


class RunView:
    def __init__(self, sources: Sources, run_id: int, is_saved: bool = False) -> None:
        self.sources, self._is_saved = sources, is_saved
        self.id = run_id
        with sources.database.read() as connection:
            if not (row := runs.get(connection, run_id)):
                raise missing(f"run {run_id}")
        self.row = row
        self.state = row.state
        self.repository = row.provenance.repository
        self.attempts = Runs(sources.database).attempts(run_id)
        is_live = row.verdict is None
        is_stalled = self.state == "stalled"
        self.live = sources.live_run(run_id, self.attempts, is_stalled) if is_live else None
        if not is_live:
            sources.live_runs.forget(run_id)
        self.seconds = self.live.report.seconds if self.live else row.seconds or 0

    @cached_property
    def title(self) -> str:
        found = self.sources.clone(self.repository).commits([self.row.head])
        return next((commit.title for commit in found.values()), "")

    @property
    def plan(self) -> Plan:
        return self.sources.run(self.id).plan

    @cached_property
    def planned(self) -> dict[str, StagePlan]:
        return {stage.name: stage for stage in self.plan.stages}

    def may_fail(self, stage: str) -> bool:
        return stage in self.planned and self.planned[stage].config.allow_failure

    @property
    def has_allowed_failures(self) -> bool:
        """Once it has ended."""
        if self.live or not any(map(self.may_fail, self.planned)):
            return False
        return any(one.state in ("failed", "incomplete") for one in self.stages())

    def counts(self, wanted: ResultFilter | None = None) -> dict[Outcome, int]:
        wanted = wanted or ResultFilter()
        if self.live:
            found = Counter(map(attrgetter("outcome"), wanted.among(self.live.report.tests)))
        else:
            with self.sources.database.read() as connection:
                found = result_pages.counts(connection, self.id, wanted)
        return {outcome: found[outcome] for outcome in Outcome if found[outcome]}

    def results(self, wanted: ResultFilter, start: int, limit: int) -> list[Result]:
        if self.live:
            found = wanted.among(self.live.report.tests)
            return sorted(found, key=wanted.rank)[start : start + limit]
        with self.sources.database.read() as connection:
            home = self.sources.database.home
            return result_pages.page(connection, home, self.id, wanted, start, limit)

    def triage(self, results: list[Result], most: int) -> list[FailureGroup]:
        """Against what was known when it began, or to a pull request's comment when it ended."""
        origin, folder = self.row.provenance, self.sources.clone(self.repository).folder
        if not any(one.outcome.is_failure for one in results):
            return []
        until = self.row.created + (self.seconds if origin.change else 0)
        with self.sources.database.read() as connection:
            known = earlier_runs(connection, folder, origin, until)
            return triage(connection, known, results, bool(origin.change), most)

    def comparisons(self) -> list[tuple[Result, list[Comparison]]]:
        """Of its benchmarks with their baselines."""
        limited = [(stage.name, test) for stage in self.plan.stages for test in stage.thresholds]
        wanted = (ResultFilter(stage=name, test=test) for name, test in limited[:_BENCHMARKS_SHOWN])
        found = tuple(one for each in wanted for one in self.results(each, 0, 1))
        report = Report(verdict=Verdict.INCOMPLETE, tests=found)
        return comparisons_of(self.plan, report)

    def accounts(self) -> list[StageAccount]:
        with self.sources.database.read() as connection:
            units = load_units(connection, self.id)
        return accounts_of(self.plan, units)

    def misses(self) -> tuple[Miss, ...]:
        with self.sources.database.read() as connection:
            return find_misses(connection, run=self.id)

    @cached_property
    def pinned(self) -> str | None:
        """A page that is saved is read when HEAD has moved on."""
        head = None if self._is_saved else self.sources.clone(self.repository).head()
        return pinned_commit(self.row.provenance, head)

    @property
    def folder(self) -> Path | None:
        """Where it was started, if a person started it."""
        is_local = self.row.provenance.purpose is Purpose.LOCAL
        return self.sources.run(self.id).root if is_local else None

    def reproduce(self, result: Result) -> str | None:
        """An imported test may have been no pytest test."""
        stage = self.planned.get(result.stage)
        if not stage or self.row.provenance.purpose is Purpose.IMPORTED:
            return None
        return reproduce(self.plan, stage, result, Path(), self.row.seed, self.pinned)

    def remarks(self) -> list[Remark]:
        """The gravest first. That a stage has not finished is no news while the run goes on."""
        if self.live:
            found = [r for r in self.live.report.remarks if r.severity is not Severity.INCOMPLETE]
        else:
            with self.sources.database.read() as connection:
                found = list(runs.remarks_of(connection, self.id))
        return sorted(found, key=lambda one: list(Severity).index(one.severity))

    def stages(self) -> list[StageLine]:
        """Those that need a look first, and otherwise in the plan's order."""
        places = {name: place for place, name in enumerate(self.planned)}
        lines = self._live_stages() if self.live else self._ended_stages()
        return sorted(lines, key=lambda one: (_URGENCY.index(one.state), places.get(one.name, 0)))

    def _ended_stages(self) -> list[StageLine]:
        with self.sources.database.read() as connection:
            found = load_stage_results(connection, [self.id])[self.id]
        return [
            StageLine(
                name=one.stage,
                state=one.state,
                hardware=one.hardware,
                tests=one.tests,
                failed=one.failed,
                plan=self.planned.get(one.stage),
                longest=one.longest,
                queued=one.queued,
                gpu_seconds=one.gpu_seconds,
                saved=one.reused,
                gpu_saved=one.reused * one.gpus,
            )
            for one in found
        ]

    def _live_stages(self) -> list[StageLine]:
        assert self.live
        lines = []
        for status in self.live.report.stages:
            stage = self.planned[status.name]
            shards = [self.shards[one.name] for one in stage.shards]
            busy = (one.activity for one in shards if one.state == status.state)
            lines.append(
                StageLine(
                    name=status.name,
                    state=status.state,
                    hardware=stage.hardware,
                    tests=sum(one.total for one in shards),
                    failed=sum(one.failed for one in shards),
                    plan=stage,
                    done=sum(one.done for one in shards),
                    activity=next(busy, ""),
                    gpu_seconds=status.gpu_seconds,
                )
            )
        return lines

    @cached_property
    def shards(self) -> dict[str, ShardProgress]:
        """While the run goes on."""
        return {one.name: one for one in self.live.progress.shards} if self.live else {}

    def span(self, attempt: Attempt) -> tuple[float, float] | None:
        """When it held its GPUs. The database learns that only when the attempt ends."""
        if self.live:
            return self.live.spans.get((attempt.shard, attempt.number))
        return (attempt.began, attempt.ended) if attempt.began and attempt.ended else None

    def state_of(self, attempt: Attempt) -> str:
        if not attempt.is_active:
            return "reused" if attempt.is_reused else attempt.state.value
        if self.live and self.shards[attempt.shard].state == "running":
            return "running"
        if self.live and attempt.shard in self.live.ended:
            return "finished"
        return "queued" if self.state == "running" else "silent"


def view_of(request: PageRequest) -> RunView:
    return RunView(request.sources, request.params.number)
