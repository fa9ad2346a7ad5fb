"""Makes one stream of events out of those of several ranks, which run each test together.

Where the first rank tests alone, the others are *helpers*: a wrapper runs there, and no pytest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from . import events as ev
from .account import Account
from .blame import conclude, stacks_of
from .job import FAILURES
from .processes import describe_status
from .task import STOP, Task

_PASSED_ON = (
    ev.Output, ev.Problem, ev.Failing, ev.Collecting, ev.Kept, ev.TeardownFailed, ev.OtherModel,
)  # fmt: skip
_OF_RANK_0 = (ev.Environment, ev.FixtureTimed, ev.OtherPython, ev.Measured, ev.Loaded)


class Lockstep:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._tails = [ev.Tail(task.stream(rank)) for rank in range(task.ranks)]
        self.accounts = [Account(is_wrapped=bool(task.wrapper)) for _ in self._tails]
        self._testers = self.accounts[: task.testing_ranks]
        self._failed_helpers: dict[int, ev.Exited] = {}  # that no result has told of yet
        self._test = ""
        self._results: dict[int, ev.Finished] = {}
        self._turns = 0
        self._told: set[str] = set()
        self._is_disordered = False
        self._has_failed = False  # the latest test that was settled

    @property
    def is_broken(self) -> bool:
        """One rank has failed or is gone, so the others may wait for it for ever."""
        is_suite = self._task.step.reports_tests
        helpers = self.accounts[len(self._testers) :]
        return (
            self._is_disordered
            or any(one.exit and one.exit.status for one in helpers)
            or any(
                (one.failing and self._test) or (one.exit and _left_early(one, one.exit, is_suite))
                for one in self._testers
            )
        )

    @property
    def has_ended(self) -> bool:
        return all(one.session for one in self._testers)

    def poll(self) -> Iterator[ev.Event]:
        for rank, tail in enumerate(self._tails):
            for event in map(ev.parse, tail.lines()):
                take = self._merge if rank < len(self._testers) else self._hear_helper
                yield from take(rank, event)

    def _hear_helper(self, rank: int, event: ev.Event) -> Iterator[ev.Event]:
        self.accounts[rank].note(event)
        if isinstance(event, ev.Problem):
            yield event
        elif isinstance(event, ev.Collected):
            self._is_disordered = True
            message = 'the wrapper starts pytest on a rank above 0, though pytest_ranks is "first"'
            yield ev.Problem("misuse", message, "Remove pytest_ranks.")
        elif isinstance(event, ev.Exited) and event.status and not event.killed:
            self._failed_helpers[rank] = event

    def _blame_helpers(self) -> None:
        """The test under way has lost those ranks, whatever the first one says of it."""
        for rank, exit in self._failed_helpers.items():
            reason = f"the wrapper {describe_status(exit.status)}"
            self._results[rank] = ev.Finished(self._test, "crashed", 0, reason, exit.last_output)
        self._failed_helpers = {}

    def _merge(self, rank: int, event: ev.Event) -> Iterator[ev.Event]:
        is_first_collection = not any(one.collected for one in self.accounts)
        was_running = self.accounts[rank].test is not None
        self.accounts[rank].note(event)
        if isinstance(event, _PASSED_ON) or (rank == 0 and isinstance(event, _OF_RANK_0)):
            yield event
        elif isinstance(event, ev.Collected):
            yield event if is_first_collection else replace(event, tests=[])
        elif isinstance(event, ev.Started) and not self._test:
            self._test = event.test
            yield event
        elif isinstance(event, ev.Started) and event.test != self._test:
            self._is_disordered = True
            detail = f"Rank {rank} began {event.test} while another ran {self._test}."
            yield ev.Problem("failure", "the ranks have different tests, or another order", detail)
        elif isinstance(event, ev.Finished) and was_running:
            self._results[rank] = event
            if len(self._results) == len(self._testers) and not self._is_disordered:
                yield self._settle()
        elif isinstance(event, ev.Finished) and event.test not in self._told:
            self._told.add(event.test)  # it did not run: each rank says the same of it
            yield event

    def _settle(self) -> ev.Finished:
        self._blame_helpers()
        result = self._joined(self._results)
        self._has_failed = result.outcome in FAILURES
        self._test, self._results = "", {}
        self._turns += 1
        for account in self.accounts:
            account.failing = account.failing if result.restart else None
        self._task.give_turn(STOP if result.restart else str(self._turns))
        return result

    def _joined(self, results: dict[int, ev.Finished]) -> ev.Finished:
        """A pass only if every rank passed. The earliest failure leads: it is the likely cause."""
        failed = sorted((r for r in results if results[r].outcome in FAILURES), key=self._failed_at)
        seconds = max(one.seconds for one in results.values())
        if not failed:
            lead = max(results.values(), key=lambda one: (one.outcome != "passed", one.reruns))
            restart = any(one.restart for one in results.values())
            return replace(lead, seconds=seconds, restart=restart)
        by_detail = defaultdict(list)
        for rank in (*failed, *(rank for rank in range(len(self.accounts)) if rank not in results)):
            exit = self.accounts[rank].exit
            by_detail[results[rank].detail if rank in results else stacks_of(exit)].append(
                str(rank)
            )
        parts = (f"rank {', '.join(ranks)}:\n{text}" for text, ranks in by_detail.items() if text)
        lead = results[failed[0]]
        reason, detail = f"rank {failed[0]}: {lead.reason}", ev.clip("\n\n".join(parts))
        lead = replace(lead, reason=reason, detail=detail, caveat="", rank=failed[0])
        return replace(lead, seconds=seconds, restart=True)

    def _failed_at(self, rank: int) -> float:
        account = self.accounts[rank]
        times = [one.at for one in (account.failing, account.exit) if one]
        return min(times, default=float("inf"))

    def conclude(self, overall: Account) -> Iterator[ev.Event]:
        """What became of the test in which the ranks were ended."""
        by_test: dict[str, dict[int, ev.Finished]] = defaultdict(dict)
        by_test[self._test] = self._results
        if self._test:
            self._blame_helpers()
        elif not self._has_failed:
            yield from self._helpers_problems(overall)
        for rank, account in enumerate(self._testers):
            if account.exit is None:
                continue
            is_waiting = rank in self._results  # for the others to finish
            account.seconds = overall.seconds
            account.timed_out = overall.timed_out and account.exit.killed and not is_waiting
            is_bystander = account.exit.killed and not account.timed_out
            if is_bystander and account.test and account.failing:  # ended in its teardown
                test, failing = account.test.test, account.failing
                by_test[test][rank] = ev.Finished(test, "failed", 0, failing.reason, failing.detail)
            for event in () if is_bystander else conclude(self._task, account, account.exit):
                if isinstance(event, ev.Finished):
                    by_test[event.test][rank] = event
                else:
                    yield event
        for results in () if self._is_disordered else by_test.values():
            has_failed = any(one.outcome in FAILURES for one in results.values())
            if has_failed or len(results) == len(self._testers):
                yield self._joined(results)

    def _helpers_problems(self, overall: Account) -> Iterator[ev.Problem]:
        is_late = overall.timed_out and self.has_ended
        for rank, account in enumerate(self.accounts):
            exit = account.exit
            if rank in self._failed_helpers and exit and not account.has_reported:
                how = f"{describe_status(exit.status)} outside any test"
                yield ev.Problem("failure", f"the wrapper of rank {rank} {how}", exit.last_output)
            elif rank >= len(self._testers) and exit and exit.killed and is_late:
                message = "the wrapper of a rank above 0 did not exit after the last test"
                yield ev.Problem("failure", message, exit.last_output)


def _left_early(account: Account, exit: ev.Exited, is_suite: bool) -> bool:
    if not is_suite:
        return exit.status != 0
    is_through = account.has_ended_in_order or (account.session and account.session.explained)
    return account.test is not None or not is_through
