"""Pools and stages. Their fields are the keys of `testyard.toml`."""

import builtins
from typing import Annotated, Literal

from msgspec import Meta, Struct

from testyard.core.model.units import Bytes, Seconds

Count = Annotated[int, Meta(ge=0, le=100_000)]
Positive = Annotated[int, Meta(ge=1, le=10_000)]
Fact = str | bool | int | float
Strings = tuple[str, ...]

CONFIG = "testyard.toml"
PRE_MERGE = "pre_merge"
POST_MERGE = "post_merge"


class FoundGpus(Struct, frozen=True):
    name: str
    count: int
    memory: int | None = None  # of the largest
    compute_capability: str | None = None  # if they share one


class Pool(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    executor: Literal["local", "slurm"] = "local"
    gpu: str | None = None
    gpu_memory: Bytes | None = None
    compute_capability: str | None = None
    gpus_per_node: Count | None = None
    simulated: bool = False
    facts: dict[str, Fact] = {}
    aliases: Strings = ()
    max_parallel: Positive | None = None

    # Slurm.
    partition: str | None = None
    account: str | None = None
    gres: str = "gpu"
    sbatch_args: Strings = ()
    workdir: str | None = None

    # Containers.
    runtime: Literal["docker", "podman", "pyxis"] | None = None
    mounts: Strings = ()
    container_args: Strings = ()

    # No key: what this machine turned out to have, for a local pool that declares no GPUs.
    found: FoundGpus | None = None

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpu or self.gpu_memory or self.gpus_per_node)


class Checkout(Struct, frozen=True):
    submodules: bool = True
    lfs: bool = False


class Stage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    kind: Literal["build", "sanity", "test"] = "test"

    # What it runs: one of these, or else whatever pytest collects.
    tests: Strings = ()
    list: str | None = None
    scripts: Strings = ()
    benchmarks: Strings = ()
    engine: str | None = None
    command: str | None = None
    dockerfile: str | None = None
    target: str | None = None
    build_args: dict[str, str] = {}
    artifacts: Strings = ()

    # Where.
    pool: str = "local"
    gpus: Count | None = None
    nodes: Positive = 1
    terms: dict[str, Fact] = {}
    image: str | None = None
    setup: str | None = None
    install: Literal["wheel", "source"] | None = None
    launcher: Literal["torchrun", "srun", "mpirun"] | None = None
    launcher_args: Strings = ()
    ranks: Positive | None = None
    bind: bool = False
    wrapper: Strings = ()
    pytest_ranks: Literal["all", "first"] = "all"

    # When.
    tier: str = PRE_MERGE
    backend: str | None = None
    on_request: bool = False
    when_changed: Strings = ()
    skip_when_only: Strings = ()
    needs: Strings = ()
    after: Strings = ()
    requires_label: str | None = None
    todo: Strings = ()

    # In how many pieces.
    budget: Seconds | None = None
    shards: Positive | None = None
    shard_names: Strings = ()

    # How.
    root: str = "."
    roots: dict[str, str] = {}
    python: str | None = None
    args: Strings = ()
    verify: str | None = None
    env: dict[str, str] = {}
    secrets: Strings = ()
    waivers: str | None = None
    durations: str | None = None
    timeout: Seconds = Seconds(3600)
    import_timeout: Seconds | None = None
    retries: Count = 0
    retry_under: Seconds = Seconds(600)
    isolate: Literal["file", "test"] | None = None
    restart_after_leak: bool = False
    fail_on_skip: bool = False
    allow_failure: bool = False
    debug_hold: Seconds = Seconds(1800)

    @property
    def is_command(self) -> bool:
        """It counts as one test, named after the stage."""
        return bool(self.command or self.dockerfile)

    @property
    def lists_files(self) -> bool:
        """Its entries are no pytest tests, and are named from the project's root."""
        return bool(self.scripts or self.benchmarks)

    @property
    def rank_count(self) -> int:
        return self.ranks or self.gpus or self.nodes

    @property
    def is_multi_gpu(self) -> bool:
        return (self.gpus or 0) > 1

    @property
    def fixed_shards(self) -> int | None:
        return self.shards or len(self.shard_names) or None

    def names_of_shards(self, count: int) -> builtins.list[str]:
        numbered = (f"{self.name}-{number + 1}" for number in range(count))
        return [*self.shard_names[:count]] or [*numbered]

    def root_of_test(self, test: str) -> str:
        """`roots` applies only to entries."""
        if self.lists_files:
            return "."
        return self.root_of(test) if self.tests or self.list else self.root

    def root_of(self, entry: str) -> str:
        if not self.roots:
            return self.root
        prefixes = [prefix for prefix in self.roots if f"{entry}/".startswith(prefix)]
        return self.roots[max(prefixes, key=len)] if prefixes else self.root


def platform_names(stage: Stage, pool: Pool) -> set[str]:
    """What `full:NAME/` and `--gpu-type` can call a stage."""
    return {stage.name, stage.name.partition("-")[0], *pool.aliases}


def scope_names(stage: Stage, pool: Pool) -> set[str]:
    """Those, and the `smNN` that only `full:` takes."""
    sm = [f"sm{pool.compute_capability.replace('.', '')}"] if pool.compute_capability else []
    return platform_names(stage, pool).union(sm)


def is_on_platform(platform: str | None, stage: Stage, pool: Pool) -> bool:
    """Whether a line's `full:` scope, if it has one, takes in the stage."""
    return platform is None or platform in scope_names(stage, pool)


def hardware_of(stage: Stage, pool: Pool) -> str:
    """History is kept apart for each of these."""
    found = pool.found.name if pool.found else None
    if stage.gpus is None and found and not stage.is_command:
        return found
    if not stage.gpus:
        return "cpu" if pool.name == "local" else f"cpu {pool.name}"
    number = "" if stage.benchmarks else f"{stage.gpus}x "  # a new case must not end the history
    return f"{'simulated ' * pool.simulated}{number}{pool.gpu or found or pool.name}"
