"""Finds the user's options for sbatch and srun that a job cannot be given.

They come after ours on the command line, so they would win. The executor asks before a run starts.
"""

import re
from collections.abc import Iterator, Sequence

from testyard.core.executors.base import Obstacle
from testyard.core.executors.slurm.commands import option_values
from testyard.core.model.plan import Resources, StagePlan
from testyard.core.model.stage import Pool
from testyard.core.model.units import count

_NO_PLAIN_JOB = re.compile(r"--(array|wait|test-only|wrap)(=|$)|-[aW]")
_LETTERS = {"nodes": "N", "ntasks": "n", "gpus": "G"}
_Conflict = tuple[str, str, str]  # the option, what the job needs instead, and the fix


def conflicts(planned: StagePlan, resources: Resources) -> Iterator[Obstacle]:
    pool = planned.pool
    args = [arg.replace("{nodes}", str(resources.nodes)) for arg in pool.sbatch_args]
    given: dict[str, Sequence[str]] = {"sbatch_args": args}
    if resources.launcher and resources.uses_srun:
        given["launcher_args"] = resources.launcher.args
    for key, words in given.items():
        contrary = (*_of_layout(resources, words), *_of_gpus(pool, resources, words))
        for option, needed, fix in contrary:
            yield f"it takes {needed}, and {option} in {key} says otherwise", fix
    yield from unusable_args(planned)


def unusable_args(planned: StagePlan) -> Iterator[Obstacle]:
    """Those of a pool's `sbatch_args` that no job can have, whatever its size."""
    args = planned.pool.sbatch_args
    if any(arg.startswith(("-M", "--cluster=", "--clusters")) for arg in args):
        fix = "Set SLURM_CLUSTERS instead, which squeue and scancel read too."
        yield "with --clusters in sbatch_args its jobs could not be followed", fix
    for arg in filter(_NO_PLAIN_JOB.match, args):
        yield f"with {arg} in sbatch_args, a shard would not be one plain job", "Remove it."
    if planned.config.secrets and any(arg.startswith("--export-file") for arg in args):
        yield "with --export-file in sbatch_args its secrets would not arrive", "Use --export."


def _of_layout(resources: Resources, args: Sequence[str]) -> Iterator[_Conflict]:
    nodes, each = resources.nodes, resources.tasks_per_node
    fix = "Remove it. The stage's nodes, gpus and ranks size the job."
    for name, number, needed in (
        ("nodes", nodes, count(nodes, "node")),
        ("ntasks", nodes * each, count(nodes * each, "task")),
        ("ntasks-per-node", each, f"{count(each, 'task')} a node"),
        ("tasks-per-node", each, f"{count(each, 'task')} a node"),
    ):
        if (value := _last(args, name)) and set(value.split("-")) != {str(number)}:
            yield f"--{name}={value}", needed, fix


def _of_gpus(pool: Pool, resources: Resources, args: Sequence[str]) -> Iterator[_Conflict]:
    needed = f"{count(resources.devices, 'GPU')} a node"
    for name, least in (
        ("gpus", resources.all_devices),
        ("gpus-per-node", resources.devices),
        ("gpus-per-task", resources.devices / resources.tasks_per_node),
    ):
        if (value := _last(args, name)) and _sum(value.split(",")) < least:
            yield f"--{name}={value}", needed, "Remove it. The stage's gpus size the job."
    if value := _last(args, "gres"):
        kind = pool.gres.partition(":")[0] or "gpu"
        parts = (one.removeprefix("gres:").removeprefix("gres/") for one in value.split(","))
        gpus = [one for one in parts if one.partition(":")[0] == kind]
        if (gpus or pool.gres) and _sum(gpus) < resources.devices:
            fix = "It replaces the pool's gres, so remove it, or name the GPUs in it too."
            yield f"--gres={value}", needed, fix


def _last(args: Sequence[str], name: str) -> str:
    return "".join(option_values(args, name, _LETTERS.get(name, ""))[-1:])


def _sum(requests: list[str]) -> int:
    """Of such as `gpu:h100:2`, or `gpu` for one."""
    counts = (one.rpartition(":")[2] for one in requests)
    return sum(int(one) if one.isdecimal() else 1 for one in counts)
