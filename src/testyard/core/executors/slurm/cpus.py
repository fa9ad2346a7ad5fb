"""How many CPUs go with a job's GPUs. Unasked, Slurm gives a task one.

The executor asks before each launch, with what `scontrol` has said of the cluster.
"""

import re
from collections.abc import Callable, Mapping
from typing import Self

from msgspec import Struct

from testyard.core.executors.slurm.commands import option_values
from testyard.core.model.plan import Resources
from testyard.core.model.stage import Pool

Record = dict[str, str]

# More CPUs would multiply --mem-per-cpu, so it counts as a choice too.
_CHOSEN_BY_ARGUMENT = re.compile(
    r"--(cpus-per-|mincpus|mem-per-cpu|overcommit|exclusive(=topo)?$|tres-per-task)|-[cO]"
)
_CHOSEN_BY_VARIABLE = ("CPUS_PER_GPU", "MEM_PER_CPU", "OVERCOMMIT", "TRES_PER_TASK")
_CHOSEN_BY_SITE = re.compile(
    r"DefCpuPerGPU=|select/linear|OverSubscribe=EXCLUSIVE|\bExclusive=(NODE|TOPO)", re.IGNORECASE
)


class Cluster(Struct, frozen=True):
    config: str
    partitions: list[str]
    nodes: list[Record]

    @classmethod
    def ask(cls, call: Callable[..., str | None]) -> Self | None:
        """None if the controller does not answer."""
        answers = []
        for subject in ("config", "partitions", "nodes"):
            if (text := call("scontrol", "--all", "--oneliner", "show", subject)) is None:
                return None
            answers.append(text)
        config, partitions, nodes = answers
        return cls(config, partitions.splitlines(), list(map(_record, nodes.splitlines())))


def is_left_to_us(pool: Pool, resources: Resources, env: Mapping[str, str]) -> bool:
    return not (
        resources.devices == 0
        or any(map(_CHOSEN_BY_ARGUMENT.match, pool.sbatch_args))
        or any(f"SBATCH_{name}" in env for name in _CHOSEN_BY_VARIABLE)
        or env.get("SBATCH_EXCLUSIVE", "user") not in ("user", "mcs")
    )


def cpus_per_task(
    pool: Pool, resources: Resources, cluster: Cluster, env: Mapping[str, str]
) -> int:
    """The job's share of the poorest node that could take it. 1 leaves the choice to Slurm."""
    partitions = _partitions(pool, cluster, env)
    if any(map(_CHOSEN_BY_SITE.search, (cluster.config, *partitions))):
        return 1
    shares = [
        _share(node, partition, resources.devices / gpus, resources.tasks_per_node)
        for partition in map(_record, partitions)
        for node in cluster.nodes
        if partition["PartitionName"] in node.get("Partitions", "").split(",")
        and (gpus := _gpus(node, pool)) >= resources.devices
    ]
    return max(1, min(shares, default=1))


def _record(line: str) -> Record:
    """The first of a name counts, since free text such as a comment comes last."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", line)))


def _partitions(pool: Pool, cluster: Cluster, env: Mapping[str, str]) -> list[str]:
    given = option_values(pool.sbatch_args, "partition", "p")
    named = [env.get("SBATCH_PARTITION"), pool.partition, *given]
    if last := next(filter(None, reversed(named)), None):
        return [p for p in cluster.partitions if _record(p).get("PartitionName") in last.split(",")]
    return [line for line in cluster.partitions if _record(line).get("Default") == "YES"]


def _gpus(node: Record, pool: Pool) -> int:
    """All of the node's, since they share its CPUs. 0 if it lacks the pool's kind."""
    listed = re.sub(r"\(.*?\)", "", node.get("Gres", "")).split(",")  # as in gpu:h100:4(S:0,1)
    if pool.gres and not any(one.startswith(f"{pool.gres}:") for one in listed):
        return 0
    name = pool.gres.partition(":")[0] or "gpu"
    counts = (one.rpartition(":")[2] for one in listed if one.startswith(f"{name}:"))
    return sum(int(count) for count in counts if count.isdecimal()) or pool.gpus_per_node or 0


def _share(node: Record, partition: Record, part: float, tasks: int) -> int:
    usable = (node.get("CPUEfctv"), node.get("CPUTot"), partition.get("MaxCPUsPerNode"))
    cpus = min((int(count) for count in usable if count and count.isdecimal()), default=0)
    # Slurm hands out whole cores, and rounding up would leave the node's last GPU without any.
    threads = int(node.get("ThreadsPerCore", 1))
    return int(round(cpus * part, 6) // (tasks * threads)) * threads
