"""Executors start jobs on a pool's machines, follow them, and carry their files.

`base.py` says what each must do. The engine calls them, and other packages only ask what one can
do. To add one, subclass `Executor`, name it in `_KINDS`, and add that name to `Pool.executor`.
"""

from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path

from msgspec import structs

from testyard.core.executors.base import OWN_ACCOUNT, Account, Executor, Obstacle
from testyard.core.executors.kubernetes.executor import KubernetesExecutor
from testyard.core.executors.local import LocalExecutor
from testyard.core.executors.slurm.executor import SlurmExecutor
from testyard.core.executors.slurm.remote import RemoteSlurmExecutor
from testyard.core.executors.ssh import SshExecutor
from testyard.core.executors.trying import Tries
from testyard.core.model.plan import Plan, Resources, Shard, StagePlan
from testyard.core.model.stage import Pool
from testyard.core.model.units import count
from testyard.worker.job import Launcher

_KINDS: dict[str, type[Executor]] = {
    "local": LocalExecutor,
    "slurm": SlurmExecutor,
    "ssh": SshExecutor,
    "kubernetes": KubernetesExecutor,
}


def executor_of(pool: Pool) -> type[Executor]:
    return RemoteSlurmExecutor if pool.executor == "slurm" and pool.host else _KINDS[pool.executor]


class Executors:
    """Those of one process. Pools in the same place share one, and so one listing of their jobs."""

    def __init__(
        self,
        env: Mapping[str, str],
        account: Account = OWN_ACCOUNT,
        root: Path | None = None,
        only: Executor | None = None,
    ) -> None:
        """Jobs on this machine's disk inherit `env`. Paths in the pools' keys start at `root`."""
        self._env, self._account, self._root, self._only = env, account, root, only
        self._made: dict[Hashable, Executor] = {}
        self.tries = Tries(lambda pool: only or executor_of(pool).make(pool, env, account, root))

    def of(self, pool: Pool) -> Executor:
        if self._only:
            return self._only
        kind = executor_of(pool)
        if (key := (kind, kind.place(pool))) not in self._made:
            self._made[key] = kind.make(pool, self._env, self._account, self._root)
        return self._made[key]

    def close(self) -> None:
        self.tries.close()
        for executor in self._made.values():
            executor.close()


def with_resources(stage: StagePlan) -> StagePlan:
    """Say what each shard's job takes on the stage's executor."""
    shards = (structs.replace(one, resources=_resources(stage, one)) for one in stage.shards)
    return structs.replace(stage, shards=tuple(shards))


def on_pool(stage: StagePlan, pool: Pool) -> StagePlan:
    """The stage as one of its fallbacks runs it."""
    return with_resources(structs.replace(stage, pool=pool, fallbacks=()))


def gpus_held(stage: StagePlan, shard_name: str, pool_name: str) -> int:
    """A shard of benchmarks may take whole nodes on one pool, and not on another."""
    shard = next(one for one in stage.shards if one.name == shard_name)
    if (pool := stage.pool_named(pool_name)) is stage.pool:
        return shard.resources.all_devices
    return _resources(structs.replace(stage, pool=pool), shard).all_devices


def sized(plan: Plan) -> Plan:
    """For a plan that was stored. The shards of formats 0001 and 0002 had no resources."""
    if all(shard.resources.nodes for stage in plan.stages for shard in stage.shards):
        return plan
    return structs.replace(plan, stages=tuple(map(with_resources, plan.stages)))


def _resources(stage: StagePlan, shard: Shard) -> Resources:
    config, executor = stage.config, executor_of(stage.pool)
    is_first_alone = config.pytest_ranks == "first"
    if not (cases := stage.cases_of(shard)):
        given = (config.rank_count, config.launcher_args, config.bind, is_first_alone)
        launcher = Launcher(config.launcher, *given) if config.launcher else None
        return Resources(config.nodes, stage.devices, config.gpus, launcher)
    # A shard of benchmarks takes what its cases need, whatever the stage says.
    nodes, devices, launcher = 1, max(case.gpus_used for case in cases), None
    if executor.spans_nodes:
        nodes = max(case.nodes for case in cases)
        devices = max(case.gpus_per_node for case in cases)
    if executor.has_srun and (not config.image or stage.uses_pyxis):
        args = config.launcher_args if config.launcher == "srun" else ()
        launcher = Launcher("srun", nodes * devices or nodes, args, config.bind, is_first_alone)
    return Resources(nodes, devices, nodes * devices, launcher)


def obstacles(stage: StagePlan, shard: Shard) -> Iterator[Obstacle]:
    pool, resources, executor = stage.pool, shard.resources, executor_of(stage.pool)
    has, asked = pool.gpus_per_node, count(resources.devices, "GPU")
    if stage.cases_of(shard):
        fix = "Use a pool with larger nodes, or lower gpus_per_node in the serving config."
        if executor.is_local:
            fix = "Use a Slurm pool. For an engine that needs no GPU, make the pool simulated."
            if not (pool.has_gpus or pool.simulated):
                has = pool.found.count if pool.found else 0
        if has is not None and resources.devices > has:
            yield f"a case takes {asked} a node, and {pool.name} has {has}", fix
    yield from executor.obstacles(stage, resources)
    if has is not None and resources.devices > has:
        yield f"it takes {asked} a node, and {pool.name} has {has}", "Lower gpus."
    has_nodes, launcher = resources.nodes > 1, resources.launcher
    uses_runtime = stage.config.image and not (stage.uses_pyxis or executor.starts_images)
    if uses_runtime and (has_nodes or resources.uses_srun):
        yield "srun cannot start ranks in Docker or Podman", 'Use runtime = "pyxis".'
    if stage.uses_pyxis and has_nodes and launcher and launcher.name == "mpirun":
        yield "mpirun cannot reach containers on other nodes", 'Use launcher = "srun".'
