"""Holds a demand against GPUs, and writes out the arithmetic."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum

from msgspec import Struct, structs

from testyard.core.model.units import count, format_size
from testyard.fit.demand import Demand, Gpus, Worker
from testyard.fit.packing import can_place, fullest, least_load
from testyard.fit.size import ModelSize

# The driver keeps part of the total: of an L40S's 44.99 GiB, CUDA offers 44.39.
_SURELY_OFFERED = 0.98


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
    """Workers of unknown size weigh nothing, so the others may still prove that there is none."""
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
        if (least := least_load(workers, number)) > memory:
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
        details = [
            worker.name,
            *[count(len(worker.size.layers), "layer")] * bool(worker.size.layers),
        ]
    if cache := worker.cache_bytes:
        details.append(f"with {format_size(cache)} of KV cache for {count(worker.tokens, 'token')}")
    if worker.gpus > 1:
        details.append(f"split over {worker.gpus} GPUs")
    total = format_size(worker.weight_bytes + cache)
    return f"{total} ({', '.join(details)})" if details else total
