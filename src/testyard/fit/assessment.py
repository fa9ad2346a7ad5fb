"""Holds what a test demands against a stage's GPUs, and writes out the arithmetic.

`requirements.py` makes the demands and calls `assess`. `remedies.py` tries changed ones.
"""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum

from msgspec import Struct, structs

from testyard.core.model.stage import Pool
from testyard.core.model.units import count, format_size
from testyard.fit.sizes import ModelSize, UnknownSize

_CLAUSE = re.compile(r"\s*(>=|<=|==|!=|>|<|)\s*(\d{1,2}(?:\.\d)?)\s*")
_HOLDS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_HOLDS |= {"": operator.eq, "==": operator.eq, "!=": operator.ne}

# The driver keeps part of the total: of an L40S's 44.99 GiB, CUDA offers 44.39.
_SURELY_OFFERED = 0.98

_MAX_STEPS = 20_000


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
    windows: tuple[int, ...] = ()  # the most tokens that a layer keeps, repeated over the layers
    splits_requests: bool = False  # each rank caches its own requests, so none holds a copy
    uncounted: str = ""  # what it holds beyond its size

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
        tp = 1 if self.splits_requests else self.tp
        elements = sum(
            min(self.tokens, window, one.window or window) * one.elements * tp // min(tp, one.heads)
            for one, window in zip(cache.layers, itertools.cycle(self.windows or [self.tokens]))
        )
        return elements * (self.cache_bits or cache.bits or 0) // 8

    @property
    def bytes_per_gpu(self) -> int:
        return (self.weight_bytes + self.cache_bytes) // self.gpus

    @property
    def doubt(self) -> str:
        """Why its size is not known in full, if it is not."""
        if isinstance(self.size, UnknownSize):
            return f"the size of {self.name} is unknown: {self.size.why}"
        if isinstance(self.size, ModelSize) and (why := self.size.bound or self.uncounted):
            return f"only a lower bound of the size of {self.name} is known: {why}"
        return f"the KV cache of {self.name} is unknown: {why}" if (why := self.cache_doubt) else ""

    @property
    def cache_doubt(self) -> str:
        if not self.tokens or not isinstance(self.size, ModelSize):
            return ""
        if not (cache := self.size.cache) or cache.is_bound:
            return "there is no formula for its family or its quantisation"
        return "" if self.cache_bits or cache.bits else "its quantisation is not understood"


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


class Fit(StrEnum):
    FITS = "fits"  # an estimate, since activations and workspaces come on top
    UNKNOWN = "unknown"
    CANNOT_FIT = "cannot_fit"  # proved or declared


class Assessment(Struct, frozen=True):
    verdict: Fit
    reason: str = ""


def assess(demand: Demand, gpus: Gpus) -> Assessment:
    """The worst of all that can be said, with each reason for it."""
    if gpus.count == 0:
        return Assessment(Fit.CANNOT_FIT, "it needs a GPU, and the stage has none")
    parts = [assess_room(demand, gpus), *assess_capability(demand, gpus)]
    verdict = max((part.verdict for part in parts), key=list(Fit).index)
    reasons = (part.reason for part in parts if part.verdict is verdict)
    return Assessment(verdict, "; ".join(dict.fromkeys(filter(None, reasons))))


def assess_capability(demand: Demand, gpus: Gpus) -> Iterator[Assessment]:
    needs = {"it": demand.capabilities}
    for name in filter(None, (worker.backend for worker in demand.workers)):
        needs[f"the attention backend {name}"] = demand.backends.get(name.upper())
    for who, allowed in needs.items():
        said = f"{who} needs compute capability {allowed}, and the {gpus.name}"
        if allowed and not gpus.capability:
            yield Assessment(Fit.UNKNOWN, f"{said}'s is not known")
        elif allowed and gpus.capability and not allowed.allow(gpus.capability):
            yield Assessment(Fit.CANNOT_FIT, f"{said} has {gpus.capability}")


def gpus_needed(demand: Demand) -> int:
    return max([demand.gpus, *(worker.gpus for worker in demand.workers)])


