"""Reads `[[requirement]]` and `[fit]`, and makes of them the planner's rule for what fits.

`testyard.features` hands `RequirementRule` to the planner. Models and serving configs are read only
when first asked for, and `assessment.py` does the arithmetic.
"""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import yaml
from msgspec import Meta, Struct

from testyard.core.config.files import Setting, Table, read_text
from testyard.core.config.hooks import FitRule, Misfit
from testyard.core.config.project import ProjectConfig
from testyard.core.config.yaml_nodes import NULL_TAG, compose, construct
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import Positive, Stage, Strings
from testyard.core.model.units import Bytes
from testyard.fit.assessment import Assessment, Capabilities, Demand, Fit, Worker, assess, gpus_in
from testyard.fit.models import ModelFinder
from testyard.fit.sizes import CACHE_DTYPES, DTYPES, MAX_LAYERS
from testyard.worker.ids import covers, may_cover_part

_Capabilities = str | float | tuple[str | float, ...]
_MODEL_KEYS: dict[str, Any] = {
    "model": str,  #: The model that the worker loads: a folder, or a Hugging Face name.
    "layers": Positive,  #: Overrides the model's number of layers.
    "tokens": Annotated[int, Meta(ge=1, le=1 << 40)],  #: Adds a KV cache for so many tokens.
    #: `float32`, `bfloat16` or `float16` replaces the stored type of what is not quantised.
    #: `fp8`, `int8`, `nvfp4`, `mxfp4` or `int4` quantises the layers' matrices.
    "dtype": str,
    #: The KV cache's type: a float type, `fp8`, `int8` or `nvfp4`. By default the checkpoint's.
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

_ROLES = ("context_servers", "generation_servers")
_DEFAULT_BACKEND = "TRTLLM"
_MAX_MERGES = 1000
_LAYERS = (
    ("model_kwargs", "text_config", "num_hidden_layers"),
    ("model_kwargs", "num_hidden_layers"),
)
_DTYPES = (("model_kwargs", "dtype"), ("model_kwargs", "torch_dtype"), ("dtype",))
_WITHOUT_WEIGHTS = ("ngram", "sa", "lookahead", "auto")  # kinds of speculative decoding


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
    def __init__(self, config: ProjectConfig) -> None:
        self.project = config
        toml, root = config.document, config.root
        fit = toml.top.table("fit").settings(FIT_KEYS, "[fit]")
        folders = fit["models"].value if "models" in fit else ()
        self.folders = [root, *(root / os.path.expanduser(folder) for folder in folders)]
        self.backends = _backends(fit)
        self.all = [_requirement(one, self.backends) for one in toml.top.array("requirement")]
        self._models = ModelFinder(self.folders, tree=root if config.is_confined else None)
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
                workers=tuple(make_worker(one, self._models) for one in self._workers(requirement)),
                gpus=requirement.gpus,
                capabilities=requirement.capabilities,
                backends=requirement.backends,
            )
        return self._demands[requirement]

    def _workers(self, requirement: Requirement) -> Iterator[dict[str, Any]]:
        if setting := requirement.serving_config:
            path = self.project.file(setting.value)
            if not path.is_file():
                fix = "Give it relative to testyard.toml."
                raise UsageError(f"there is no file {setting.value}", fix, setting.source)
            for of_file in read_serving_config(path, setting.value):
                if not (keys := of_file | requirement.shared)["model"]:
                    fix = 'Add model = "DIR" to the requirement.'
                    raise UsageError(f"{setting.value} names no model", fix, setting.source)
                yield keys
        yield from requirement.workers


class UnmetRequirement(Misfit, frozen=True):
    requirement: Requirement

    def __str__(self) -> str:
        return f"{self.reason} ({self.source})"


