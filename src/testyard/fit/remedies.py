"""The smallest changes, each of one kind, after which a demand would fit."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct, structs

from testyard.core.executors import executor_of
from testyard.core.model.gpus import gpu_models
from testyard.core.model.stage import Pool
from testyard.core.model.units import count
from testyard.fit.assessment import (
    Demand,
    Fit,
    Gpus,
    assess,
    assess_capability,
    assess_room,
    gpus_in,
    gpus_needed,
)
from testyard.fit.sizes import ModelSize

_MAX_GPUS = 1024
_NAMED = 3


class Alternative(Struct, frozen=True):
    """Somewhere else to run. `gpus.count` is the most that it can give, if there is a limit."""

    gpus: Gpus
    pool: str | None = None


def other_pools(pools: Mapping[str, Pool], own: Gpus) -> list[Alternative]:
    others = []
    for name, pool in pools.items():
        # Only Slurm gives a stage more GPUs than one node has.
        gpus = gpus_in(pool, None if executor_of(pool).spans_nodes else pool.gpus_per_node)
        if pool.has_gpus and _just(gpus, own.count or 0) != own:
            others.append(Alternative(gpus, name))
    return others


def table_gpus(own: Gpus) -> list[Alternative]:
    """As many as there are now, of each other kind."""
    kinds = {m.name: Gpus(own.count, m.name, m.memory, m.compute_capability) for m in gpu_models()}
    return [Alternative(gpus) for name, gpus in kinds.items() if name != own.name]


def remedies(demand: Demand, gpus: Gpus, others: Iterable[Alternative]) -> list[str]:
    """Each completes the sentence "It would fit ..."."""
    here = [""] if assess_room(demand, gpus).verdict is not Fit.CANNOT_FIT else _room(demand, gpus)
    if any(one.verdict is Fit.CANNOT_FIT for one in assess_capability(demand, gpus)):
        backend = _backend(demand, gpus)
        here = [" and ".join(filter(None, (one, backend))) for one in here if backend]
    elsewhere = sorted(_elsewhere(demand, others))[:_NAMED]
    return [f"with {one}" for one in here if one] + [f"on {text}" for *_, text in elsewhere]


def _has_room(demand: Demand, gpus: Gpus) -> bool:
    """Workers of unknown size count only for the GPUs that they span. A bound proves no room."""
    if any(worker.doubt and worker.bytes_per_gpu for worker in demand.workers):
        return False
    known = tuple(worker for worker in demand.workers if not worker.doubt)
    sized = structs.replace(demand, workers=known, gpus=gpus_needed(demand))
    return assess_room(sized, gpus).verdict is Fit.FITS


def _fewest_gpus(demand: Demand, gpus: Gpus, most: int = _MAX_GPUS) -> int | None:
    def is_enough(number: int) -> bool:
        return _has_room(demand, _just(gpus, number))

    found = bisect_left(range(most + 1), True, lo=1, key=is_enough)
    return found if found <= most else None


def _room(demand: Demand, gpus: Gpus) -> list[str]:
    if not gpus.memory:
        return [count(gpus_needed(demand), "GPU")]
    return [*filter(None, (_more_gpus(demand, gpus), _fewer_layers(demand, gpus)))]


def _more_gpus(demand: Demand, gpus: Gpus) -> str | None:
    if number := _fewest_gpus(demand, gpus):
        return count(number, "GPU")
    for tp in (2, 4, 8, 16, 32, 64):
        workers = tuple(
            one
            if _has_room(Demand(workers=(structs.replace(one, count=1),)), _just(gpus, one.gpus))
            else structs.replace(one, tp=max(one.tp, tp))
            for one in demand.workers
        )
        if number := _fewest_gpus(structs.replace(demand, workers=workers), gpus):
            return f"tp = {tp}" + f" on {number} GPUs" * (number > (gpus.count or 0))
    return None


def _just(gpus: Gpus, number: int) -> Gpus:
    return structs.replace(gpus, count=number)


def _fewer_layers(demand: Demand, gpus: Gpus) -> str | None:
    def is_too_many(layers: int) -> bool:
        workers = tuple(
            structs.replace(one, size=one.size.with_layers(layers))
            if isinstance(one.size, ModelSize) and len(one.size.layers) > layers
            else one
            for one in demand.workers
        )
        return not _has_room(structs.replace(demand, workers=workers), gpus)

    depths = [len(one.size.layers) for one in demand.workers if isinstance(one.size, ModelSize)]
    most = bisect_left(range(1, max(depths, default=0)), True, key=is_too_many)
    return f"at most {count(most, 'layer')}" if most else None


def _backend(demand: Demand, gpus: Gpus) -> str | None:
    capability = gpus.capability or ""
    if demand.capabilities and not demand.capabilities.allow(capability):
        return None
    able = [name for name, allowed in demand.backends.items() if allowed.allow(capability)]
    if able:
        return f"the attention backend {' or '.join(able)}"
    return f"an attention backend that runs on {capability}"


def _elsewhere(demand: Demand, others: Iterable[Alternative]) -> Iterator[tuple[int, int, str]]:
    """The fewest and smallest GPUs sort first."""
    for other in others:
        number = _fewest_gpus(demand, other.gpus, other.gpus.count or _MAX_GPUS)
        if number and assess(demand, _just(other.gpus, number)).verdict is Fit.FITS:
            text = f"{number} x {other.gpus.name}"
            if other.pool:
                text = f"{count(number, 'GPU')} of the pool {other.pool}"
            yield number, other.gpus.memory or 0, text
