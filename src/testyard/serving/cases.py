"""A case of a serving benchmark, and how it is read from an aggregated or disaggregated config.

The format is that of TensorRT-LLM's perf-sanity tests. `configs.py` finds the files, and `roles.py`
lays a case out for the worker.
"""

import math
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, Literal

from msgspec import Struct, structs

from testyard.core.model.errors import Source, UsageError, suggest
from testyard.serving.document import PLACEHOLDER, YamlDocument, YamlSection
from testyard.worker.gpus import VISIBLE

Mode = Literal["aggregated", "e2e", "ctx_only", "gen_only"]
_CHAT_ENDPOINTS = {"openai-chat": "/v1/chat/completions", "openai-responses": "/v1/responses"}

MAX_RANKS = 10_000
MAX_SERVERS = MAX_CLIENTS = 256
# Expert and decode context parallelism divide these ranks anew, and add none.
_PARALLEL = (
    *("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size"),
    *("data_parallel_size", "prefill_context_parallel_size"),
)
# The keys of the front server's config that only the running job knows.
_OWN_FRONT_KEYS = (
    *("hostname", "port", "context_servers", "generation_servers"),
    "internal_request_auth_key",
)
# What a server's entry holds besides the engine's options.
NOT_OPTIONS = {
    *("name", "model_name", "server_env_var", "client_configs", "backend", "mode", "concurrency"),
    *("gpus", "gpus_per_node", "match_mode", "disagg_run_type", "extra_llm_api_config_path"),
}
_OTHER_WORK = ("use_nv_sa_benchmark", "benchmark_client", "only_run_accuracy")
_BENCHMARK_KEYS = {
    *("mode", "concurrency_list", "multi_round", "input_length", "output_length"),
    *("benchmark_ratio", "backend", "streaming", "dataset_file", "use_chat_template"),
    *("trust_remote_code", *_OTHER_WORK),
}
_NAME = re.compile(r"[\w.+=@-]{1,200}", re.ASCII)  # it goes into ids and the names of logs
_DATASET = re.compile(r"dataset(_(file|path|name|dir))?")
_MODEL_FOLDER = re.compile(r"model_(dir_name|dir|path)")

Include = Callable[[str], YamlDocument]


class Server(Struct, frozen=True, kw_only=True):
    """`count` servers that are alike. None shares a node with another."""

    kind: Literal["server", "ctx", "gen"]
    count: int
    ranks: int
    nodes: int
    options: dict[str, Any]
    backend: str
    env: dict[str, str]
    source: Source

    def option(self, dotted: str) -> Any:
        """None if it is not set. A dot leads into a table."""
        value: Any = self.options
        for name in dotted.split("."):
            table = value if isinstance(value, dict) else {}
            value = next((to for key, to in table.items() if option_name(key) == name), None)
        return value


def option_name(key: Any) -> str:
    """vLLM takes dashes and underscores alike."""
    return str(key).replace("-", "_")


class Client(Struct, frozen=True, kw_only=True):
    name: str
    concurrency: int
    iterations: int
    isl: int
    osl: int
    random_range_ratio: float
    backend: str
    streaming: bool
    dataset_file: str
    use_chat_template: bool = False
    trust_remote_code: bool = True
    env: dict[str, str] = {}

    @property
    def requests(self) -> int:
        return self.concurrency * self.iterations

    @property
    def endpoint(self) -> str:
        return _CHAT_ENDPOINTS.get(self.backend, "/v1/completions")

    @property
    def is_chat(self) -> bool:
        """It sends messages, to which the server applies the chat template."""
        return self.backend in _CHAT_ENDPOINTS

    @property
    def values(self) -> dict[str, Any]:
        """For the placeholders of its engine's templates."""
        own = {key: value for key, value in structs.asdict(self).items() if key != "env"}
        return own | {"requests": self.requests, "endpoint": self.endpoint}


class Unread(Struct, frozen=True):
    """A key that would change the load or the model, in a place where nothing looks for it."""

    key: str
    fix: str
    source: Source