def assess_room(demand: Demand, gpus: Gpus) -> Assessment:
    """A worker weighs what it is known to weigh, which may prove that there is none."""
    workers, number, memory = demand.workers, gpus.count, gpus.memory
    if number is None:
        return Assessment(Fit.UNKNOWN, "the stage does not say how many GPUs it has")
    if (needed := gpus_needed(demand)) > number:
        reason = f"it needs {count(needed, 'GPU')}, and has {number}"
        return Assessment(Fit.CANNOT_FIT, reason)
    if not workers:
        return Assessment(Fit.FITS)
    if not memory:
        return Assessment(Fit.UNKNOWN, "the pool does not say how much memory its GPUs have")
    where = f"one {gpus.name}" if number == 1 else f"the fullest of {number} x {gpus.name}"
    sums, has = _sums(workers), f"which has {format_size(memory)}"
    placed = can_place(workers, number, memory)
    if placed is False:
        if (least := _least_load(workers, number)) > memory:
            return Assessment(Fit.CANNOT_FIT, f"{sums}: {format_size(least)} on {where}, {has}")
        reason = f"{sums}: however they are placed, too much on {where}, {has}"
        return Assessment(Fit.CANNOT_FIT, reason)
    if doubts := [worker.doubt for worker in workers if worker.doubt]:
        return Assessment(Fit.UNKNOWN, "; ".join(dict.fromkeys(doubts)))
    if placed is None:
        return Assessment(Fit.UNKNOWN, f"{sums}: there are too many placements to try")
    load = fullest(workers, number)
    amount = format_size(load) if load <= memory else f"at most {format_size(memory)}"
    reason = f"{sums}: {amount} on {where}, {has}"
    if can_place(workers, number, int(memory * _SURELY_OFFERED)):
        return Assessment(Fit.FITS, reason)
    return Assessment(Fit.UNKNOWN, f"{reason} in all, and CUDA offers a little less")


def _sums(workers: Sequence[Worker]) -> str:
    alike: Counter[Worker] = Counter()
    for worker in (one for one in workers if one.bytes_per_gpu):
        alike[structs.replace(worker, count=1, backend=None)] += worker.count
    return " + ".join(f"{count(n, 'worker')} x {_term(worker)}" for worker, n in alike.items())


def _term(worker: Worker) -> str:
    details = []
    if isinstance(worker.size, ModelSize):
        layers = len(worker.size.layers)
        details = [worker.name, count(layers, "layer")] if layers else [worker.name]
    if cache := worker.cache_bytes:
        amount = "at least " * bool(worker.cache_doubt) + format_size(cache)
        details.append(f"with {amount} of KV cache for {count(worker.tokens, 'token')}")
    if worker.gpus > 1:
        details.append(f"split over {worker.gpus} GPUs")
    total = "at least " * bool(worker.doubt) + format_size(worker.weight_bytes + cache)
    return f"{total} ({', '.join(details)})" if details else total


def can_place(workers: Sequence[Worker], gpus: int, memory: int) -> bool | None:
    """Each rank of a worker takes a GPU of its own. None if there are too many ways to try."""
    if any(worker.gpus > gpus for worker in workers) or _least_load(workers, gpus) > memory:
        return False
    if fullest(workers, gpus) <= memory:
        return True
    states, steps = {(0,) * gpus}, 0
    for worker in sorted(workers, key=lambda one: -one.bytes_per_gpu):
        size = worker.bytes_per_gpu
        for _ in range(worker.count):
            reached = set()
            for loads in states:
                free = [at for at, load in enumerate(loads) if load + size <= memory]
                for chosen in itertools.combinations(free, worker.gpus):
                    if (steps := steps + 1 + gpus // 8) > _MAX_STEPS:
                        return None
                    after = list(loads)
                    for at in chosen:
                        after[at] += size
                    reached.add(tuple(sorted(after)))
            if not (states := reached):
                return False
    return True


def fullest(workers: Sequence[Worker], gpus: int) -> int:
    """The load of the fullest GPU, if the largest workers go first and to the emptiest GPUs."""
    loads = {0: gpus}  # how many GPUs carry each
    for worker in sorted(workers, key=lambda one: -one.bytes_per_gpu):
        size = worker.bytes_per_gpu
        for _ in range(worker.count):
            left, moves = worker.gpus, []
            for load in sorted(loads):
                moves.append((load, min(left, loads[load])))
                left -= moves[-1][1]
            for load, moved in moves:
                loads[load] -= moved
                loads[load + size] = loads.get(load + size, 0) + moved
            loads = {load: number for load, number in loads.items() if number}
    return max(loads)


def _least_load(workers: Sequence[Worker], gpus: int) -> int:
    """What the fullest GPU carries at least, however the workers are placed."""
    sized = sorted(((one.bytes_per_gpu, one.count * one.gpus) for one in workers), reverse=True)
    least = -(-sum(size * ranks for size, ranks in sized) // gpus)
    as_large = 0
    for size, ranks in sized:
        as_large += ranks
        least = max(least, size * -(-as_large // gpus))
    return least
