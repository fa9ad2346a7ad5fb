"""Numbers that tests measure, and the thresholds that hold a benchmark's against their baselines.

Serving sets the thresholds when a run is planned. The verdict and the reports call `compare`, and
the store keeps the past values.
"""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

Direction = Literal["higher", "lower"]


class Metric(Struct, frozen=True):
    name: str
    value: float
    unit: str = ""
    better: Direction | None = None  # None: either way is a change, and neither is a regression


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


class Thresholds(Struct, frozen=True, kw_only=True):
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


def compare(thresholds: Thresholds, metrics: Iterable[Metric]) -> list[Comparison]:
    """Of the metrics with a limit that were measured."""
    measured = {one.name: one for one in metrics}

    def state(limit: Limit) -> State:
        if limit.is_missed_by(value := measured[limit.metric].value):
            return "warned" if thresholds.leniency or limit.excuses(value) else "regressed"
        return "no_baseline" if limit.baseline is None else "passed"

    limits = (limit for limit in thresholds.limits if limit.metric in measured)
    return [Comparison(limit, measured[limit.metric], state(limit)) for limit in limits]
