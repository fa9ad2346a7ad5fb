"""Lets pytest collect the whole suite, then keeps the tests that this process is to run.

`session` registers it. It takes ids from `naming` and links between tests from `dependencies`,
reports the collection, and tells `reporter` each test's id and timeout. With a queue, it leaves the
choice and pytest's loop to `pulling`.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pytest

from ..events import Collected, Collecting, Finished, Writer, reused
from ..ids import EVERYTHING, assign, digest_of, file_of, is_within, scopes_of, with_variant
from ..job import Mark, Suite
from ..task import Task
from . import Wrapper
from .batch import Batch, Chooser
from .dependencies import Dependencies, joined
from .naming import ItemNamer
from .pulling import Puller
from .sharing import leave_if_crowded
from .tries import uncollected
from .unit import UnitFilter
from .xdist import marked_groups

_PLUGIN_TIMEOUT_LEAD = 10  # pytest-timeout gets the first chance, since it can spare the process
_NO_LIMIT = 1e8  # three years, since JSON has no infinity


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
        self.puller = Puller(task, events) if task.queue else None
        self.unit = UnitFilter(suite, namer) if suite.is_unit else None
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

    def may_follow(self, item: pytest.Item) -> bool:
        """Whether this process may have another test after that one."""
        return self.puller.may_go_on if self.puller else item is not item.session.items[-1]

    def _marks_of(self, test: str) -> list[Mark]:
        if not self._marks:
            return []
        return [mark for scope in scopes_of(test) for mark in self._marks.get(scope, ())]

    def _waiver(self, test: str) -> str | None:
        return next((m.waived for m in self._marks_of(test) if m.waived is not None), None)

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "unstable(reason): marked UNSTABLE in a test list")
        config.addinivalue_line("markers", "alone: no other test shares the GPU with this one")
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
        is_file = is_file and not (self.unit and self.unit.is_of_another(collector))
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
        else:
            result = uncollected(node, report)
            leave_if_crowded(self._task, self._events, result)
            self._events.write(result)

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
        groups = joined([*self.dependencies.groups, *marked_groups(items)])
        owner = assign(tests, self._suite.owners, groups)
        own = [test for test in tests if owner[test] == self._task.job.index]
        digest, is_queued = digest_of(tests), bool(self._task.job.queue)
        is_known = digest == self._task.announced
        collected = Collected(
            step=self._task.step.name,
            digest=digest,
            total=len(tests),
            seconds=time.monotonic() - self._began,
            tests=[] if is_known or is_queued else own,
            missing=self._missing(tests),
            groups=[] if is_known else groups,
            queued=is_queued,
            searched=sorted(self.unit.searched) if self.unit else [],
        )
        self._chooser = Chooser(
            self._task, tests, own, self.dependencies, self._isolation, self._is_left_out
        )
        settled: list[Finished] = []
        runs_tests = not session.config.getoption("setuponly", False)
        if self.puller and runs_tests:
            owed = {test: items[test] for test in self._pending(own)[0]}
            self.puller.join(digest, own, owed, [own] if self.unit else groups, self._isolation)
            own = self.puller.take_first(lambda tests: bool(self._pending(tests)[0]))
        if runs_tests:
            pending, settled = self._pending(own)
            self.batch = self._chooser.choose(pending)
        self._events.write(replace(collected, trial=self.batch.is_trial))
        self.has_collected = True
        chosen = self.batch.tests
        if self.puller:
            is_whole = self.batch.is_trial or self.batch.process or self._task.retry
            self.puller.begin(items, chosen, None if is_whole else self._choose_more)
            chosen = chosen if is_whole else tests
        for event in (*settled, *self.batch.blocked):
            self._events.write(event)
        self.ids = {items[test]: test for test in chosen}
        session.items[:] = self.ids
        session.testscollected = len(self.ids)
        yield

    def _choose_more(self, unit: list[str]) -> tuple[list[str], list[Finished]]:
        pending, settled = self._pending(unit)
        if len(unit) == 1 and unit[0] not in self._task.job.suspects:  # It needs no other test.
            return pending, settled
        batch = self._chooser.choose(pending, is_first=False)
        self.batch.tied |= batch.tied
        return batch.tests, settled + batch.blocked

    def _place(self, test: str) -> int | None:
        """The position of the narrowest entry that holds the test."""
        return next((self._rank[scope] for scope in scopes_of(test) if scope in self._rank), None)

    def _missing(self, tests: Iterable[str]) -> list[str]:
        if not self._suite.required:
            return []
        kept = {scope for test in tests for scope in scopes_of(test)}
        nodes = (*self._uncollected, *(self.unit.passed_over if self.unit else ()))
        kept.update(scope for node in nodes for scope in scopes_of(node))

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