class RequirementRule(FitRule):
    """What the requirements say about one stage."""

    def __init__(self, requirements: Requirements, stage: Stage) -> None:
        super().__init__(stage)
        self._requirements = requirements
        self._assessed: dict[Requirement, Assessment] = {}
        self.gpus = gpus_in(requirements.project.pool(stage), stage.gpus)

    def assessment(self, requirement: Requirement) -> Assessment:
        if requirement not in self._assessed:
            try:
                found = assess(self._requirements.demand(requirement), self.gpus)
            except UsageError as error:
                self.faults.append(error)
                found = Assessment(Fit.UNKNOWN, error.message)
            self._assessed[requirement] = found
        return self._assessed[requirement]

    def misfit_of(self, scope: str) -> Misfit | None:
        return next(filter(None, map(self._misfit, self._requirements.covering(scope))), None)

    def inside(self, scopes: Iterable[str]) -> dict[str, Misfit]:
        scopes = list(scopes)
        found: dict[str, Misfit] = {}
        for requirement in self._requirements.all:
            for pattern in requirement.tests:
                touches = any(may_cover_part(pattern, s) or covers(pattern, s) for s in scopes)
                if touches and (misfit := self._misfit(requirement)):
                    found.setdefault(pattern, misfit)
        return found

    def _misfit(self, requirement: Requirement) -> Misfit | None:
        found = self.assessment(requirement)
        if found.verdict is Fit.CANNOT_FIT:
            return UnmetRequirement(found.reason, requirement.source, requirement)
        return None


