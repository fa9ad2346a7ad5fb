"""A case of a serving benchmark, and the engine that serves it."""

import math
import re
from typing import Any, Literal

from msgspec import Struct, structs

from testyard.core.model.errors import Source

Mode = Literal["aggregated", "e2e", "ctx_only", "gen_only"]
MODES: tuple[Mode, ...] = ("e2e", "ctx_only", "gen_only")  # of a disaggregated file
Words = tuple[Any, ...]  # a template: see `worker/serving/templates.py`
_CHAT_ENDPOINTS = {"openai-chat": "/v1/chat/completions", "openai-responses": "/v1/responses"}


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


def nodes_for(ranks: int, gpus_per_node: int) -> int:
    return math.ceil(ranks / gpus_per_node)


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
