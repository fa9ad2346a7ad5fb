"""Follows runs that have not ended, whose results are still in their attempts' events."""

import threading
from collections.abc import Iterator

from msgspec import Struct

from testyard.core.engine.state import RunState, progress_of
from testyard.core.model.results import Report
from testyard.core.model.run import Attempt, AttemptState, Progress, Run

_RUNS_KEPT = 8


class Standing(Struct, frozen=True):
    report: Report
    progress: Progress
    began: dict[str, float]  # by shard, for its latest attempt


class Follower:
    """Reads each event once, however many people watch."""

    def __init__(self) -> None:
        self._states: dict[int, RunState] = {}
        self._lock = threading.Lock()

    def forget(self, run_id: int) -> None:
        self._states.pop(run_id, None)

    def standing(self, run: Run, attempts: list[Attempt]) -> Standing:
        with self._lock:
            state = self._states.pop(run.id, None)
            # What was read of an attempt before it was given up may not count.
            if state is None or set(_known_losses(state)) != set(_losses(attempts)):
                state = RunState(run, [], cancelled=False)
                for ledger in state.ledgers.values():
                    ledger.unchanged = {}
            state.catch_up(attempts)
            self._states = dict([*self._states.items(), (run.id, state)][-_RUNS_KEPT:])
            for shard in state.shards.values():
                shard.is_running = bool(shard.active and shard.ledger.began)
                awaited = state.awaited(shard.stage, {})
                shard.waiting = "in the queue" if shard.active else f"for {awaited or 'a slot'}"
            began = {name: one.began.at for name, one in state.ledgers.items() if one.began}
            return Standing(state.report(), progress_of(state, []), began)


def _losses(attempts: list[Attempt]) -> Iterator[tuple[str, int]]:
    return ((one.shard, one.number) for one in attempts if one.state is AttemptState.LOST)


def _known_losses(state: RunState) -> Iterator[tuple[str, int]]:
    return _losses([one for shard in state.shards.values() for one in shard.attempts])
