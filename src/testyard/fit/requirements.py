"""`[[requirement]]` and `[fit]`. Models and serving configs are read when first asked for."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from testyard.core.config.catalog import Catalog
from testyard.core.config.files import Setting, Table
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import Positive, Strings
from testyard.core.model.units import Bytes
from testyard.fit.demand import Capabilities, Demand, Worker
from testyard.fit.served_workers import read_served_workers
from testyard.fit.sizes.precision import CACHE_DTYPES, DTYPES
from testyard.fit.sizes.shelf import Shelf
from testyard.worker.ids import covers

_Capabilities = str | float | tuple[str | float, ...]
_MODEL_KEYS: dict[str, Any] = {
    "model": str,  #: The model that the worker loads: a folder, or a Hugging Face name.
    "layers": Positive,  #: Overrides the model's number of layers.
    "tokens": Annotated[int, Meta(ge=1, le=1 << 40)],  #: Adds a KV cache for so many tokens.
    #: `float32`, `bfloat16` or `float16` replaces the stored type of what is not quantised.
    #: `fp8`, `int8`, `nvfp4`, `mxfp4` or `int4` quantises the layers' matrices.
    "dtype": str,
    #: The KV cache's type: a float type (by default the model's), `fp8`, `int8` or `nvfp4`.
    "kv_dtype": str,
}
# At the top of a requirement, these hold for each worker that does not set them.
_SHARED_KEYS = _MODEL_KEYS | {
    "tp": Positive,  #: The tensor parallel size. A worker is split evenly over `tp` x `pp` GPUs.
    "pp": Positive,  #: The pipeline parallel size.
    "attn_backend": str,  #: The worker's attention backend.
}
WORKER_KEYS = _SHARED_KEYS | {
    "memory": Bytes,  #: All that one worker takes, over all its GPUs. Give this or `model`.
    "count": Positive,  #: How many such workers there are.
}
FIT_KEYS = {
    "models": Strings,  #: More folders in which to look for models.
    "attn_backends": dict[str, _Capabilities],  #: Each backend's compute capabilities.
}
KEYS = _SHARED_KEYS | {
    "tests": str | Strings,  #: Patterns of the tests, written as lists write ids.
    "workers": tuple[dict[str, Any], ...],  #: The workers that are alive at once.
    "memory": Bytes,  #: All that a lone worker takes, over all its GPUs.
    "serving_config": str,  #: A serving config that gives the workers.
    "gpus": Positive,  #: The least number of GPUs.
    #: A minimum (`">=9.0"`), a range (`">=9.0,<12.0"`) or a set (`["9.0", "10.0"]`).
    "compute_capability": _Capabilities,
    "attn_backends": dict[str, _Capabilities],  #: Adds to `attn_backends` under `[fit]`.
    "fills_gpu": bool,  #: The tests take whatever memory they find, so their peaks say nothing.
}


class Requirement(Struct, frozen=True, eq=False, kw_only=True):
    source: Source
    tests: Strings  # patterns
    gpus: int
    capabilities: Capabilities | None
    backends: dict[str, Capabilities]
    fills_gpu: bool
    workers: tuple[dict[str, Any], ...]
    shared: dict[str, Any]
    serving_config: Setting | None


class Requirements:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        config, root = catalog.document, catalog.root
        fit = config.top.table("fit").settings(FIT_KEYS, "[fit]")
        folders = fit["models"].value if "models" in fit else ()
        self.folders = [root, *(root / os.path.expanduser(folder) for folder in folders)]
        self.backends = _backends(fit)
        self.all = [_requirement(one, self.backends) for one in config.top.array("requirement")]
        self._shelf = Shelf(self.folders, tree=root if catalog.is_confined else None)
        self._covering: dict[str, list[Requirement]] = {}
        self._demands: dict[Requirement, Demand] = {}

    def covering(self, scope: str) -> list[Requirement]:
        """Those that speak of every test in the scope."""
        if scope not in self._covering:
            found = [one for one in self.all if any(covers(text, scope) for text in one.tests)]
            self._covering[scope] = found
        return self._covering[scope]

    def demand(self, requirement: Requirement) -> Demand:
        if requirement not in self._demands:
            self._demands[requirement] = Demand(
                workers=tuple(make_worker(one, self._shelf) for one in self._workers(requirement)),
                gpus=requirement.gpus,
                capabilities=requirement.capabilities,
                backends=requirement.backends,
            )
        return self._demands[requirement]

    def _workers(self, requirement: Requirement) -> Iterator[dict[str, Any]]:
        if setting := requirement.serving_config:
            path = self.catalog.file(setting.value)
            if not path.is_file():
                fix = "Give it relative to testyard.toml."
                raise UsageError(f"there is no file {setting.value}", fix, setting.source)
            for served in read_served_workers(path, setting.value):
                if not (keys := served | requirement.shared)["model"]:
                    fix = 'Add model = "DIR" to the requirement.'
                    raise UsageError(f"{setting.value} names no model", fix, setting.source)
                yield keys
        yield from requirement.workers


def make_worker(keys: dict[str, Any], shelf: Shelf) -> Worker:
    model = None if "memory" in keys else keys["model"]
    return Worker(
        name=model or "",
        size=shelf.size(model, keys.get("layers"), keys.get("dtype")) if model else keys["memory"],
        count=keys.get("count", 1),
        tp=keys.get("tp", 1),
        pp=keys.get("pp", 1),
        tokens=keys.get("tokens") or 0,
        cache_bits=CACHE_DTYPES.get(keys.get("kv_dtype") or ""),
        backend=keys.get("attn_backend"),
    )


def _requirement(table: Table, backends: dict[str, Capabilities]) -> Requirement:
    settings = table.settings(KEYS, "[[requirement]]")
    values = _values(settings)
    tests = values.get("tests", ())
    tests = (tests,) if isinstance(tests, str) else tests
    if not tests or not all(tests):
        fix = 'Add tests = "path/test_file.py::test_name*".'
        raise UsageError("a requirement must name its tests", fix, table.source)
    shared = {key: values[key] for key in _SHARED_KEYS if key in values}
    workers = [
        _worker(one.settings(WORKER_KEYS, "a worker"), shared, one.source)
        for one in table.array("workers")
    ]
    if workers or "serving_config" in values:
        if "memory" in values:
            fix = 'Move it into a worker: workers = [{ memory = "38GiB" }].'
            raise UsageError("memory here is for a lone worker", fix, settings["memory"].source)
    elif shared or "memory" in values:
        own = {key: settings[key] for key in WORKER_KEYS if key in settings}
        workers = [_worker(own, {}, table.source)]
    elif not values.keys() & {"gpus", "compute_capability", "fills_gpu"}:
        fix = "Add workers, model, memory, serving_config, gpus or compute_capability."
        raise UsageError("this requirement asks for nothing", fix, table.source)
    capability = settings.get("compute_capability")
    return Requirement(
        source=table.source,
        tests=tuple(text.removeprefix("./").rstrip("/") for text in tests),
        gpus=values.get("gpus", 1),
        capabilities=_capabilities(capability.value, capability.source) if capability else None,
        backends=backends | _backends(settings),
        fills_gpu=values.get("fills_gpu", False),
        workers=tuple(workers),
        shared=shared,
        serving_config=settings.get("serving_config"),
    )


def _worker(settings: dict[str, Setting], shared: dict[str, Any], source: Source) -> dict[str, Any]:
    keys = shared | _values(settings)
    if "memory" in settings and (clash := sorted(settings.keys() & _MODEL_KEYS)):
        fix = "memory is all that the worker takes. Give either that or a model."
        raise UsageError(f"a worker has both memory and {clash[0]}", fix, source)
    if "memory" not in keys and not keys.get("model"):
        raise UsageError("a worker has no size", 'Give memory = "38GiB" or model = "DIR".', source)
    return keys


def check_dtypes(keys: dict[str, Any], source: Source | None = None) -> None:
    for key, known in (("dtype", DTYPES), ("kv_dtype", CACHE_DTYPES)):
        if key in keys and keys[key] not in known:
            fix = f"Choose from: {', '.join(known)}."
            raise UsageError(f"{key} cannot be {keys[key]!r}", fix, source)


def _values(settings: dict[str, Setting]) -> dict[str, Any]:
    for key, setting in settings.items():
        check_dtypes({key: setting.value}, setting.source)
    return {key: setting.value for key, setting in settings.items()}


def _backends(settings: dict[str, Setting]) -> dict[str, Capabilities]:
    if not (setting := settings.get("attn_backends")):
        return {}
    return {name.upper(): _capabilities(one, setting.source) for name, one in setting.value.items()}


def _capabilities(value: _Capabilities, source: Source) -> Capabilities:
    try:
        return Capabilities.parse(list(map(str, value if isinstance(value, tuple) else [value])))
    except ValueError as error:
        fix = 'Write ">=9.0", or a range as ">=9.0,<12.0", or a set as ["9.0", "10.0"].'
        raise UsageError(str(error), fix, source) from None
