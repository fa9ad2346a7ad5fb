"""Stores a plan as a run, once it is clear that its pools can run it."""

from collections.abc import Iterator

from msgspec import structs

from testyard.core.engine.jobs import new_seed
from testyard.core.executors import executor_of
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.run import Provenance, Run
from testyard.core.model.stage import Checkout
from testyard.core.model.units import count
from testyard.core.store.database import Database
from testyard.core.store.runs import Alongside, Runs
from testyard.core.workspace.project import Project
from testyard.core.workspace.snapshot import take_snapshot


def check_runnable(plan: Plan) -> None:
    """Not part of planning, which must work on a machine that can run none of it."""
    for stage in plan.stages:
        for shard in stage.shards if stage.benchmarks else stage.shards[:1]:
            sized = stage.sized_for(shard)
            for message, fix in _obstacles(sized) if sized is stage else _of_benchmarks(sized):
                raise UsageError(f"{stage.name}: {message}", fix)


def _of_benchmarks(sized: StagePlan) -> Iterator[tuple[str, str]]:
    pool, has = sized.pool, sized.pool.gpus_per_node
    if executor_of(pool).is_local and not (pool.has_gpus or pool.simulated):
        has = pool.found.count if pool.found else 0
    if has is not None and sized.devices > has:
        fix = "Use a pool with larger nodes, or lower gpus_per_node in the serving config."
        if executor_of(pool).is_local:
            fix = "Use a Slurm pool. For an engine that needs no GPU, make the pool simulated."
        yield f"a case takes {count(sized.devices, 'GPU')} a node, and {pool.name} has {has}", fix
    yield from _obstacles(sized)


def _obstacles(planned: StagePlan) -> Iterator[tuple[str, str]]:
    stage, pool = planned.config, planned.pool
    is_pyxis = planned.uses_pyxis
    yield from executor_of(pool).obstacles(planned)
    if pool.gpus_per_node is not None and planned.devices > pool.gpus_per_node:
        asked = count(planned.devices, "GPU")
        yield f"it takes {asked} a node, and {pool.name} has {pool.gpus_per_node}", "Lower gpus."
    if stage.image and not is_pyxis and (stage.nodes > 1 or stage.launcher == "srun"):
        yield "srun cannot start ranks in Docker or Podman", 'Use runtime = "pyxis".'
    if is_pyxis and stage.nodes > 1 and stage.launcher == "mpirun":
        yield "mpirun cannot reach containers on other nodes", 'Use launcher = "srun".'


def submit(
    database: Database,
    plan: Plan,
    provenance: Provenance,
    source: Project,
    checkout: Checkout,
    python: str,
    home: Project | None = None,
    alongside: Alongside | None = None,
) -> Run:
    """`source` holds the files to test. If it is a checkout made for this run, `home` is the
    project that it stands for, and it may be deleted afterwards."""
    snapshot = None
    if home or any(not executor_of(stage.pool).is_local for stage in plan.stages):
        folder = database.home / "snapshots"
        snapshot = take_snapshot(source, checkout, plan.artifact_patterns, folder)
        if home:  # a bare repository has no working tree that anything could be installed from
            snapshot = structs.replace(snapshot, original=str(home.top) if home.top else None)
    root, seed = (home or source).root, new_seed(provenance.tree)
    return Runs(database).create(plan, provenance, root, python, seed, snapshot, alongside)
