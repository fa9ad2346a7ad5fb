"""How far a run has come, and how long the rest should take."""

import time

from testyard.core.engine.state import RunState, ShardState
from testyard.core.model.run import Progress, ShardProgress
from testyard.core.model.units import format_duration


def progress_of(state: RunState, news: list[str]) -> Progress:
    """Takes the news, so that each item is told once."""
    failures: list[str] = []
    for one in state.shards.values():
        failures += (
            f"{one.shard.name}: {e.outcome} {e.test}: {e.reason}" for e in one.ledger.fresh_failures
        )
        one.ledger.fresh_failures.clear()
        if (hold := one.ledger.holding) and one.active and not one.has_told_of_hold:
            one.has_told_of_hold = True
            kept = format_duration(hold.seconds)
            news.append(f"{one.shard.name} failed, and is kept for {kept} or until Ctrl-C.")
            news.append(f"Attach with: {hold.command}")
    told, news[:] = tuple(news), []
    stops = state.stage_stops()
    shards = tuple(_shard_progress(one, stops) for one in state.shards.values())
    left = [
        _seconds_left(one, shown)
        for one, shown in zip(state.shards.values(), shards, strict=True)
        if shown.state != "done"
    ]
    known = [seconds for seconds in left if seconds is not None]
    if not known or len(known) < len(left):
        return Progress(shards, None, told, tuple(failures))
    at_once = max(1, sum(shard.state == "running" for shard in shards))
    return Progress(shards, max(*known, sum(known) / at_once), told, tuple(failures))


def _shard_progress(one: ShardState, stops: dict[str, str]) -> ShardProgress:
    ledger = one.ledger
    total = one.shard.tests
    if ledger.collections:
        total = sum(len(found.tests) for found in ledger.collections.values())
        for at, entries in one.entries_by_step.items():
            total += 0 if one.stage.steps[at].name in ledger.collections else entries
    if one.is_over or (one.stage.name in stops and not one.active):
        state, activity = "done", ""
    elif ledger.holding:
        state, activity = "running", "kept for debugging"
    elif one.is_running:
        state, activity = "running", ledger.running or ("" if ledger.tries else "starting")
    else:
        state, activity = "waiting", one.waiting
    done = len(ledger.tries)
    return ShardProgress(
        one.shard.name, state, activity, done, max(total, done), len(ledger.failing)
    )


def _seconds_left(one: ShardState, shown: ShardProgress) -> float | None:
    """From history until the attempt is overdue, and from its pace so far after that."""
    began = one.ledger.began
    elapsed = max(0, time.time() - began.at) if began and one.is_running else 0
    done, total = shown.done - one.done_before, shown.total - one.done_before
    expected = one.shard.seconds * total / shown.total if one.done_before else one.shard.seconds
    if one.stage.measured and elapsed < expected:
        return expected - elapsed
    return elapsed * (total - done) / done if done and elapsed else None
