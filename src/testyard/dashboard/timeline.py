"""Lays a run's shards out over time. Positions are percentages, so that any width will do."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from testyard.core.model.run import Attempt, AttemptState
from testyard.core.model.units import format_duration
from testyard.dashboard.charts import round_step, tick
from testyard.dashboard.run_view import RunView

_MOST_TICKS = 5


class Bar(Struct, frozen=True):
    kind: str  # "queued", or how the attempt went
    x: float
    width: float
    text: str


class Lane(Struct, frozen=True):
    shard: str
    state: str
    gpus: int
    nodes: str
    bars: list[Bar]
    queued: float
    ran: float


class PoolLanes(Struct, frozen=True):
    name: str
    lanes: list[Lane]
    peak: int  # of the GPUs held at once
    held: str  # those GPUs over time, as the points of a polygon in a square of 100


class Timeline(Struct, frozen=True):
    pools: list[PoolLanes]
    ticks: list[tuple[float, str]]


class _Span(Struct, frozen=True):
    attempt: Attempt
    stored: float
    began: float  # or the end, if it never did
    ended: float


def timeline(view: RunView, failed_shards: set[str]) -> Timeline | None:
    spans = {(one.shard, one.number): span for one in view.attempts if (span := _span(view, one))}
    if not spans:
        return None
    start = min(span.stored for span in spans.values())
    length = max(0.1, max(span.ended for span in spans.values()) - start)
    by_shard = defaultdict(list)
    for span in spans.values():
        by_shard[span.attempt.shard].append(span)

    def place(moment: float) -> float:
        return round(100 * (moment - start) / length, 2)

    lanes: dict[str, list[Lane]] = defaultdict(list)
    changes: dict[str, Counter[float]] = defaultdict(Counter)
    passed = {one.name for one in view.stages() if one.state == "passed"}
    for stage in view.planned.values():
        gpus = stage.devices * stage.config.nodes
        for name in (shard.name for shard in stage.shards if shard.name in by_shard):
            own = by_shard[name]
            # A stage can fail with no test failing, so only its verdict makes a shard green.
            ending = "passed" if stage.name in passed else "finished"
            bars = [
                Bar(kind, place(since), round(place(until) - place(since), 2), text)
                for span in own
                for kind, since, until, text in _parts(
                    span, "failed" if name in failed_shards else ending
                )
            ]
            for span in own:
                changes[stage.pool.name][span.began] += gpus
                changes[stage.pool.name][span.ended] -= gpus
            nodes = ", ".join(dict.fromkeys(one.attempt.node for one in own if one.attempt.node))
            queued = sum(one.began - one.stored for one in own)
            ran = sum(one.ended - one.began for one in own)
            lanes[stage.pool.name].append(Lane(name, bars[-1].kind, gpus, nodes, bars, queued, ran))
    pools = [
        PoolLanes(name, own, *_held([(place(at), by) for at, by in sorted(changes[name].items())]))
        for name, own in lanes.items()
    ]
    step = round_step(length / _MOST_TICKS, "s")
    moments = [step * number for number in range(int(0.95 * length / step) + 1)]
    return Timeline(pools, [(place(start + at), tick(at, "s")) for at in moments])


def _span(view: RunView, attempt: Attempt) -> _Span | None:
    ended = time.time() if attempt.is_active else attempt.ended
    if ended is None or attempt.reason == "reused":
        return None
    began = min(view.began(attempt) or ended, ended)
    return _Span(attempt, min(attempt.stored or began, began), began, ended)


def _parts(span: _Span, ending: str) -> Iterator[tuple[str, float, float, str]]:
    attempt, waited, ran = span.attempt, span.began - span.stored, span.ended - span.began
    title = f"Attempt {attempt.number}"
    yield "queued", span.stored, span.began, f"{title} was queued for {format_duration(waited)}"
    if ran or not attempt.is_active:
        kind = "running" if attempt.is_active else attempt.state.value
        if attempt.state is AttemptState.FINISHED:
            kind = ending
        text = f"{title}, {format_duration(ran)}: {kind} {attempt.reason}"
        yield kind, span.began, span.ended, text.strip()


def _held(changes: list[tuple[float, int]]) -> tuple[int, str]:
    levels = list(itertools.accumulate((by for _, by in changes), initial=0))
    peak = max(levels)
    corners = (
        f"{x},{100 - 100 * level / max(peak, 1):.0f}"
        for (x, _), pair in zip(changes, itertools.pairwise(levels), strict=True)
        for level in pair
    )
    return peak, " ".join(corners)
