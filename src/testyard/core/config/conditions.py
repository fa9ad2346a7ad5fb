"""The conditions of a test-db block."""

import operator
import re
import unicodedata
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from msgspec import Struct

from testyard.core.model.errors import Source
from testyard.core.model.gpus import find_gpu
from testyard.core.model.stage import Fact

BOUNDS = {"gte": operator.ge, "lte": operator.le, "gt": operator.gt, "lt": operator.lt}
_SIGNS = {"gte": ">=", "lte": "<=", "gt": ">", "lt": "<"}
_FOREIGN = re.compile(r"^[!^<>=~]|[|,{}\\]|\$$")  # the signs of other languages of patterns
_CAPABILITY = "compute_capability"


class Term(Struct, frozen=True):
    key: str
    source: Source
    value: str

    def holds(self, fact: Fact) -> bool:
        if self.key == "gpu" and (model := find_gpu(self.value)) and model.product == fact:
            return True
        if self.key == _CAPABILITY:
            fact = number(str(fact)) or fact
        is_number = not isinstance(fact, str | bool) and number(self.value) == fact
        return is_number or _plain(self.value) == _plain(str(fact))

    @property
    def flaw(self) -> str:
        """Why it may miss what its writer meant."""
        if "*" in self.value or _FOREIGN.search(self.value):
            return "A term is one exact value. Use wildcards or ranges."
        return _flaw_of_capability(self.key, [number(self.value) or 0])

    def __str__(self) -> str:
        return f"{self.key} = {self.value}"


class Range(Struct, frozen=True):
    key: str
    source: Source
    bounds: dict[str, float]

    def holds(self, fact: Fact) -> bool:
        value = number(str(fact))
        return value is not None and all(BOUNDS[op](value, to) for op, to in self.bounds.items())

    @property
    def flaw(self) -> str:
        return _flaw_of_capability(self.key, self.bounds.values())

    def __str__(self) -> str:
        if self.bounds.get("gte", "") == self.bounds.get("lte"):
            return f"{self.key} = {self.bounds['gte']:g}"
        return " and ".join(f"{self.key} {_SIGNS[op]} {to:g}" for op, to in self.bounds.items())


class Wildcard(Struct, frozen=True):
    key: str
    source: Source
    patterns: tuple[str, ...]

    def holds(self, fact: Fact) -> bool:
        name = str(fact).lower()
        # nvidia-smi prints the maker too.
        names = (_plain(name), f"nvidia{_plain(name)}") if self.key == "gpu" else ()
        return any(
            fnmatchcase(name, one.lower())
            or any(fnmatchcase(plain, _plain(one)) for plain in names if "nvidia" in one.lower())
            or Term(self.key, self.source, one).holds(fact)
            for one in self.patterns
        )

    @property
    def flaw(self) -> str:
        if any(_FOREIGN.search(one) or re.search(r"(?<!\d)\.\*", one) for one in self.patterns):
            return "Only *, ? and [] are special. List each alternative on its own."
        return ""

    def __str__(self) -> str:
        return f"{self.key} like {' or '.join(self.patterns)}"


Constraint = Term | Range | Wildcard


def unmet(constraints: tuple[Constraint, ...], facts: Mapping[str, Fact]) -> list[Constraint]:
    """A constraint on a key that the facts lack is met."""
    return [one for one in constraints if one.key in facts and not one.holds(facts[one.key])]


def _flaw_of_capability(key: str, values: Iterable[float]) -> str:
    is_scaled = key == _CAPABILITY and any(value >= 50 for value in values)
    return "Write a compute capability with its point, as 9.0." if is_scaled else ""


def _plain(text: str) -> str:
    """`Pre-Merge` means `pre_merge`."""
    text = unicodedata.normalize("NFKC", text).lower()
    return re.sub(r"(?<=\D)[-_ ]|[-_ ](?=\D)", "", text).strip()


def number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
