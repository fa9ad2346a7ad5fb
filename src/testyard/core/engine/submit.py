"""Stores a plan as a run, once it is clear that its pools can run it."""

import re
import shutil
from collections.abc import Iterator

from msgspec import structs

from testyard.core.engine.jobs import new_seed
from testyard.core.executors.slurm_conflicts import conflicts
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.run import Provenance, Run
from testyard.core.model.stage import Checkout
from testyard.core.model.units import count
from testyard.core.store.database import Database
from testyard.core.store.runs import Alongside, Runs
from testyard.core.workspace.project import Project
from testyard.core.workspace.snapshot import take_snapshot

_NO_PLAIN_JOB = re.compile(r"--(array|wait|test-only|wrap)(=|$)|-[aW]")


def check_runnable(plan: Plan) -> None:
    """Not part of planning, which must work on a machine that can run none of it."""
    for stage in plan.stages:
        for shard in stage.shards if stage.benchmarks else stage.shards[:1]:
            sized = stage.sized_for(shard)
            for message, fix in _obstacles(sized) if sized is stage else _of_benchmarks(sized):
                raise UsageError(f"{stage.name}: {message}", fix)


def _of_benchmarks(sized: StagePlan) -> Iterator[tuple[str, str]]:
    pool, has = sized.pool, sized.pool.gpus_per_node
    if pool.executor == "local" and not (pool.has_gpus or pool.simulated):
        has = pool.found.count if pool.found else 0
    if has is not None and sized.devices > has:
        fix = "Use a pool with larger nodes, or lower gpus_per_node in the serving config."
        if pool.executor == "local":
            fix = "Use a Slurm pool. For an engine that needs no GPU, make the pool simulated."
        yield f"a case takes {count(sized.devices, 'GPU')} a node, and {pool.name} has {has}", fix
    yield from _obstacles(sized)


def _obstacles(planned: StagePlan) -> Iterator[tuple[str, str]]:
    stage, pool = planned.stage, planned.pool
    use_slurm = f'Set executor = "slurm" under [pool.{pool.name}], here or in the site file.'
    is_pyxis = bool(stage.image) and pool.runtime == "pyxis"
    if pool.executor == "local":
        if stage.nodes > 1:
            yield f"it takes {stage.nodes} nodes, and its pool is this one machine", use_slurm
        if stage.launcher == "srun" or is_pyxis:
            yield f"{'pyxis' if is_pyxis else 'srun'} works only in a Slurm job", use_slurm
    elif not shutil.which("sbatch"):
        fix = "Run this on a login node, or point --site at a file with other pools."
        yield f"the pool {pool.name} uses Slurm, and there is no sbatch here", fix
    else:
        yield from conflicts(planned)
    if any(arg.startswith(("-M", "--cluster=", "--clusters")) for arg in pool.sbatch_args):
        fix = "Set SLURM_CLUSTERS instead, which squeue and scancel read too."
        yield "with --clusters in sbatch_args its jobs could not be followed", fix
    for arg in filter(_NO_PLAIN_JOB.match, pool.sbatch_args):
        yield f"with {arg} in sbatch_args, a shard would not be one plain job", "Remove it."
    if stage.secrets and any(arg.startswith("--export-file") for arg in pool.sbatch_args):
        yield "with --export-file in sbatch_args its secrets would not arrive", "Use --export."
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
    if home or any(stage.pool.executor != "local" for stage in plan.stages):
        folder = database.home / "snapshots"
        snapshot = take_snapshot(source, checkout, plan.artifact_patterns, folder)
        if home:  # a bare repository has no working tree that anything could be installed from
            snapshot = structs.replace(snapshot, original=str(home.top) if home.top else None)
    root, seed = (home or source).root, new_seed(provenance.tree)
    return Runs(database).create(plan, provenance, root, python, seed, snapshot, alongside)