class Case(Struct, frozen=True, kw_only=True):
    name: str  # as in TensorRT-LLM's test ids
    key: str  # within its file: the server's name, or the mode
    mode: Mode
    source: Source
    model: str
    model_folder: str = ""
    supported_gpus: tuple[str, ...]
    gpus_per_node: int
    servers: tuple[Server, ...]  # in the order in which they start
    clients: tuple[Client, ...]
    front_env: dict[str, str] = {}
    front_values: dict[str, Any] = {}
    patience: float = 5400
    numa_bind: bool = False
    unsupported: tuple[str, ...] = ()  # extras that it asks for, and for which it is refused
    unread: tuple[Unread, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.source.path}::{self.key}"

    @property
    def is_disaggregated(self) -> bool:
        return self.mode in ("e2e", "gen_only")

    @property
    def nodes(self) -> int:
        return sum(one.count * one.nodes for one in self.servers)

    @property
    def gpus_held(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def gpus_used(self) -> int:
        return sum(one.count * one.ranks for one in self.servers)

    @property
    def is_speculative(self) -> bool:
        configs = (one.options.get("speculative_config") for one in self.servers)
        return any(isinstance(one, dict) and one.get("decoding_type") for one in configs)

    def runs_on(self, gpu: str | None) -> bool:
        """Unless it is known not to. The table's A100-80GB is an A100."""
        names = {name.upper() for name in self.supported_gpus}
        return not (gpu and names) or bool(names & {gpu.upper(), re.split("[- ]", gpu.upper())[0]})

    def misplacement(self, gpu: str | None) -> str:
        """Empty if it runs on that GPU."""
        wanted = " or ".join(self.supported_gpus)
        return "" if self.runs_on(gpu) else f"{self.name} is meant for {wanted}, and runs on {gpu}"


def read_cases(document: YamlDocument, include: Include) -> list[Case]:
    """A disaggregated file has one for each mode. `include` reads a file that a server names."""
    top = document.top
    if "worker_config" in top.values:
        return list(_disaggregated(top, include))
    if "server_configs" not in top.values:
        fix = "An aggregated config has server_configs, and a disaggregated one worker_config."
        raise UsageError("this is no serving config", fix, Source(document.name))
    entries = top.sections("server_configs")
    _check_names(entries)
    return [_aggregated(top, entry, include) for entry in entries]


_CLIENT_KEYS = {
    *Client.__struct_fields__,
    *("client_env_var", "accuracy_config", *_OTHER_WORK),
} - {"env"}


def _common(top: YamlSection) -> dict[str, Any]:
    metadata = top.section("metadata")
    gpus = metadata.get("supported_gpus", [])
    if not isinstance(gpus, list) or not all(isinstance(one, str) for one in gpus):
        raise metadata.wrong("supported_gpus", "a list of names")
    return {
        "supported_gpus": tuple(gpus),
        "gpus_per_node": top.section("hardware").whole("gpus_per_node", most=1024),
        "patience": top.section("slurm").whole("timeout", 5400),
    }


def _aggregated(top: YamlSection, entry: YamlSection, include: Include) -> Case:
    name, common = entry.text("name"), _common(top)
    clients = entry.sections("client_configs")
    _check_names([one for one in clients if "name" in one.values])
    env = _variables(entry, "server_env_var", has_gpus=True)
    metadata = top.section("metadata")
    model = (entry if entry.values.get("model_name") else metadata).text("model_name")
    is_files_model = str(metadata.values.get("model_name") or model) == model
    return Case(
        name=f"aggr-{PurePath(top.source.path).stem}-{name}",
        key=name,
        mode="aggregated",
        source=entry.source,
        model=model,
        model_folder=metadata.text("model_dir_name", "") if is_files_model else "",
        servers=(_server("server", 1, entry, common["gpus_per_node"], env, include),),
        clients=_distinct([_client(one) for one in clients], entry.source_of("client_configs")),
        unsupported=tuple(
            extra for one in clients for extra in _extras(one, one.section("accuracy_config"))
        ),
        unread=tuple(_unread(top, [entry], clients, _CLIENT_KEYS)),
        **common,
    )


def _disaggregated(top: YamlSection, include: Include) -> Iterator[Case]:
    common, stem = _common(top), PurePath(top.source.path).stem
    benchmark, environment = top.section("benchmark"), top.section("environment")

    def worker(kind: Literal["ctx", "gen"], least: int) -> Server:
        count = top.section("hardware").whole(f"num_{kind}_servers", None, least, MAX_SERVERS)
        env = _variables(environment, "worker_env_var", f"{kind}_worker_env_var", has_gpus=True)
        options = top.section("worker_config").section(kind)
        return _server(kind, count, options, common["gpus_per_node"], env, include)

    no_context = "gen_only_no_context" in benchmark.text("mode", "")
    gen, ctx = worker("gen", 1), worker("ctx", 0 if no_context else 1)
    router = top.get("router_config") or None
    model = top.section("metadata").text("model_name")
    workers = [top.section("worker_config").section(kind) for kind in ("ctx", "gen")]
    for other in (one for one in workers if one.text("model_name", model) != model):
        raise other.wrong("model_name", "the model of metadata.model_name")
    e2e = Case(
        name=f"disagg-e2e-{stem}",
        key="e2e",
        mode="e2e",
        source=top.source_of("worker_config"),
        model=model,
        model_folder=top.section("metadata").text("model_dir_name", ""),
        servers=(gen, ctx),
        clients=_sweep(benchmark, _variables(environment, "benchmark_env_var", "client_env_var")),
        front_env=_variables(environment, "server_env_var"),
        front_values={
            "ctx_router": top.get("ctx_router_config") or router,
            "gen_router": top.get("gen_router_config") or router,
            "extra": _front_extra(top.section("server_config_extra")),
        },
        numa_bind=top.section("slurm").flag("numa_bind", False),
        unsupported=tuple(_extras(benchmark, top.section("accuracy"))),
        unread=tuple(_unread(top, workers, [benchmark], _BENCHMARK_KEYS)),
        **common,
    )
    if ctx.count:
        yield e2e
    options = {key: to for key, to in ctx.options.items() if key != "cache_transceiver_config"}
    yield structs.replace(
        e2e,
        name=f"aggr-ctx_only-{stem}",
        key="ctx_only",
        mode="ctx_only",
        servers=(structs.replace(ctx, kind="server", count=1, options=options),),
        clients=tuple(structs.replace(one, osl=1, dataset_file="") for one in e2e.clients),
        numa_bind=False,
    )
    yield structs.replace(
        e2e,
        name=f"disagg-gen_only-{stem}",
        key="gen_only",
        mode="gen_only",
        servers=(gen,) if no_context else (gen, ctx),
        # The workers wait for one full batch, and its steps are what is timed.
        clients=(structs.replace(e2e.clients[0], iterations=1),),
    )


def _front_extra(extra: YamlSection) -> dict[str, Any]:
    for key in (key for key in _OWN_FRONT_KEYS if key in extra.values):
        message = f"server_config_extra cannot set {key}"
        raise UsageError(message, "Remove it: each job sets its own.", extra.source_of(key))
    return extra.values


def _server(
    kind: Literal["server", "ctx", "gen"],
    count: int,
    entry: YamlSection,
    gpus_per_node: int,
    env: dict[str, str],
    include: Include,
) -> Server:
    layers = [entry]
    if file := entry.text("extra_llm_api_config_path", ""):
        layers.insert(0, include(file).top)
    # The last one wins, however it is spelled.
    places = {option_name(key): (one, key) for one in layers for key in one.values}
    ranks = _ranks(places)
    if ranks > MAX_RANKS:
        fix = f"The limit is {MAX_RANKS:,}. Check its parallel sizes."
        raise UsageError(f"this server has {ranks:,} ranks", fix, entry.source)
    return Server(
        kind=kind,
        count=count,
        ranks=ranks,
        nodes=math.ceil(ranks / gpus_per_node),
        options={key: one.get(key) for one, key in places.values() if key not in NOT_OPTIONS},
        backend=entry.text("backend", "pytorch"),
        env=env,
        source=entry.source,
    )


def _ranks(places: dict[str, tuple[YamlSection, str]]) -> int:
    """AutoDeploy has only a `world_size`. `gpus` serves engines whose sizes have other names."""

    def size(name: str, least: int) -> int:
        section, key = places.get(name, (None, ""))
        return section.whole(key, least, least) if section else least

    is_parallel = places.keys() & _PARALLEL
    product = math.prod(size(name, 1) for name in _PARALLEL)
    if (world := size("world_size", 0)) and product not in (1, world):
        section, key = places["world_size"]
        raise section.wrong(key, f"{product:,}, the product of the parallel sizes, or absent")
    return world or (product if is_parallel else size("gpus", 0) or 1)


def _client(entry: YamlSection) -> Client:
    sizes = {"concurrency": 1, "iterations": 1, "isl": 1024, "osl": 1024}
    values: dict[str, Any] = {key: entry.whole(key, default) for key, default in sizes.items()}
    by_sizes = "con{concurrency}_iter{iterations}_isl{isl}_osl{osl}".format(**values)
    return Client(
        name=entry.text("name", by_sizes),
        random_range_ratio=entry.number("random_range_ratio", 0, most=1),
        env=_variables(entry, "client_env_var"),
        **values,
        **_manner(entry),
    )


def _sweep(benchmark: YamlSection, env: dict[str, str]) -> tuple[Client, ...]:
    given = benchmark.get("concurrency_list", 1)
    words = list(map(str, given)) if isinstance(given, list) else str(given).split()
    if not words or not all(re.fullmatch("[1-9][0-9]{0,6}", word) for word in words):
        raise benchmark.wrong("concurrency_list", "whole numbers above 0, as in '1 8 64'")
    clients = [
        Client(
            name=f"con{word}",
            concurrency=int(word),
            iterations=benchmark.whole("multi_round", 1),
            isl=benchmark.whole("input_length", 1024),
            osl=benchmark.whole("output_length", 1024),
            random_range_ratio=benchmark.number("benchmark_ratio", 0, most=1),
            env=env,
            **_manner(benchmark),
        )
        for word in words
    ]
    return _distinct(clients, benchmark.source_of("concurrency_list"))


def _manner(section: YamlSection) -> dict[str, Any]:
    """The settings that have one name in a client's entry and under `benchmark`."""
    return {
        "backend": section.text("backend", "openai"),
        "streaming": section.flag("streaming", True),
        "dataset_file": _dataset(section),
        "use_chat_template": section.flag("use_chat_template", False),
        "trust_remote_code": section.flag("trust_remote_code", True),
    }


def _distinct(clients: list[Client], source: Source) -> tuple[Client, ...]:
    if len(clients) > MAX_CLIENTS:
        raise UsageError(f"there are over {MAX_CLIENTS} clients", "Split the case.", source)
    if len({one.name for one in clients}) < len(clients):
        raise UsageError("two clients are alike", "Remove one, or name them.", source)
    return tuple(clients)


def _dataset(section: YamlSection) -> str:
    """The format's own way to name none is to leave the placeholder there."""
    is_unset = section.values.get("dataset_file") == "<dataset_file>"
    return "" if is_unset else section.text("dataset_file", "")


def _unread(
    top: YamlSection, servers: list[YamlSection], loads: list[YamlSection], known: set[str]
) -> Iterator[Unread]:
    """An engine refuses a server's option that it does not know, but never sees these keys."""
    general = ("metadata", "benchmark", "environment", "hardware", "worker_config")
    tables = [top.section(name) for name in general if isinstance(top.values.get(name), dict)]
    of_loads = {one.key for one in loads}
    place = "benchmark" if ("benchmark",) in of_loads else "each item of client_configs"
    for section in {one.key: one for one in (top, *tables, *servers, *loads)}.values():
        is_load = section.key in of_loads
        for key, value in section.values.items():
            name, path = option_name(key), (*section.key, key)
            is_read = (is_load and key in known) or path == ("metadata", "model_dir_name")
            if is_read or value in (None, "") or PLACEHOLDER.fullmatch(str(value)):
                continue
            # Some engines have an option such as `model_path`, and a server's go to its engine.
            is_option = section in servers and name != "model_dir_name"
            if _DATASET.fullmatch(name):
                fix = f"A dataset is dataset_file in {place}."
            elif _MODEL_FOLDER.fullmatch(name) and not is_option:
                fix = "A model's folder is metadata.model_dir_name."
            elif is_load:
                otherwise = "Remove it. Requests are the concurrency times the rounds."
                fix = suggest(name, known, otherwise)
            elif section.key == ("benchmark",) or name in ("num_prompts", "request_rate"):
                fix = f"Remove it. The load is set in {place}."
            else:
                continue
            dotted = ".".join(part for part in path if isinstance(part, str))
            yield Unread(dotted, fix, section.source_of(key))


def _variables(section: YamlSection, *names: str, has_gpus: bool = False) -> dict[str, str]:
    env: dict[str, str] = {}
    for name in names:
        try:
            words = shlex.split(section.text(name, ""))
        except ValueError:
            words = [""]
        if not all(re.match(r"[A-Za-z_]\w*=", word) for word in words):
            raise section.wrong(name, "NAME=VALUE pairs with spaces between them")
        env |= {key: value for key, _, value in (word.partition("=") for word in words)}
        if VISIBLE in env and (has_gpus or env[VISIBLE]):
            fix = "Remove it: each role gets its own GPUs."
            fix += " The empty value hides them all." * (not has_gpus)
            raise UsageError(f"{name} cannot set {VISIBLE}", fix, section.source_of(name))
    return env


def _extras(client: YamlSection, accuracy: YamlSection) -> Iterator[str]:
    if accuracy.values.get("enable_accuracy_test"):
        yield "enable_accuracy_test"
    yield from (key for key in _OTHER_WORK if client.values.get(key))


def _check_names(entries: list[YamlSection]) -> None:
    lines: dict[str, int] = {}
    for entry in entries:
        name, source = entry.text("name"), entry.source_of("name")
        if not _NAME.fullmatch(name):
            raise entry.wrong("name", "at most 200 letters, digits and . _ - + = @")
        if name in lines:
            message = f"the name {name!r} is used at line {lines[name]} too"
            raise UsageError(message, "Rename one of them.", source)
        lines[name] = source.line
