"""The question that `testyard fit` asks, made from its flags, and its answer as text or JSON."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from click import style
from msgspec import Struct, structs

from testyard.core.model.errors import UsageError, suggest
from testyard.core.model.gpus import find_gpu, gpu_models
from testyard.core.model.stage import Pool
from testyard.core.model.units import count, format_size
from testyard.core.report.text import one_line
from testyard.fit.assessment import Assessment, Capabilities, Demand, Fit, Gpus, Worker, gpus_in
from testyard.fit.models import FOLDERS, ModelFinder
from testyard.fit.requirements import Requirements, check_dtypes, make_worker, read_serving_config
from testyard.fit.sizes import ModelSize, UnknownSize

_HEADINGS = {
    Fit.FITS: ("Fits", "green"),
    Fit.UNKNOWN: ("Cannot tell", "yellow"),
    Fit.CANNOT_FIT: ("Cannot fit", "red"),
}


class WorkerOptions(Struct, frozen=True, kw_only=True):
    """Each flag stands for the key of a requirement's worker that has its name."""

    model: str | None
    count: int | None
    tp: int | None
    pp: int | None
    layers: int | None
    tokens: int | None
    dtype: str | None
    kv_dtype: str | None
    attn_backend: str | None


def gpus_named(name: str, number: int, pools: Mapping[str, Pool]) -> Gpus:
    pools = {key: pool for key, pool in pools.items() if pool.has_gpus}
    if name in pools:
        return gpus_in(pools[name], number)
    if model := find_gpu(name):
        return Gpus(number, model.name, model.memory, model.compute_capability)
    names = [*pools, *(one.name for one in gpu_models())]
    kin = [one for one in names if one.lower().startswith(f"{name.lower()}-")]
    fix = f"{suggest(name, kin or names)} For another GPU, name a pool that gives gpu_memory."
    raise UsageError(f"there is no GPU or pool {name!r}", fix)


def demand_of(requirements: Requirements, file: str | None, options: WorkerOptions) -> Demand:
    """The options override what the serving config in `file` says."""
    keys = {key: value for key, value in structs.asdict(options).items() if value}
    check_dtypes(keys)
    models = ModelFinder([Path.cwd(), *requirements.folders])
    workers = []
    for of_file in read_serving_config(Path(file), file) if file else [{}]:
        if not (own := of_file | keys).get("model"):
            raise UsageError("no model is named", "Give --model DIR.")
        if not models.find(own["model"]):
            fix = f"Give --model a folder with a config.json, or add its parent to {FOLDERS}."
            raise UsageError(f"the model {own['model']!r} is in no folder or cache here", fix)
        workers.append(make_worker(own, models))
        if isinstance(size := workers[-1].size, UnknownSize) and size.fault:
            raise size.fault
    return Demand(workers=tuple(workers), backends=_backends(requirements, file))


def _backends(requirements: Requirements, file: str | None) -> dict[str, Capabilities]:
    """Those of `[fit]`, or of a requirement for the same serving config."""
    root = requirements.project.root
    for one in requirements.all:
        named = one.serving_config
        if file and named and (root / named.value).resolve() == Path(file).resolve():
            return one.backends
    return requirements.backends


def fit_lines(demand: Demand, found: Assessment, remedies: Sequence[str]) -> Iterator[str]:
    yield from dict.fromkeys(filter(None, map(_model_line, demand.workers)))
    heading, colour = _HEADINGS[found.verdict]
    yield f"{style(heading, fg=colour, bold=True)}: {one_line(found.reason)}."
    if found.verdict is Fit.FITS:
        cache = "" if any(one.tokens for one in demand.workers) else "the KV cache (--tokens), "
        yield f"That is a lower bound: {cache}activations and CUDA graphs come on top."
    if remedies:
        yield "It would fit:"
        yield from (f"  {one_line(one)}" for one in remedies)


def _model_line(worker: Worker) -> str | None:
    if not isinstance(size := worker.size, ModelSize):
        return None
    facts = ["at least " * (not size.is_counted) + count(size.weights.parameters, "parameter")]
    facts += [count(len(size.layers), "layer")] * bool(size.layers)
    facts.append("at least " * bool(size.bound) + f"{format_size(size.weights.bytes)} of weights")
    basis = "a lower bound " * bool(size.bound) + f"from {size.basis}"
    return f"{style(one_line(worker.name), bold=True)}: {', '.join(facts)} ({basis})"


def fit_fields(
    demand: Demand, gpus: Gpus, found: Assessment, remedies: Sequence[str]
) -> dict[str, Any]:
    """The sizes at the top are those of the largest worker."""
    largest = max(demand.workers, key=lambda one: one.weight_bytes, default=None)
    sizes = _sizes(largest) if largest else {"parameters": None, "weight_bytes": None}
    return {
        "verdict": found.verdict,
        "reason": found.reason,
        **sizes,
        "workers": [
            {"model": one.name, "count": one.count, "gpus": one.gpus, **_sizes(one)}
            for one in demand.workers
        ],
        "gpus": gpus,
        "remedies": remedies,
    }


def _sizes(worker: Worker) -> dict[str, Any]:
    size = worker.size if isinstance(worker.size, ModelSize) else None
    return {
        "parameters": size.weights.parameters if size and size.is_counted else None,
        "weight_bytes": size.weights.bytes if size and not size.bound else None,
        "kv_cache_bytes": worker.cache_bytes if size and not worker.cache_doubt else None,
        "min_parameters": size.weights.parameters if size else None,
        "min_weight_bytes": size.weights.bytes if size else None,
        "min_kv_cache_bytes": worker.cache_bytes if size else None,
        "basis": size.basis if size else None,
    }
