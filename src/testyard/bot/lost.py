"""The tests that the base's latest runs ran, and a pull request's run did not."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec import Struct

from testyard.bot.context import RepoContext
from testyard.bot.drops import configures_pytest
from testyard.bot.gate import MOST_TESTS, PASSED_OR_REUSED, runs_whole_stages
from testyard.bot.pipeline import Fault, Pipeline, PipelineSpec
from testyard.bot.store import baselines, last_seen, pipelines
from testyard.bot.store.last_seen import SeenPull
from testyard.core.engine.lost import left_out_by, may_define_ctest_tests
from testyard.core.engine.verdict import StageReport, by_stage
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Outcome, Report, Result, Verdict
from testyard.core.model.run import Run
from testyard.core.store.runs import Runs
from testyard.worker.ids import (
    NOT_BUILT,
    file_of,
    narrowest_of,
    scopes_of,
    script_of,
    without_script,
)
from testyard.worker.job import VERIFY

_SOFTWARE = ("image", "setup", "python", "packages", "install")
_MANNER = ("ctest", "env", "args", "launcher", "wrapper", *_SOFTWARE)
_RUNS_READ = 5  # of one stage, if the latest did not finish it


class Loss(Struct, frozen=True):
    """A test that the base's run ran, and a pull request's did not."""

    stage: str
    test: str
    run: int  # the base's
    fate: str  # what became of it
    excuse: str = ""  # why it does not hold the gate


def losses_of(
    repo: RepoContext, pipeline: Pipeline, plan: Plan, report: Report
) -> tuple[list[Loss], list[str]]:
    """And the stages of which the base has had no run to compare with."""
    if not (pipeline.spec.pull and runs_whole_stages(plan, report)):
        return [], []
    comparison = _Comparison(repo, pipeline, plan, report)
    return list(comparison.losses()), comparison.uncompared


def faults_of(spec: PipelineSpec, losses: Iterable[Loss]) -> list[Fault]:
    held = {} if spec.selection.accept_lost else _unexcused(losses)
    return [Fault(stage, tests[:MOST_TESTS], is_loss=True) for stage, tests in held.items()]


def accepted_in(spec: PipelineSpec, losses: Iterable[Loss]) -> dict[str, tuple[str, ...]]:
    return _unexcused(losses) if spec.selection.accept_lost else {}


def _unexcused(losses: Iterable[Loss]) -> dict[str, tuple[str, ...]]:
    tests = defaultdict(list)
    for loss in losses:
        if not loss.excuse:
            tests[loss.stage].append(loss.test)
    return {stage: tuple(some) for stage, some in tests.items()}


class _Before(NamedTuple):
    run: Run
    stage: StagePlan
    has_failed: bool


class _Comparison:
    def __init__(self, repo: RepoContext, pipeline: Pipeline, plan: Plan, report: Report) -> None:
        assert pipeline.tested and pipeline.tested.base
        self._repo = repo
        self._spec = pipeline.spec
        self._tested = pipeline.tested
        self._base = pipeline.tested.base
        self._stages = {one.name: one for one in plan.stages}
        self._reports = by_stage(plan, report)
        self._run = cache(Runs(repo.database).get)
        self._differences = cache(lambda *commits: set(repo.mirror.differences(*commits)))
        self._left_out = cache(lambda name: left_out_by(self._stages[name]))
        self._is_ancestor = cache(repo.mirror.is_ancestor)
        self._accepted = cache(self._find_accepted)
        self._passed_on = cache(self._find_passed_on)
        self.uncompared: list[str] = []

    def losses(self) -> Iterator[Loss]:
        final = [name for name, one in self._stages.items() if self._is_final(one)]
        for name in dict.fromkeys((*final, *self._tested.withdrawn)):
            now, own = self._stages.get(name), self._reports.get(name, StageReport([], []))
            results = {one.id: one for one in own.results}
            passed = (one.id for one in own.results if one.outcome in PASSED_OR_REUSED)
            ran = {scope for test in passed for scope in scopes_of(test)}
            if now and now.config.ctest:  # whose names do not nest
                ran = {one.id for one in own.results if one.outcome in PASSED_OR_REUSED}
            expected = self._run_on_base(name)
            if now and not (expected or now.config.is_command):
                self.uncompared.append(name)
            for test, before in expected.items():
                is_allowed = before.stage.config.allow_failure and own.verdict is not Verdict.PASSED
                if not (test in ran or is_allowed):
                    fate = _fate(test, results) if now else "its stage did not run"
                    yield Loss(name, test, before.run.id, fate, self._excuse(test, before, results))

    def _is_final(self, stage: StagePlan) -> bool:
        """Any other keeps the run from passing, and is compared when it does."""
        own = self._reports[stage.name]
        is_short = any(one.outcome is Outcome.NOT_RUN for one in own.results)
        is_spoilt = (is_short or own.verdict is Verdict.FAILED) and not stage.config.allow_failure
        return stage.whole and not (is_spoilt or stage.pool.simulated)

    def _run_on_base(self, name: str) -> dict[str, _Before]:
        """With those that fail there, or a change could turn them green by skipping them."""
        repo, branch = self._repo, self._spec.branch
        found: dict[str, _Before] = {}
        settled: set[str] = set()
        with repo.database.read() as connection:
            runs = baselines.runs_of_stage(connection, repo.key, branch, name)
        earlier = (number for number, commit in runs if self._is_ancestor(commit, self._base))
        for number in islice(earlier, _RUNS_READ):
            with repo.database.read() as connection:
                outcomes = baselines.outcomes(connection, number, name)
            run = self._run(number)
            stage = next(one for one in run.plan.stages if one.name == name)
            reached = {test: one for test, one in outcomes.items() if one is not Outcome.NOT_RUN}
            for test in sorted(reached.keys() - settled):
                outcome = reached[test]
                if outcome in PASSED_OR_REUSED or (outcome.is_failure and test != VERIFY):
                    found[test] = _Before(run, stage, outcome.is_failure)
            settled |= reached.keys()
            # A run says nothing of tests that it did not reach, or whose file did not import.
            is_broken = any(one.is_failure and "::" not in test for test, one in reached.items())
            if stage.config.ctest:
                is_broken = any(test.endswith(NOT_BUILT) for test in reached)
            if stage.whole and len(reached) == len(outcomes) and not is_broken:
                break
        return found

    def _excuse(self, test: str, before: _Before, results: Mapping[str, Result]) -> str:
        run, stage, has_failed = before
        script = script_of(test, stage.inner_suites)
        now, tested = self._stages.get(stage.name), self._tested
        path = _path_of(stage, test, script)
        has_file = bool(script) or not stage.config.is_command
        if script and not (now and any(step.name == script for step in now.steps)):
            return self._excuse(script, before, results)  # It has gone with its script.
        is_left_out = now and self._left_out(now.name)(test, results.get(test))

        def is_edited(before: str, after: str) -> bool:
            if not stage.config.ctest:
                return has_file and self._is_edited(path, before, after)
            is_gone = now is not None and test not in results
            return is_gone and any(map(may_define_ctest_tests, self._differences(before, after)))

        if is_edited(self._base, tested.commit):
            return f"the change edits {'CMake or test files' if stage.config.ctest else 'its file'}"
        if stage.config.allow_failure or stage.pool.simulated:
            return "its stage does not count"
        if has_failed and is_left_out:
            return "it fails on the base"
        if has_file and (path, test) in self._passed_on(_manner_of(stage)):
            return "it passed in another stage that runs it alike"
        if (stage.name, test) in self._accepted(run.created):
            return "its loss was accepted"
        commit = run.provenance.commit or self._base
        has_new_script = script and self._is_edited(script, commit, self._base)
        if (has_new_script or is_edited(commit, self._base)) and not self._may_hide_tests:
            return "the base has edited its file since"
        return "the base has left it out since" if is_left_out and not tested.drops else ""

    def _is_edited(self, path: str, before: str, after: str) -> bool:
        paths = self._differences(before, after)
        return path in paths or any(f"{one}/" in paths for one in PurePosixPath(path).parents)

    @cached_property
    def _may_hide_tests(self) -> bool:
        paths = self._differences(self._base, self._tested.commit)
        return bool(self._tested.drops) or any(map(configures_pytest, paths))

    def _find_passed_on(self, manner: str) -> set[tuple[str, str]]:
        """With their files, since stages with different roots can have equal ids."""
        return {
            (_path_of(stage, one.id, one.script), one.id)
            for stage in self._stages.values()
            if _manner_of(stage) == manner and not stage.config.allow_failure
            for one in self._reports[stage.name].results
            if one.outcome in PASSED_OR_REUSED
        }

    def _find_accepted(self, since: float) -> set[tuple[str, str]]:
        """For this change, or in a pull request that was merged after the base's run."""
        accepted = set()
        for one, seen in self._acceptances:
            is_merged = seen.head == one.spec.head and (seen.merged or 0) > since
            is_same = one.spec.head == self._spec.head or one.tree == self._tested.tree
            if is_merged or is_same or (one.patch and one.patch == self._tested.patch):
                by_name = one.conclusion.accepted.items()
                accepted |= {(name, test) for name, tests in by_name for test in tests}
        return accepted

    @cached_property
    def _acceptances(self) -> list[tuple[Pipeline, SeenPull]]:
        key = self._repo.key
        with self._repo.database.read() as connection:
            found = pipelines.accepting(connection, key, self._spec.branch)
            return [(p, last_seen.load(connection, key, SeenPull, p.spec.pull)) for p in found]


def _path_of(stage: StagePlan, test: str, script: str) -> str:
    if script:
        return file_of(without_script(test, script))
    return posixpath.normpath(posixpath.join(stage.config.root_of_test(test), file_of(test)))


def _manner_of(stage: StagePlan) -> str:
    """Under other options the same test may try another backend."""
    return repr((stage.hardware, [getattr(stage.config, key) for key in _MANNER]))


def _fate(test: str, results: Mapping[str, Result]) -> str:
    # A module that skips at import has one result for all its tests.
    result = results.get(narrowest_of(test, results) or "")
    if result is None or result.outcome in PASSED_OR_REUSED:
        return "not collected"
    return f"{result.outcome}: {result.reason}" if result.reason else str(result.outcome)
