"""A run's shards over time, and the GPUs that they held together."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from testyard.core.executors import gpus_held
from testyard.core.model.run import Attempt
from testyard.core.model.units import format_duration
from testyard.dashboard.charts import round_step, tick
from testyard.dashboard.run_view import RunView

_MOST_TICKS = 5


class _Bar(Struct, frozen=True):
    kind: str  # "queued", or how the attempt went
    x: float
    width: float
    text: str


class _Lane(Struct, frozen=True):
    shard: str
    state: str
    gpus: int
    nodes: str
    bars: list[_Bar]
    queued: float
    ran: float


class _PoolLanes(Struct, frozen=True):
    name: str
    lanes: list[_Lane]
    peak: int  # of the GPUs held at once
    held: str  # those GPUs over time, as the points of a polygon in a square of 100


class _Timeline(Struct, frozen=True):
    pools: list[_PoolLanes]
    ticks: list[tuple[float, str]]


class _Span(Struct, frozen=True):
    attempt: Attempt
    state: str
    stored: float
    began: float  # or the end, if it never did
    ended: float


def timeline_of(view: RunView, failed_shards: set[str]) -> _Timeline | None:
    """Lays the shards out over time, in percentages, so that it fits any width."""
    if not (spans := [span for one in view.attempts if (span := _span(view, one))]):
        return None
    start = min(span.stored for span in spans)
    length = max(0.1, max(span.ended for span in spans) - start)
    by_shard = defaultdict(list)
    for span in spans:
        pool = span.attempt.pool or view.planned[span.attempt.stage].pool.name
        by_shard[span.attempt.shard, pool].append(span)

    def place(moment: float) -> float:
        return round(100 * (moment - start) / length, 2)

    lanes: dict[str, list[_Lane]] = defaultdict(list)
    changes: dict[str, Counter[float]] = defaultdict(Counter)
    passed = {one.name for one in view.stages() if one.state == "passed"}
    for stage in view.planned.values():
        for shard, pool in itertools.product(stage.shards, (one.name for one in stage.pools)):
            if not (own := by_shard.get((name := shard.name, pool))):
                continue
            gpus = gpus_held(stage, name, pool)
            # A stage can fail with no test failing, so only its verdict makes a shard green.
            ending = "passed" if stage.name in passed else "finished"
            ending = "failed" if name in failed_shards else ending
            bars = []
            for span in own:
                for kind, since, until, text in _parts(span, ending):
                    width = round(place(until) - place(since), 2)
                    bars.append(_Bar(kind, place(since), width, text))
                changes[pool][span.began] += gpus
                changes[pool][span.ended] -= gpus
            nodes = ", ".join(dict.fromkeys(one.attempt.node for one in own if one.attempt.node))
            queued = sum(one.began - one.stored for one in own)
            ran = sum(one.ended - one.began for one in own)
            lanes[pool].append(_Lane(name, bars[-1].kind, gpus, nodes, bars, queued, ran))
    pools = [
        _PoolLanes(name, own, *_held([(place(at), by) for at, by in sorted(changes[name].items())]))
        for name, own in lanes.items()
    ]
    step = round_step(length / _MOST_TICKS, "s")
    moments = [step * number for number in range(int(0.95 * length / step) + 1)]
    return _Timeline(pools, [(place(start + at), tick(at, "s")) for at in moments])


def _span(view: RunView, attempt: Attempt) -> _Span | None:
    """One that has not begun was queued for as long as the run is known to have lived."""
    if attempt.is_reused:
        return None
    until = view.row.created + view.seconds
    until = min(attempt.ended or until, until)
    began, ended = view.span(attempt) or (until, until)
    stored = min(attempt.stored or began, began)
    return _Span(attempt, view.state_of(attempt), stored, began, max(began, ended))


def _parts(span: _Span, ending: str) -> Iterator[tuple[str, float, float, str]]:
    attempt, waited, ran = span.attempt, span.began - span.stored, span.ended - span.began
    title = f"Attempt {attempt.number}"
    yield "queued", span.stored, span.began, f"{title} was queued for {format_duration(waited)}"
    if ran or not attempt.is_active:
        kind = ending if span.state == "finished" else span.state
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
