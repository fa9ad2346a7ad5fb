"""The answer of `fit`, for people and for scripts."""

from collections.abc import Iterator, Sequence
from typing import Any

from click import style

from testyard.core.model.units import count, format_size
from testyard.core.report.text import one_line
from testyard.fit.assessment import Assessment, Fit
from testyard.fit.demand import Demand, Gpus, Worker
from testyard.fit.size import ModelSize

_HEADINGS = {
    Fit.FITS: ("Fits", "green"),
    Fit.UNKNOWN: ("Cannot tell", "yellow"),
    Fit.CANNOT_FIT: ("Cannot fit", "red"),
}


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
    facts = [count(size.weights.parameters, "parameter")] * (not size.is_packed)
    facts += [count(len(size.layers), "layer")] * bool(size.layers)
    facts.append(f"{format_size(size.weights.bytes)} of weights")
    return f"{style(one_line(worker.name), bold=True)}: {', '.join(facts)} (from {size.basis})"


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
        "parameters": size.weights.parameters if size and not size.is_packed else None,
        "weight_bytes": size.weights.bytes if size else None,
        "kv_cache_bytes": None if worker.doubt else worker.cache_bytes,
        "basis": size.basis if size else None,
    }
