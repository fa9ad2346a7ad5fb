"""Chooses the tests of one process, so that none lacks those that must come before it.

`selector` asks for a batch of a shard's tests, or of those that a process has taken from a queue.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ..events import Finished
from ..ids import file_of
from ..job import FAILURES
from ..task import Task
from .dependencies import Dependencies

_NOT_AGAIN = (*FAILURES, "not_run")  # running it for another's sake would be a retry in disguise


@dataclass
class Batch:
    tests: list[str]
    is_trial: bool = False
    process: str = ""  # what the user has given a process of its own, if these are that
    tied: set[str] = field(default_factory=set)  # a restart after these would part two tests
    blocked: list[Finished] = field(default_factory=list)

    @property
    def is_isolated(self) -> bool:
        """One test has the process to itself."""
        return bool(self.process) and len(self.tests) == 1


class Chooser:
    def __init__(
        self,
        task: Task,
        tests: Sequence[str],
        own: list[str],
        dependencies: Dependencies,
        isolation: Callable[[str], str],
        is_left_out: Callable[[str], bool],
    ) -> None:
        """`tests` are those of all shards, in order, and `own` those that this one may run."""
        self._task = task
        self._position = {test: at for at, test in enumerate(tests)}
        self._own = own
        self._pending: dict[str, None] = {}
        self._dependencies = dependencies
        self._isolation = isolation
        self._is_left_out = is_left_out
        self._process_of_group: dict[str, str] = {}
        for group in dependencies.groups:
            process = next(filter(None, map(isolation, group)), "")
            self._process_of_group.update(dict.fromkeys(group, process))

    def choose(self, pending: list[str], is_first: bool = True) -> Batch:
        """Of the tests that are owed. Only a process's first batch can be a trial."""
        self._pending = dict.fromkeys(pending)
        blocked = self._take_blocked()
        if not self._pending:
            return Batch([], blocked=blocked)
        owed = set(self._task.first if is_first else ())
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
        return Batch(in_turn, False, process, self._tied(in_turn), blocked)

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
