"""What a test asks of the GPUs, and what a stage has to give."""

import operator
import re
from collections.abc import Sequence

from msgspec import Struct

from testyard.core.model.stage import Pool, Stage
from testyard.fit.size import ModelSize, UnknownSize

_CLAUSE = re.compile(r"\s*(>=|<=|==|!=|>|<|)\s*(\d{1,2}(?:\.\d)?)\s*")
_HOLDS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_HOLDS |= {"": operator.eq, "==": operator.eq, "!=": operator.ne}


class Capabilities(Struct, frozen=True):
    """Any one of the choices will do. Each is comparisons joined by commas, which must all hold."""

    choices: tuple[str, ...]

    @classmethod
    def parse(cls, choices: Sequence[str]) -> "Capabilities":
        for choice in choices or [""]:
            clauses = [_CLAUSE.fullmatch(clause) for clause in choice.split(",")]
            if not all(clauses) or (len(clauses) > 1 and not all(c and c[1] for c in clauses)):
                raise ValueError(f"{choice!r} names no compute capabilities")
        return cls(tuple(choices))

    def allow(self, capability: str) -> bool:
        return any(
            all(_HOLDS[sign](float(capability), float(to)) for sign, to in _CLAUSE.findall(choice))
            for choice in self.choices
        )

    def __str__(self) -> str:
        return " or ".join(self.choices)


class Worker(Struct, frozen=True, kw_only=True):
    """`count` processes or servers that are alike, each spread over `tp` x `pp` GPUs."""

    name: str = ""  # of the model, as the user wrote it
    size: ModelSize | UnknownSize | int  # a number is the declared bytes of one whole worker
    count: int = 1
    tp: int = 1
    pp: int = 1
    tokens: int = 0
    cache_bits: int | None = None
    backend: str | None = None  # of attention

    @property
    def gpus(self) -> int:
        return self.tp * self.pp

    @property
    def weight_bytes(self) -> int:
        if isinstance(self.size, ModelSize):
            return self.size.weights.bytes
        return self.size if isinstance(self.size, int) else 0

    @property
    def cache_bytes(self) -> int:
        """Over all its GPUs, where each rank beyond the number of heads holds a copy."""
        if not isinstance(self.size, ModelSize) or not (cache := self.size.cache):
            return 0
        kept = sum(min(self.tokens, window or self.tokens) for window in cache.windows)
        whole = kept * cache.elements * (self.cache_bits or cache.bits) // 8
        return whole * self.tp // min(self.tp, cache.heads)

    @property
    def bytes_per_gpu(self) -> int:
        return (self.weight_bytes + self.cache_bytes) // self.gpus

    @property
    def doubt(self) -> str:
        """Why its size is not known in full, if it is not."""
        if isinstance(self.size, UnknownSize):
            return f"the size of {self.name} is unknown: {self.size.why}"
        if self.tokens and isinstance(self.size, ModelSize) and not self.size.cache:
            return f"the KV cache of {self.name} is unknown: there is no formula for its family"
        return ""


class Demand(Struct, frozen=True, kw_only=True):
    workers: tuple[Worker, ...] = ()  # all alive at once
    gpus: int = 1
    capabilities: Capabilities | None = None
    backends: dict[str, Capabilities] = {}  # by name in capitals


class Gpus(Struct, frozen=True):
    """None stands for what is not known."""

    count: int | None
    name: str = "GPU"
    memory: int | None = None  # of one, in total: CUDA offers a little less
    capability: str | None = None


def gpus_in(pool: Pool, count: int | None) -> Gpus:
    if found := pool.found:
        count = found.count if count is None else count
        return Gpus(count, found.name, found.memory, found.compute_capability)
    return Gpus(count, pool.gpu or "GPU", pool.gpu_memory, pool.compute_capability)


def gpus_of(stage: Stage, pool: Pool) -> Gpus:
    return gpus_in(pool, stage.gpus)
