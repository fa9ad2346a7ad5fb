"""The rule that holds a benchmark's metrics against their baselines."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Literal

from msgspec import Struct, structs

from testyard.core.model.metric import Direction, Metric

HISTORY_SECONDS = 90 * 86400
BEFORE_MERGE, AFTER_MERGE = 0.10, 0.05
_SMOOTHED_DAYS = 3


class PastValue(Struct, frozen=True):
    """A metric in an earlier run with equal settings."""

    run: int
    at: float
    value: float
    merged: bool


class Limit(Struct, frozen=True, kw_only=True):
    metric: str
    better: Direction
    settings: str  # a digest of all that must be equal for two values to compare
    tolerance: float
    baseline: float | None = None
    origin: str = ""  # of the baseline
    on_base: PastValue | None = None  # the latest after a merge, if that misses the limit too

    @property
    def worst(self) -> float | None:
        """The worst value that passes."""
        share = -self.tolerance if self.better == "higher" else self.tolerance
        return None if self.baseline is None else self.baseline * (1 + share)

    def is_missed_by(self, value: float) -> bool:
        if self.worst is None or math.isclose(value, self.worst):
            return False
        return value < self.worst if self.better == "higher" else value > self.worst

    def excuses(self, value: float) -> bool:
        """A regression of the base is no cover for another on top of it."""
        base = self.on_base
        return bool(base and not structs.replace(self, baseline=base.value).is_missed_by(value))


class Gate(Struct, frozen=True, kw_only=True):
    """Fixed when the run is planned, so that whoever judges its events judges alike."""

    limits: tuple[Limit, ...]
    merged: bool = False
    feeds_baselines: bool = True
    leniency: str = ""  # why a regression only warns


State = Literal["passed", "regressed", "warned", "no_baseline"]


class Comparison(Struct, frozen=True):
    limit: Limit
    measured: Metric
    state: State

    @property
    def change(self) -> float | None:
        return self.measured.value / self.limit.baseline - 1 if self.limit.baseline else None

    def __str__(self) -> str:
        one, limit = self.measured, self.limit
        return (
            f"{one.name} is {one.value:,.2f} {one.unit}, {abs(self.change or 0):.1%} "
            f"{'below' if limit.better == 'higher' else 'above'} its baseline of "
            f"{limit.baseline:,.2f}, where {limit.tolerance * 100:g}% is allowed"
        )


def compare(gate: Gate, metrics: Iterable[Metric]) -> list[Comparison]:
    """Of the gated metrics that were measured."""
    measured = {one.name: one for one in metrics}

    def state(limit: Limit) -> State:
        if limit.is_missed_by(value := measured[limit.metric].value):
            return "warned" if gate.leniency or limit.excuses(value) else "regressed"
        return "no_baseline" if limit.baseline is None else "passed"

    limits = (limit for limit in gate.limits if limit.metric in measured)
    return [Comparison(limit, measured[limit.metric], state(limit)) for limit in limits]


def baseline_of(past_values: Iterable[PastValue], better: Direction) -> float:
    """Near the best that the smoothed daily means have been, so that a slow drift shows too."""
    by_day = defaultdict(list)
    for one in past_values:
        by_day[one.at // 86400].append(one.value)
    days = [fmean(by_day[day]) for day in sorted(by_day)]
    ends = range(1, len(days) + 1)
    smoothed = sorted(fmean(days[max(0, end - _SMOOTHED_DAYS) : end]) for end in ends)
    place = (len(smoothed) - 1) * (0.95 if better == "higher" else 0.05)
    low, high = smoothed[math.floor(place)], smoothed[math.ceil(place)]
    return low + (high - low) * (place % 1)
