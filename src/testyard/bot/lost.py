"""The tests that the base's latest runs passed, and a pull request's run did not run."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import PurePosixPath

from testyard.bot.drops import configures_pytest
from testyard.bot.served import Served
from testyard.bot.standing import runs_whole_stages
from testyard.engine.lost import left_out_by
from testyard.engine.verdict import StageReport, by_stage
from testyard.model.pipeline import Fault, Loss, Order, Pipeline
from testyard.model.plan import Plan, StagePlan
from testyard.model.results import Outcome, Report, Result, Verdict
from testyard.model.run import Run
from testyard.store import baselines, pipelines, sightings
from testyard.store.runs import Runs
from testyard.store.sightings import SeenPull
from testyard.worker.ids import file_of, scopes_of

_PASSES = (Outcome.PASSED, Outcome.FLAKY, Outcome.REUSED)
_RUNS_READ = 5  # of one stage, if the latest did not finish it
_MOST_KEPT = 1000  # of one stage's fault


def losses_of(served: Served, pipeline: Pipeline, plan: Plan, report: Report) -> list[Loss] | None:
    """None if the base has had no run to compare with."""
    if not runs_whole_stages(plan, report):
        return []
    comparison = _Comparison(served, pipeline, plan, report)
    losses = list(comparison.losses())
    return losses if comparison.has_base else None


def faults_of(order: Order, losses: Iterable[Loss]) -> list[Fault]:
    held = {} if order.selection.accept_lost else _unexcused(losses)
    return [Fault(stage, tests[:_MOST_KEPT], is_loss=True) for stage, tests in held.items()]


def accepted_in(order: Order, losses: Iterable[Loss]) -> dict[str, tuple[str, ...]]:
    return _unexcused(losses) if order.selection.accept_lost else {}


def _unexcused(losses: Iterable[Loss]) -> dict[str, tuple[str, ...]]:
    tests = defaultdict(list)
    for loss in losses:
        if not loss.excuse:
            tests[loss.stage].append(loss.test)
    return {stage: tuple(some) for stage, some in tests.items()}


class _Comparison:
    def __init__(self, served: Served, pipeline: Pipeline, plan: Plan, report: Report) -> None:
        assert pipeline.tested and pipeline.tested.base
        self._served = served
        self._order = pipeline.order
        self._tested = pipeline.tested
        self._base = pipeline.tested.base
        self._stages = {one.name: one for one in plan.stages}
        self._reports = by_stage(plan, report)
        self._run = cache(Runs(served.database).get)
        self._differences = cache(lambda *commits: set(served.mirror.differences(*commits)))
        self._left_out = cache(lambda name: left_out_by(self._stages[name]))
        self._is_ancestor = cache(served.mirror.is_ancestor)
        self._accepted = cache(self._find_accepted)
        self._passed_on = cache(self._find_passed_on)
        with served.database.read() as connection:
            self.has_base = bool(baselines.latest_runs(connection, served.key, self._order.branch))

    def losses(self) -> Iterator[Loss]:
        final = [name for name, one in self._stages.items() if self._is_final(one)]
        for name in dict.fromkeys((*final, *self._tested.withdrawn)) if self.has_base else ():
            own = self._reports.get(name, StageReport([], []))
            results = {one.id: one for one in own.results}
            for test, (run, before) in self._passes_of_base(name).items():
                if before.stage.allow_failure and own.verdict is not Verdict.PASSED:
                    continue
                if fate := _fate(test, results, name in self._stages):
                    yield Loss(name, test, run.id, fate, self._excuse(test, run, before, results))

    def _is_final(self, stage: StagePlan) -> bool:
        """Any other keeps the run from passing, and is compared when it does."""
        own = self._reports[stage.name]
        is_short = any(one.outcome is Outcome.NOT_RUN for one in own.results)
        is_spoilt = (is_short or own.verdict is Verdict.FAILED) and not stage.stage.allow_failure
        return stage.whole and not (is_spoilt or stage.pool.simulated)

    def _passes_of_base(self, name: str) -> dict[str, tuple[Run, StagePlan]]:
        """A run that was cut short says nothing of the tests that it did not reach."""
        served = self._served
        passes: dict[str, tuple[Run, StagePlan]] = {}
        settled: set[str] = set()
        with served.database.read() as connection:
            runs = baselines.runs_of_stage(connection, served.key, self._order.branch, name)
        earlier = (number for number, commit in runs if self._is_ancestor(commit, self._base))
        for _, number in zip(range(_RUNS_READ), earlier, strict=False):
            with served.database.read() as connection:
                outcomes = baselines.outcomes(connection, number, name)
            run = self._run(number)
            stage = next(one for one in run.plan.stages if one.name == name)
            reached = {test for test, one in outcomes.items() if one is not Outcome.NOT_RUN}
            passes |= {t: (run, stage) for t in sorted(reached - settled) if outcomes[t] in _PASSES}
            settled |= reached
            if stage.whole and len(reached) == len(outcomes):
                break
        return passes

    def _excuse(self, test: str, run: Run, before: StagePlan, results: Mapping[str, Result]) -> str:
        now, tested = self._stages.get(before.name), self._tested
        path = _path_of(before, test)
        has_file = not before.stage.is_command
        if has_file and self._is_edited(path, self._base, tested.commit):
            return "the change edits its file"
        if before.stage.allow_failure or before.pool.simulated:
            return "its stage does not count"
        if has_file and (path, test) in self._passed_on(before.hardware):
            return "it passed in another stage on the same hardware"
        if (before.name, test) in self._accepted(run.created):
            return "its loss was accepted"
        commit = run.provenance.commit or self._base
        if has_file and self._is_edited(path, commit, self._base) and not self._may_hide_tests:
            return "the base has edited its file since"
        if now and not tested.drops and self._left_out(now.name)(test, results.get(test)):
            return "the base has left it out since"
        return ""

    def _is_edited(self, path: str, before: str, after: str) -> bool:
        paths = self._differences(before, after)
        return path in paths or any(f"{one}/" in paths for one in PurePosixPath(path).parents)

    @cached_property
    def _may_hide_tests(self) -> bool:
        paths = self._differences(self._base, self._tested.commit)
        return bool(self._tested.drops) or any(map(configures_pytest, paths))

    def _find_passed_on(self, hardware: str) -> set[tuple[str, str]]:
        """With their files, since stages with different roots can have equal ids."""
        return {
            (_path_of(stage, one.id), one.id)
            for stage in self._stages.values()
            if stage.hardware == hardware and not stage.stage.allow_failure
            for one in self._reports[stage.name].results
            if one.outcome in _PASSES
        }

    def _find_accepted(self, since: float) -> set[tuple[str, str]]:
        """For this commit or tree, or in a pull request that was merged after the base's run."""
        accepted = set()
        for one, seen in self._acceptances:
            is_merged = seen.head == one.order.head and (seen.merged or 0) > since
            if is_merged or one.order.head == self._order.head or one.tree == self._tested.tree:
                by_name = one.conclusion.accepted.items()
                accepted |= {(name, test) for name, tests in by_name for test in tests}
        return accepted

    @cached_property
    def _acceptances(self) -> list[tuple[Pipeline, SeenPull]]:
        key = self._served.key
        with self._served.database.read() as connection:
            found = pipelines.accepting(connection, key, self._order.branch)
            return [(p, sightings.load(connection, key, SeenPull, p.order.pull)) for p in found]


def _path_of(stage: StagePlan, test: str) -> str:
    return posixpath.normpath(posixpath.join(stage.stage.root_of_test(test), file_of(test)))


def _fate(test: str, results: Mapping[str, Result], has_stage: bool) -> str:
    """What became of it, if it did not run."""
    # A module that skips at import has one result for all its tests.
    result = next(filter(None, map(results.get, scopes_of(test))), None)
    if result is None or (result.outcome in _PASSES and result.id != test):
        return "not collected" if has_stage else "its stage did not run"
    if result.outcome in _PASSES:
        return ""
    return f"{result.outcome}: {result.reason}" if result.reason else str(result.outcome)
