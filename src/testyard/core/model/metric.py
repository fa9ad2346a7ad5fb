"""A number that a test or a benchmark measured."""

from typing import Literal

from msgspec import Struct

Direction = Literal["higher", "lower"]


class Metric(Struct, frozen=True):
    name: str
    value: float
    unit: str = ""
    better: Direction | None = None  # None: either way is a change, and neither is a regression
