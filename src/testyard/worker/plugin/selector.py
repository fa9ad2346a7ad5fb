"""Lets pytest collect the whole suite, then keeps the tests that this process is to run.

`session` registers it. It takes ids from `naming` and links between tests from `dependencies`,
reports the collection, and tells `reporter` each test's id and timeout.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from ..events import Collected, Collecting, Finished, Writer, clip, reused
from ..ids import EVERYTHING, assign, digest_of, file_of, is_within, scopes_of, with_variant
from ..job import FAILURES, Mark, Suite
from ..task import Task
from . import Wrapper
from .dependencies import Dependencies
from .fixtures import declared_fixtures
from .naming import ItemNamer

_PLUGIN_TIMEOUT_LEAD = 10  # pytest-timeout gets the first chance, since it can spare the process
_NO_LIMIT = 1e8  # three years, since JSON has no infinity
_NOT_AGAIN = (*FAILURES, "not_run")  # running it for another's sake would be a retry in disguise


def _has_timeout_plugin(config: pytest.Config) -> bool:
    """Its name depends on how it was loaded."""
    return "timeout_method" in config.option


class Selector:
    def __init__(
        self, task: Task, suite: Suite, namer: ItemNamer, events: Writer, nothing_to_collect: bool
    ) -> None:
        self._task = task
        self._suite = suite
        self._namer = namer
        self._events = events
        self._nothing_to_collect = nothing_to_collect
        self._began = time.monotonic()
        self._done = set(task.done)
        self._marks = defaultdict(list)
        for mark in suite.marks:
            self._marks[mark.scope].append(mark)
        self._rank = {scope: rank for rank, scope in enumerate(suite.scopes or [EVERYTHING])}
        self._seen: set[str] = set()  # scopes with a test, before any hook deselected it
        self._uncollected = list(task.broken_files)  # nodes that failed or skipped as a whole
        self.ids: dict[pytest.Item, str] = {}
        self.batch = Batch([])
        self.dependencies = Dependencies({}, [])
        self.has_collected = False
        self.failures = 0

    def timeout(self, item: pytest.Item) -> float:
        for mark in self._marks_of(self.ids[item]):
            if mark.timeout:
                return mark.timeout
        if marker := item.get_closest_marker("timeout"):
            seconds = marker.args[0] if marker.args else marker.kwargs.get("timeout")
            if isinstance(seconds, (int, float)) and seconds > 0:
                has_plugin = _has_timeout_plugin(item.config)
                seconds = min(seconds, _NO_LIMIT) + _PLUGIN_TIMEOUT_LEAD * has_plugin
                by_default = has_plugin and item.config.getini("timeout_func_only")
                spares_fixtures = marker.kwargs.get("func_only", by_default)
                if has_plugin and spares_fixtures:  # which the plugin alone can tell from the call
                    return max(seconds, self._task.step.timeout)
                return seconds
        return self._task.step.timeout

    def _marks_of(self, test: str) -> list[Mark]:
        if not self._marks:
            return []
        return [mark for scope in scopes_of(test) for mark in self._marks.get(scope, ())]

    def _waiver(self, test: str) -> str | None:
        return next((m.waived for m in self._marks_of(test) if m.waived is not None), None)

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "unstable(reason): marked UNSTABLE in a test list")
        if not _has_timeout_plugin(config):
            config.addinivalue_line("markers", "timeout(seconds): this test's time limit")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        # Given no path, pytest would collect everything instead.
        return self._nothing_to_collect or None

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_pass_over_broken_file(self, collector: pytest.Collector) -> Any:
        if self._namer.node(collector) in self._task.broken_files:
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Wrapper:
        node = self._namer.node(collector)
        is_file = isinstance(collector, pytest.File) and node not in self._task.broken_files
        if is_file:
            self._events.write(Collecting(node))
        outcome = yield
        if outcome.excinfo:
            return
        if is_file:
            self._events.write(Collecting(""))
        if (report := outcome.get_result()).passed:
            self._namer.meet(report.result)
        else:
            self._report_uncollected(node, report)

    def _report_uncollected(self, node: str, report: pytest.CollectReport) -> None:
        self.failures += report.failed
        self._uncollected.append(node)
        matters = self._place(node) is not None or any(is_within(one, node) for one in self._rank)
        if node in self._done or not matters:
            return
        self._done.add(node)
        if (waiver := self._waiver(node)) is not None:
            self._events.write(Finished(node, "waived", reason=waiver))
        elif reason := self._suite.unfit_reason(node):
            self._events.write(Finished(node, "unfit", reason=reason))
        elif report.skipped:
            self._events.write(Finished(node, "skipped", reason=skip_reason(report)))
        else:
            detail = report.longreprtext
            error = detail.strip().rpartition("\n")[2].removeprefix("E ").strip()
            reason = clip(f"collection error: {error}", 500)
            self._events.write(Finished(node, "failed", 0, reason, clip(detail)))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if not self._suite.required and not self._marks:
            return
        test = self._namer.node(item)
        self._seen.update(scopes_of(test))
        for mark in self._marks_of(test):
            if mark.xfail is not None:
                item.add_marker(pytest.mark.xfail(reason=mark.xfail))
            if mark.unstable is not None:
                item.add_marker(pytest.mark.unstable(reason=mark.unstable))
            if mark.timeout:  # or pytest-timeout's default would end the test sooner
                item.add_marker(pytest.mark.timeout(mark.timeout), append=False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Wrapper:
        """The last moment to choose: each of the user's hooks has seen the whole collection."""
        named = self._namer.items(session.items)
        items = {with_variant(test, self._suite.variant): item for test, item in named.items()}
        tests = list(items)
        if list(self._rank) != [EVERYTHING]:
            places = {test: place for test in items if (place := self._place(test)) is not None}
            tests = sorted(places, key=places.__getitem__) if self._suite.ordered else list(places)
        self.dependencies = Dependencies(items, tests)
        owner = assign(tests, self._suite.owners, self.dependencies.groups)
        own = [test for test in tests if owner[test] == self._task.job.index]
        settled: list[Finished] = []
        if not (self._task.job.survey or session.config.getoption("setuponly", False)):
            pending, settled = self._pending(own)
            rules = self.dependencies, self._isolation, self._is_left_out
            self.batch = _Chooser(self._task, tests, own, pending, *rules).choose()
        digest = digest_of(tests)
        surveyed = own if self._task.job.survey else ()
        survey = {test: declared_fixtures(items[test], self._namer) for test in surveyed}
        self._events.write(
            Collected(
                step=self._task.step.name,
                digest=digest,
                total=len(tests),
                seconds=time.monotonic() - self._began,
                tests=[] if digest == self._task.announced else own,
                missing=self._missing(tests),
                fixtures=survey,
                groups=[] if digest == self._task.announced else self.dependencies.groups,
                trial=self.batch.is_trial,
            )
        )
        self.has_collected = True
        for event in (*settled, *self.batch.blocked):
            self._events.write(event)
        self.ids = {items[test]: test for test in self.batch.tests}
        session.items[:] = self.ids
        session.testscollected = len(self.ids)
        yield

    def _place(self, test: str) -> int | None:
        """The position of the narrowest entry that holds the test."""
        return next((self._rank[scope] for scope in scopes_of(test) if scope in self._rank), None)

    def _missing(self, tests: Iterable[str]) -> list[str]:
        if not self._suite.required:
            return []
        kept = {scope for test in tests for scope in scopes_of(test)}
        kept.update(scope for node in self._uncollected for scope in scopes_of(node))

        def is_missing(entry: str) -> bool:
            # `-m` may well empty a file or a folder. It may not hide a test that a list names.
            may_be_deselected = self._suite.narrowed or ("::" not in entry and entry != EVERYTHING)
            if entry in kept or (may_be_deselected and entry in self._seen):
                return False
            return not any(is_within(entry, node) for node in self._uncollected)

        owner = assign(filter(is_missing, self._suite.required), self._suite.owners)
        missing = [entry for entry in owner if owner[entry] == self._task.job.index]
        return [self._task.step.name if entry == EVERYTHING else entry for entry in missing]

    def _pending(self, own: list[str]) -> tuple[list[str], list[Finished]]:
        """The tests that are yet to run, and the results of those that need not."""
        if retry := set(self._task.retry):
            return [test for test in own if test in retry], []
        pending, settled = [], []
        for test in own:
            if test in self._done:
                continue
            if (waiver := self._waiver(test)) is not None:
                settled.append(Finished(test, "waived", reason=waiver))
            elif reason := self._suite.unfit_reason(test):
                settled.append(Finished(test, "unfit", reason=reason))
            elif test in self._task.reuse:
                settled.append(reused(test, self._task.reuse[test]))
            else:
                pending.append(test)
        return pending, settled

    def _is_left_out(self, test: str) -> bool:
        return self._waiver(test) is not None or bool(self._suite.unfit_reason(test))

    def _isolation(self, test: str) -> str:
        """Tests may share a process if this is equal."""
        if self._suite.isolate == "test":
            return test
        marks = self._marks_of(test)
        entry = next((mark.scope for mark in marks if mark.isolate), "") if marks else ""
        return f"{entry} {file_of(test)}" if self._suite.isolate == "file" else entry


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return clip(text.removeprefix("Skipped: "), 500)


