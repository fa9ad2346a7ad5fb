"""Chooses the tests that one process gives to CTest, and settles those that need not run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ..events import Finished, reused
from ..ids import EVERYTHING, NOT_BUILT
from ..job import FAILURES, Mark, Suite
from ..task import Task
from .listing import Test, link, reach

_NOT_AGAIN = (*FAILURES, "not_run")  # Running it for another's sake would be a retry in disguise.


def of_suite(tests: list[Test], selected: list[Test], suite: Suite) -> list[Test]:
    """The stage's tests in this run, with all that they need, and tied to each other."""
    # Nobody knows the names and labels of the tests that such a placeholder stands for.
    chosen = {*selected, *(test for test in tests if test.name.endswith(NOT_BUILT))}
    link(found := [test for test in tests if test in chosen])
    names = set(suite.scopes)
    is_built_since = any(one.endswith(NOT_BUILT) for one in names - {test.id for test in tests})
    if EVERYTHING not in names and not is_built_since:
        named = (test for test in found if test.id in names)
        found = _with_needs(named, set(found))
        link(found := sorted(found, key=lambda test: test.place))
    return found


def _with_needs(wanted: Iterable[Test], able: set[Test]) -> list[Test]:
    """A cleanup waits for every user of its fixture, and brings them only if it is wanted."""
    running = reach(wanted, lambda test: able.intersection((*test.setups, *test.after)))
    return reach(running, lambda test: able.intersection((*test.setups, *test.cleanups)))


def blocked(test: Test, setup: Test, why: str = "did not pass") -> Finished:
    reason = f"it needs the fixture setup {setup.id}, which {why}"
    return Finished(test.id, "not_run", reason=reason, blocked_by=setup.id)


class Chooser:
    def __init__(self, task: Task, suite: Suite) -> None:
        self._task = task
        self._suite = suite
        self.marks: dict[str, list[Mark]] = defaultdict(list)
        for mark in suite.marks:
            self.marks[mark.scope].append(mark)

    def choose(self, group: list[Test]) -> tuple[list[Test], list[Finished]]:
        """Of tests that are tied together: those to run, and the results of those that need not."""
        task = self._task
        owed = [t for t in group if (t.id in task.retry if task.retry else t.id not in task.done)]
        spent = {test for test in group if task.done.get(test.id) in _NOT_AGAIN}.difference(owed)
        barred: dict[Test, Finished] = {}
        for test in group:
            if result := self._left_out(test):
                barred[test] = result
            elif setup := next((one for one in test.setups if one in barred or one in spent), None):
                left_out = self._left_out(setup)
                why = f"is {left_out.outcome}; waive this test too" if left_out else "did not pass"
                barred[test] = blocked(test, setup, why)
        able = {test for test in group if test not in barred and test not in spent}
        wanted = [t for t in owed if t in able and (task.retry or t.id not in task.reuse)]
        company = {name for test in wanted for name in task.job.company_of(test.id)}
        wanted += (test for test in able if test.id in company)
        chosen = set(_with_needs(wanted, able))
        rest = (test for test in owed if test not in chosen)
        settled = [barred.get(test) or reused(test.id, task.reuse[test.id]) for test in rest]
        return [test for test in group if test in chosen], settled

    def _left_out(self, test: Test) -> Finished | None:
        for mark in self.marks[test.id]:
            if mark.waived is not None:
                return Finished(test.id, "waived", reason=mark.waived)
        reason = self._suite.unfit_reason(test.id)
        return Finished(test.id, "unfit", reason=reason) if reason else None
