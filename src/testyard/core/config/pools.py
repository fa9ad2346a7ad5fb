"""`[pool.*]` tables, and the facts that list conditions are held against."""

import re
from collections.abc import Iterator

from testyard.core.config.toml import Document, Setting, key_types, merge_settings
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.gpus import find_gpu, gpu_models
from testyard.core.model.stage import Fact, Pool, Stage
from testyard.core.model.units import MIB

KEYS = {name: kind for name, kind in key_types(Pool).items() if name not in ("name", "found")}
KEYS["compute_capability"] = str | float
#: Let jobs share the server's account, files and tokens. Without `run_as` each pool needs it.
SERVER_KEYS = KEYS | {"trusted": bool}
_FEATURES = {"supports_int8": 6.1, "supports_tf32": 8.0, "supports_fp8": 8.9}


def read_pools(config: Document, site: Document | None) -> dict[str, Pool]:
    """The site's keys override the repository's one by one."""
    settings: dict[str, dict[str, Setting]] = {"local": {}}
    if site:
        site.top.allow_only(["pool"], "a site file")
    for document in filter(None, (config, site)):
        for name, table in document.top.named_tables("pool").items():
            own = table.settings(KEYS, f"[pool.{name}]")
            settings[name] = merge_settings([settings.get(name, {}), own])
    return {name: _pool(name, keys) for name, keys in settings.items()}


def read_server_pools(config: Document) -> Iterator[tuple[Pool, bool, Source]]:
    """Each with whether it is marked `trusted`."""
    for name, table in config.top.named_tables("pool").items():
        settings = table.settings(SERVER_KEYS, f"[pool.{name}]")
        trusted = settings.pop("trusted", None)
        yield _pool(name, settings), bool(trusted and trusted.value), table.source


def _pool(name: str, settings: dict[str, Setting]) -> Pool:
    values = {key: setting.value for key, setting in settings.items()}
    if capability := settings.get("compute_capability"):
        if not re.fullmatch(r"\d{1,2}\.\d", str(capability.value)):
            message = f"{capability.value!r} is not a compute capability"
            raise UsageError(message, 'Write it as in "9.0".', capability.source)
        values["compute_capability"] = str(capability.value)
    if gpu := settings.get("gpu"):
        if model := find_gpu(gpu.value):
            known = {"gpu_memory": model.memory, "compute_capability": model.compute_capability}
            values = known | values | {"gpu": model.name}
        elif "gpu_memory" not in values:
            names = [one.name for one in gpu_models()]
            kin = [one for one in names if one.lower().startswith(f"{gpu.value.lower()}-")]
            fix = suggest(gpu.value, kin or names)
            fix += " For a GPU that the table lacks, give gpu_memory and compute_capability."
            raise UsageError(f"the GPU table has no {gpu.value!r}", fix, gpu.source)
    return Pool(name=name, **values)


def facts_of(stage: Stage, pool: Pool) -> dict[str, Fact]:
    """What is known without probing. A condition on any other key holds."""
    facts: dict[str, Fact] = {"stage": stage.tier}
    if stage.backend:
        facts["backend"] = stage.backend
    if stage.gpus is not None:
        facts["system_gpu_count"] = stage.gpus
    if pool.gpu:
        model = find_gpu(pool.gpu)
        facts["gpu"] = model.product if model else pool.gpu
    if pool.gpu_memory:
        facts["gpu_memory"] = pool.gpu_memory // MIB
    if capability := pool.compute_capability:
        facts["compute_capability"] = capability
        facts |= {name: float(capability) >= floor for name, floor in _FEATURES.items()}
    return facts | pool.facts | stage.terms
