"""The conditions of a test-db block."""

import operator
import re
import unicodedata
from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec import Struct

from testyard.catalog.gpus import find_gpu
from testyard.model.errors import Source
from testyard.model.stage import Fact

BOUNDS = {"gte": operator.ge, "lte": operator.le, "gt": operator.gt, "lt": operator.lt}
_SIGNS = {"gte": ">=", "lte": "<=", "gt": ">", "lt": "<"}


class Term(Struct, frozen=True):
    key: str
    source: Source
    value: str

    def holds(self, fact: Fact) -> bool:
        if self.key == "gpu" and (model := find_gpu(self.value)) and model.product == fact:
            return True
        is_number = not isinstance(fact, str | bool) and number(self.value) == fact
        return is_number or _plain(self.value) == _plain(str(fact))

    def __str__(self) -> str:
        return f"{self.key} = {self.value}"


class Range(Struct, frozen=True):
    key: str
    source: Source
    bounds: dict[str, float]

    def holds(self, fact: Fact) -> bool:
        value = number(str(fact))
        return value is not None and all(BOUNDS[op](value, to) for op, to in self.bounds.items())

    def __str__(self) -> str:
        if self.bounds.get("gte", "") == self.bounds.get("lte"):
            return f"{self.key} = {self.bounds['gte']:g}"
        return " and ".join(f"{self.key} {_SIGNS[op]} {to:g}" for op, to in self.bounds.items())


class Wildcard(Struct, frozen=True):
    key: str
    source: Source
    patterns: tuple[str, ...]

    def holds(self, fact: Fact) -> bool:
        return any(
            fnmatchcase(str(fact).lower(), one.lower())
            or Term(self.key, self.source, one).holds(fact)
            for one in self.patterns
        )

    def __str__(self) -> str:
        return f"{self.key} like {' or '.join(self.patterns)}"


Constraint = Term | Range | Wildcard


def unmet(constraints: tuple[Constraint, ...], facts: Mapping[str, Fact]) -> list[Constraint]:
    """A constraint on a key that the facts lack is met."""
    return [one for one in constraints if one.key in facts and not one.holds(facts[one.key])]


def are_met(constraints: tuple[Constraint, ...], facts: Mapping[str, Fact]) -> bool:
    return all(one.key not in facts or one.holds(facts[one.key]) for one in constraints)


def _plain(text: str) -> str:
    """`Pre-Merge` means `pre_merge`."""
    text = unicodedata.normalize("NFKC", text).lower()
    return re.sub(r"(?<=\D)[-_ ]|[-_ ](?=\D)", "", text).strip()


def number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
