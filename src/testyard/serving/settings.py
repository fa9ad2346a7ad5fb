"""Reads `[engine.*]`, `[perf]` and `[[perf.limit]]`. The shipped engines are in `engines.toml`."""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from testyard.core.config.files import Document, Setting, Table, key_types, merge_settings
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.stage import Strings
from testyard.serving.cases import Client
from testyard.worker.gpus import VISIBLE
from testyard.worker.serving.readings import KNOWN, STEP_TIMES
from testyard.worker.serving.spec import names_in

Words = tuple[Any, ...]  # a template: see `worker/serving/spec.py`

_OF_ALL = {
    *("python", "role", "folder", "config", "model", "model_name", "host", "port", "timeout"),
    *("concurrency", "gen_only", "no_context"),
}
_OF_SERVERS = {
    *("ranks", "rank", "is_rank", "nodes", "node_rank", "multi_node", "is_ctx", "is_gen"),
    *("side_port", "master_port", "backend", "numa_bind", "profile", "node_host"),
    "sets_kv_transfer",
}
_OF_FRONT = {
    f"{kind}_{what}"
    for kind in ("ctx", "gen")
    for what in ("count", "hosts", "ports", "urls", "router")
}
_OF_CLIENTS = {
    *Client.__struct_fields__,
    *("requests", "dataset", "warm_up", "endpoint", "served_model_name"),
} - {"env"}
PLACEHOLDERS = {
    "server": _OF_ALL | _OF_SERVERS,
    "front": _OF_ALL | _OF_FRONT,
    "front_config": _OF_ALL | _OF_FRONT,
    "client": _OF_ALL | _OF_CLIENTS,
    "env": _OF_ALL | _OF_SERVERS | _OF_FRONT | _OF_CLIENTS,
}
STEP_TIME_METRICS = "step_times"  # in `lacks`


class Engine(Struct, frozen=True, kw_only=True):
    """Its fields are the keys of `[engine.NAME]`."""

    server: Words = ()  #: The command that starts a server or a worker.
    client: Words = ()  #: The command that sends the load and prints the metrics.
    front: Words = ()  #: The front server's command, which only a disaggregated case needs.
    #: A table that is filled in and becomes the front server's `{config}`.
    front_config: dict[str, Any] = {}
    #: `NAME=VALUE` words for every role. The serving config's own variables win. It cannot choose
    #: GPUs by `CUDA_VISIBLE_DEVICES`.
    env: Words = ()
    health: str = "/health"  #: The path of a server's health check.
    front_health: str = "/health"  #: The path of the front server's health check.
    #: On Slurm, whether `server` runs once a node or once a rank. Elsewhere it runs once.
    tasks: Literal["node", "rank"] = "node"
    mpi: str = ""  #: The value for `srun --mpi`.
    hide_gpus: bool = True  #: Hide the GPUs from the front server and the clients.
    lacks: tuple[str, ...] = ()  #: The metrics that it does not print, or `step_times`.
    dashed_options: bool = False  #: Write the names of a server's options with dashes.
    #: The options whose product is a server's GPUs, or `world_size` alone if it is among them and
    #: set. A case that asks for another number is refused, unless `server` uses `{ranks}`.
    size_options: tuple[str, ...] = ()
    refused_options: tuple[str, ...] = ()  #: Refuse a case whose server sets one of these.
    #: The option in `{config}` that gives the workers and the front server a shared key.
    auth_option: str = ""
    #: Raise it to start new baselines when the templates change the load. `vllm` is at 1.
    revision: int = 0
    requirements: tuple[str, ...] = ()  #: Files to install with the project, if they exist.
    #: The command with which `--build-wheel` builds the wheel.
    build: str = "python -m pip wheel --no-deps --wheel-dir dist ."
    wheels: tuple[str, ...] = ("dist/*.whl",)  #: Where `--install-mode wheel` looks for the wheel.


class LimitRule(Struct, frozen=True, kw_only=True):
    """Its fields are the keys of `[[perf.limit]]`."""

    cases: str = "*"  #: A pattern for the names or ids of the cases to which it applies.
    metric: str  #: The metric to gate, such as `p99_ttft`.
    #: The value to compare with. By default it comes from history.
    baseline: Annotated[float, Meta(gt=0, le=1e15)] | None = None
    before_merge: float | None = None  #: How much worse a case may be before a merge.
    after_merge: float | None = None  #: How much worse it may be after a merge.


class Perf(Struct, frozen=True, kw_only=True):
    """Its fields are the keys of `[perf]`."""

    engine: str = "tensorrt-llm"  #: The engine for the stages that name none.
    #: Path patterns of the configs in which ids and `check` look. The default is every YAML file
    #: that has `server_configs` or `worker_config`.
    configs: Strings = ()
    #: The folder of models, draft models and datasets: by default the node's `$LLM_MODELS_ROOT`.
    models_root: str = ""
    #: The folder under `models_root` for each `model_name`. It must exist.
    models: dict[str, str] = {}
    limit: tuple[LimitRule, ...] = ()


