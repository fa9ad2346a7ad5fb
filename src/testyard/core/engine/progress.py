"""How far each shard of a run has come, and how long the rest will take.

The terminal, the bot's comment and the dashboard show it while the run goes on.
"""

import time

from testyard.core.engine.state import RunState, ShardState
from testyard.core.model.run import Progress, ShardProgress
from testyard.core.model.units import format_duration


def progress_of(state: RunState, news: list[str]) -> Progress:
    """Takes the news, so that each item is told once."""
    failures: list[str] = []
    for one in state.shards.values():
        failures += (
            f"{one.shard.name}: {e.outcome} {e.test}: {e.reason}" for e in one.events.fresh_failures
        )
        one.events.fresh_failures.clear()
        if (hold := one.events.holding) and one.active and not one.has_told_of_hold:
            one.has_told_of_hold = True
            kept = format_duration(hold.seconds)
            news.append(f"{one.shard.name} failed, and is kept for {kept} or until Ctrl-C.")
            news.append(f"Attach with: {hold.command}")
    told, news[:] = tuple(news), []
    stops = state.stage_stops()
    shards = tuple(
        _shard_progress(one, stops, state.by_stage[one.stage.name]) for one in state.shards.values()
    )
    pairs = list(zip(state.shards.values(), shards, strict=True))
    waiting = (one.stage for one, shown in pairs if state.pauses and shown.state == "waiting")
    pauses = tuple(dict.fromkeys(p for stage in waiting for p in state.holding_pauses(stage)))
    left = [_seconds_left(one, shown) for one, shown in pairs if shown.state != "done"]
    known = [seconds for seconds in left if seconds is not None]
    if pauses or state.is_stalled or not known or len(known) < len(left):
        return Progress(shards, None, told, tuple(failures), pauses)
    at_once = max(1, sum(shard.state == "running" for shard in shards))
    return Progress(shards, max(*known, sum(known) / at_once), told, tuple(failures))


def _shard_progress(
    one: ShardState, stops: dict[str, str], of_stage: list[ShardState]
) -> ShardProgress:
    events = one.events
    total = one.shard.tests
    if one.stage.queued and any(other.events.taken for other in of_stage):
        total = _share_of_queue(one, of_stage)
    elif events.collections and not one.stage.queued:
        total = sum(len(found.tests) for found in events.collections.values())
        for at, entries in one.entries_by_step.items():
            total += 0 if one.stage.steps[at].name in events.collections else entries
    if one.is_over or (one.stage.name in stops and not one.active):
        state, activity = "done", ""
    elif events.holding and (one.is_running or not one.active):
        state, activity = "running", "kept for debugging"
    elif one.is_leaving and not events.began:
        here, there = one.pool.name, one.attempts[-1].next_pool
        state, activity = "waiting", f"to leave {here}" + f" for {there}" * (there != here)
    elif one.is_running:
        state, activity = "running", events.running or ("" if events.tries else "starting")
    else:
        state, activity = "waiting", one.waiting
        if activity and one.active and one.is_away:
            activity += f" (on {one.pool.name})"
    done, failed = len(events.tries), len(events.failing)
    return ShardProgress(one.shard.name, state, activity, done, max(total, done), failed)


def _share_of_queue(one: ShardState, of_stage: list[ShardState]) -> int:
    """What it has taken, and an equal part of what is left, so that the parts add up."""
    queued = {step: tests for other in of_stage for step, tests in other.events.queued.items()}
    total = sum(len(queued.get(step.name, [step.name])) for step in one.stage.steps)
    taken = {other: sum(map(len, other.events.taken.values())) for other in of_stage}
    pulling = [other for other in of_stage if not other.is_over]
    left = range(total - sum(taken.values()))
    return taken[one] + (len(left[pulling.index(one) :: len(pulling)]) if one in pulling else 0)


def _seconds_left(one: ShardState, shown: ShardProgress) -> float | None:
    """From history until the attempt is overdue, and from its pace so far after that."""
    began = one.events.began
    elapsed = max(0, time.time() - began.at) if began and one.is_running else 0
    done, total = shown.done - one.done_before, shown.total - one.done_before
    expected = one.shard.seconds * total / shown.total if one.done_before else one.shard.seconds
    if one.stage.measured and elapsed < expected:
        return expected - elapsed
    return elapsed * (total - done) / done if done and elapsed else None