def make_worker(keys: dict[str, Any], models: ModelFinder) -> Worker:
    model = None if "memory" in keys else keys["model"]
    loading = keys.get("layers"), keys.get("dtype"), keys.get("changes")
    return Worker(
        name=model or "",
        size=models.size(model, *loading) if model else keys["memory"],
        count=keys.get("count", 1),
        tp=keys.get("tp", 1),
        pp=keys.get("pp", 1),
        tokens=keys.get("tokens") or 0,
        cache_bits=CACHE_DTYPES.get(keys.get("kv_dtype") or ""),
        backend=keys.get("attn_backend"),
        windows=keys.get("windows", ()),
        splits_requests=keys.get("splits_requests", False),
        uncounted=keys.get("uncounted", ""),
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


def read_serving_config(path: Path, name: str) -> list[dict[str, Any]]:
    """The workers that a config of `trtllm-serve` starts, each with a requirement's keys.

    A role's keys override those at the top. This is not the format of `testyard.serving`.
    """
    top = compose(read_text(path, name), name)
    if not isinstance(top, yaml.MappingNode):
        raise UsageError("a serving config must hold keys", "Start with model: NAME.", Source(name))
    keys = _keys(top)
    roles = [[keys[role], top] for role in _ROLES if role in keys] or [[top]]
    return [worker for role in roles if (worker := _Role(name, role).worker())["count"]]


class _Role:
    def __init__(self, name: str, layers: list[yaml.Node]) -> None:
        self._name = name
        self._layers = layers

    def worker(self) -> dict[str, Any]:
        default = _DEFAULT_BACKEND if self._text("backend") in (None, "pytorch") else None
        dtypes = (_weights_dtype(self._text(*path) or "") for path in _DTYPES)
        cache_dtype = self._text("kv_cache_config", "dtype") or self._text("kv_cache_dtype")
        splits_requests = self._value("enable_attention_dp") is True
        return {
            "model": self._text("model"),
            "count": self._number("num_instances", least=0),
            "tp": self._number("tensor_parallel_size"),
            # At best, context parallelism divides weights and cache as a pipeline does.
            "pp": self._number("pipeline_parallel_size") * self._number("context_parallel_size"),
            "layers": next((self._number(*path) for path in _LAYERS if self._text(*path)), None),
            "dtype": next(filter(None, dtypes), None),
            "kv_dtype": _cache_dtype(cache_dtype or "auto"),
            "attn_backend": self._text("attn_backend") or default,
            "changes": self._changes(),
            "windows": self._windows(),
            "splits_requests": splits_requests,
            "uncounted": self._uncounted(splits_requests),
        }

    def _changes(self) -> dict[str, Any]:
        """To the model's config. The number of layers is left to the key `layers`."""
        changes: dict[str, Any] = {}
        for layer in reversed(self._layers):
            own = _Role(self._name, [layer])._value("model_kwargs")
            changes |= own if isinstance(own, dict) else {}
        for part in (changes, changes.get("text_config")):
            if isinstance(part, dict):
                part.pop("num_hidden_layers", None)
        # Under these names they add to what the checkpoint declares, and do not replace it.
        asked = {f"served_{key}": self._value(key) for key in ("quantization", "quant_config")}
        return {key: one for key, one in (changes | asked).items() if one != {}}

    def _windows(self) -> tuple[int, ...]:
        if not (node := self._find(path := ("kv_cache_config", "max_attention_window"))):
            return ()
        windows = value if isinstance(value := self._value(*path), list) else [value]
        if not all(type(one) is int and one > 0 for one in windows):
            raise self._wrong(node, f"{path[-1]} must be a list of whole numbers above 0")
        return tuple(windows)

    def _uncounted(self, splits_requests: bool) -> str:
        if splits_requests and self._number("tensor_parallel_size") > 1:
            return "enable_attention_dp copies some weights to every rank"
        if self._number("context_parallel_size") > 1:
            return "context parallelism copies some weights to every rank"
        if self._value("speculative_config"):
            kind = self._text("speculative_config", "decoding_type") or ""
            return "" if kind.lower() in _WITHOUT_WEIGHTS else "speculative_config adds a draft"
        return ""

    def _value(self, *path: str) -> Any:
        """As JSON would give it, since it may become part of a model's config."""
        if not (node := self._find(path)):
            return None
        try:
            return json.loads(json.dumps(construct(node, self._name), default=str))
        except (TypeError, ValueError, RecursionError):
            raise self._wrong(node, f"{path[-1]} must hold plain keys and values") from None

    def _find(self, path: tuple[str, ...]) -> yaml.Node | None:
        for layer in self._layers:
            node: yaml.Node | None = layer
            for key in path:
                if node and not isinstance(node, yaml.MappingNode):
                    raise self._wrong(node, f"keys such as {key} must stand here")
                node = _keys(node).get(key) if node else None
            if node:
                return node
        return None

    def _text(self, *path: str) -> str | None:
        node = self._find(path)
        if node and not isinstance(node, yaml.ScalarNode):
            raise self._wrong(node, f"{path[-1]} must be a single value")
        return str(node.value) if node else None

    def _number(self, *path: str, least: int = 1) -> int:
        if not (node := self._find(path)):
            return 1
        text = self._text(*path) or ""
        if not (text.isdecimal() and len(text) < 6 and least <= int(text) <= MAX_LAYERS):
            raise self._wrong(node, f"{path[-1]} must be a whole number from {least} to 10,000")
        return int(text)

    def _wrong(self, node: yaml.Node, message: str) -> UsageError:
        source = Source(self._name, node.start_mark.line + 1)
        return UsageError(message, "Correct the serving config.", source)


def _weights_dtype(name: str) -> str | None:
    name = name.lower().removeprefix("torch.")
    return "float16" if name == "half" else name if name in DTYPES else None


def _cache_dtype(name: str) -> str | None:
    """A type that is not known here counts as the narrowest, so that it leaves no test out."""
    name = name.lower().partition("_")[0]
    return None if name == "auto" else name if name in CACHE_DTYPES else "nvfp4"


def _keys(mapping: yaml.Node) -> dict[str, yaml.Node]:
    """With those that `<<` merges in, and without those that are null."""
    keys: dict[str, yaml.Node] = {}
    pending = [mapping]
    for node in pending:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        own = {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}
        if (merged := own.pop("<<", None)) and len(pending) < _MAX_MERGES:
            pending += merged.value if isinstance(merged, yaml.SequenceNode) else [merged]
        keys = own | keys
    return {key: value for key, value in keys.items() if value.tag != NULL_TAG}