#: The engine to copy. It is a shipped one, or stands earlier in the file.
ENGINE_KEYS = key_types(Engine) | {"extends": str}


def read_perf(config: Document, engines: dict[str, Engine]) -> Perf:
    table = config.top.table("perf")
    settings = table.settings(key_types(Perf) | {"limit": Any}, "[perf]")
    if named := settings.get("engine"):
        require_engine(named.value, engines, named.source)
    values = {key: setting.value for key, setting in settings.items()}
    values["limit"] = tuple(map(_rule, table.array("limit")))
    return Perf(**values)


def require_engine(name: str, engines: dict[str, Engine], source: Source | None) -> None:
    if name not in engines:
        raise UsageError(f"there is no engine {name!r}", suggest(name, engines), source)


def _rule(table: Table) -> LimitRule:
    shares = ("before_merge", "after_merge")
    settings = table.settings(key_types(LimitRule) | dict.fromkeys(shares, Any), "[[perf.limit]]")
    values = {key: setting.value for key, setting in settings.items()}
    if values.get("metric") not in KNOWN:
        name = values.get("metric", "")
        source = settings["metric"].source if name else table.source
        message = f"there is no metric {name!r}" if name else "this limit names no metric"
        raise UsageError(message, suggest(name, KNOWN), source)
    for key in values.keys() & shares:
        if not (share := re.fullmatch(r"(\d{1,3}(\.\d+)?) ?%", str(values[key]))):
            fix = f'Write it as in {key} = "10%".'
            raise UsageError(f"{key} must be a percentage", fix, settings[key].source)
        values[key] = float(share[1]) / 100
    return LimitRule(**values)


def read_engines(config: Document) -> dict[str, Engine]:
    """A table of a shipped engine's name changes that engine, key by key."""
    settings = dict(_shipped())
    for name, own in _tables(config):
        parent = own.pop("extends", None)
        if parent and parent.value not in settings:
            fix = suggest(parent.value, settings)
            raise UsageError(f"there is no engine {parent.value!r} above", fix, parent.source)
        settings[name] = merge_settings([settings.get(parent.value if parent else name, {}), own])
        for key in ("server", "client"):
            if not (key in settings[name] and settings[name][key].value):
                fix = 'Give it as a list of words, or add extends = "tensorrt-llm".'
                source = config.source(("engine", name))
                raise UsageError(f"the engine {name} has no {key} command", fix, source)
    return {
        name: Engine(**{key: setting.value for key, setting in keys.items()})
        for name, keys in settings.items()
    }


@cache
def _shipped() -> dict[str, dict[str, Setting]]:
    text = files(__package__).joinpath("engines.toml").read_text()
    return dict(_tables(Document(text, "engines.toml")))


def _tables(document: Document) -> Iterator[tuple[str, dict[str, Setting]]]:
    for name, table in document.top.named_tables("engine").items():
        settings = table.settings(ENGINE_KEYS, f"[engine.{name}]")
        for key in PLACEHOLDERS.keys() & settings.keys():
            template, source = settings[key].value, settings[key].source
            conditions = () if key == "front_config" else _conditions(template, source)
            for word in (*conditions, *names_in(template)):
                if word not in PLACEHOLDERS[key]:
                    message = f"nothing fills the placeholder {word!r} in {key}"
                    raise UsageError(message, suggest(word, PLACEHOLDERS[key]), source)
        if (env := settings.get("env")) and re.search(f"'{VISIBLE}=[^']", repr(env.value)):
            fix = "Remove it: each role gets its own GPUs."
            raise UsageError(f"an engine's env cannot set {VISIBLE}", fix, env.source)
        lacks, known = settings.get("lacks"), {*KNOWN, STEP_TIME_METRICS} - {*STEP_TIMES}
        if lacks and (unknown := sorted({*lacks.value} - known)):
            message = f"there is no metric {unknown[0]!r}"
            raise UsageError(message, suggest(unknown[0], known), lacks.source)
        yield name, settings


def placeholders_in(words: Words) -> set[str]:
    return {*_conditions(words, None), *names_in(words)}


def _conditions(words: Any, source: Source | None) -> Iterator[str]:
    for word in words:
        if isinstance(word, list) and re.fullmatch(r"[?!]\w+", str(word[0]) if word else ""):
            yield word[0][1:]
            yield from _conditions(word[1:], source)
        elif not isinstance(word, str):
            fix = 'Put a word in quotes. A list within starts with "?NAME" or "!NAME".'
            raise UsageError(f"{word!r} is neither a word nor a condition", fix, source)