@dataclass
class Batch:
    tests: list[str]
    is_trial: bool = False
    is_isolated: bool = False  # one test, to which the user has given a process of its own
    tied: set[str] = field(default_factory=set)  # a restart after these would part two tests
    blocked: list[Finished] = field(default_factory=list)


class _Chooser:
    """Chooses the tests of one process, so that none lacks those that must come before it."""

    def __init__(
        self,
        task: Task,
        tests: Sequence[str],
        own: list[str],
        pending: list[str],
        dependencies: Dependencies,
        isolation: Callable[[str], str],
        is_left_out: Callable[[str], bool],
    ) -> None:
        """`tests` are those of all shards, in order. Of its `own`, this one owes the `pending`."""
        self._task = task
        self._position = {test: at for at, test in enumerate(tests)}
        self._own = own
        self._pending = dict.fromkeys(pending)
        self._dependencies = dependencies
        self._isolation = isolation
        self._is_left_out = is_left_out
        self._process_of_group: dict[str, str] = {}
        for group in dependencies.groups:
            process = next(filter(None, map(isolation, group)), "")
            self._process_of_group.update(dict.fromkeys(group, process))

    def choose(self) -> Batch:
        blocked = self._take_blocked()
        if not self._pending:
            return Batch([], blocked=blocked)
        owed = set(self._task.first)
        first = [test for test in self._pending if test in owed]
        if first:
            process = self._process_of(first[0])
        else:
            processes = dict.fromkeys(map(self._process_of, self._pending))
            process = "" if "" in processes else next(iter(processes))
        own = [test for test in self._pending if self._process_of(test) == process]
        in_turn = self._with_prerequisites(own) if self._task.retry else self._in_company(own)
        trial = self._with_prerequisites(owed.intersection(own))
        if self._task.is_ahead or in_turn[: len(trial)] != trial:
            return Batch(trial, is_trial=True, tied=self._tied(trial), blocked=blocked)
        is_isolated = bool(process) and len(in_turn) == 1
        return Batch(in_turn, False, is_isolated, self._tied(in_turn), blocked)

    def _process_of(self, test: str) -> str:
        return self._process_of_group.get(test) or self._isolation(test)

    def _is_spent(self, test: str) -> bool:
        return test not in self._pending and self._task.done.get(test) in _NOT_AGAIN

    def _may_run(self, test: str) -> bool:
        return test in self._position and not (self._is_spent(test) or self._is_left_out(test))

    def _take_blocked(self) -> list[Finished]:
        """The tests whose prerequisite failed in an earlier process."""
        prerequisites = self._dependencies.prerequisites
        cause: dict[str, str] = {}
        for test in sorted(prerequisites, key=self._position.__getitem__):
            causes = (one if self._is_spent(one) else cause.get(one) for one in prerequisites[test])
            if found := next(filter(None, causes), None):
                cause[test] = found
        blocked = []
        for test, one in cause.items():
            if test in self._pending:
                del self._pending[test]
                reason = f"it depends on {one}, which did not pass"
                blocked.append(Finished(test, "not_run", reason=reason, blocked_by=one))
        return blocked

    def _with_prerequisites(self, tests: Collection[str]) -> list[str]:
        position, dependencies = self._position, self._dependencies
        queue = sorted(tests, key=position.__getitem__)
        last = {file_of(test): position[test] for test in queue if dependencies.nameable}
        for file, nameable in dependencies.nameable.items():
            queue += (t for t in nameable if position[t] < last.get(file, 0) and self._may_run(t))
        reach = max((last.get(file, 0) for file in dependencies.far_reaching), default=0)
        queue += (t for t in dependencies.recorded if position[t] < reach and self._may_run(t))
        chosen = set(queue)
        for test in queue if dependencies.prerequisites else ():
            new = set(filter(self._may_run, dependencies.prerequisites.get(test, ()))) - chosen
            chosen |= new
            queue += new
        return sorted(chosen, key=position.__getitem__)

    def _in_company(self, own: list[str]) -> list[str]:
        """Adds the tests after which any of these failed last time."""
        task, process = self._task, self._process_of(own[0])
        suspects = [task.job.suspects[test] for test in own if test in task.job.suspects]
        reach = {s.company: s.before for s in sorted(suspects, key=lambda s: s.before) if s.before}
        companies = [
            self._joining(process, task.job.companies[at][: before + 1])
            for at, before in reach.items()
        ]
        tests = self._with_prerequisites(set(own).union(*companies, self._once_parted(own)))
        if all(one == sorted(one, key=self._position.__getitem__) for one in companies):
            return tests
        # A plugin has put them in another order this time, so the old one leads.
        return list(dict.fromkeys(test for some in (*companies, tests) for test in some))

    def _once_parted(self, own: list[str]) -> list[str]:
        """After a crash these passed in a fresh process. If it is gone, they must pass here."""
        task, process = self._task, self._process_of(own[0])
        enders = (t for t in own if t in task.job.suspects and task.job.suspects[t].ended_process)
        first = min(map(self._position.__getitem__, enders), default=len(self._position))
        later = (t for t in self._own if t in task.reuse and self._position[t] > first)
        return self._joining(process, later)

    def _joining(self, process: str, tests: Iterable[str]) -> list[str]:
        return [test for test in tests if self._may_run(test) and self._process_of(test) == process]

    def _tied(self, tests: list[str]) -> set[str]:
        if not (self._dependencies.groups or self._task.job.suspects):
            return set()
        place = {test: at for at, test in enumerate(tests)}
        tied: set[str] = set()
        for group in self._dependencies.groups:
            if places := [place[test] for test in group if test in place]:
                tied.update(tests[min(places) : max(places)])
        suspects = self._task.job.suspects
        after = [place[test] for test, one in suspects.items() if one.before and test in place]
        return tied.union(tests[: max(after, default=0)])
