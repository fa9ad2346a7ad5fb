"""Whether pytest still has the shard's GPUs, after its wrapper, `conftest.py` and imports."""

from __future__ import annotations

import os

from ..events import Problem
from ..folder import write_whole
from ..gpus import VISIBLE
from ..node.cuda import Cuda, CudaError
from ..node.health import node_name
from ..node.state import Node
from ..task import Task


def changed_gpus(task: Task) -> Problem | None:
    node = Node(task)
    was = node.cuda.variables
    now = {name: os.environ.get(name) for name in was}
    if now == was or not node.cuda.uuids:
        return None
    try:
        seen = _devices(task, node, now)
    except CudaError as error:
        if error.is_the_nodes and task.expects_cuda:
            return Problem("infrastructure", f"{node_name()}: {error}", node=node_name())
        seen = []
    is_within = set(seen) <= {*node.cuda.uuids.values(), ""}
    if is_within and (not task.expects_cuda or _are_enough(task, node, seen)):
        return None
    changes = (f"unset {k}" if v is None else f"set {k}={v}" for k, v in now.items() if v != was[k])
    message = (
        f"a wrapper, a conftest.py or an import {' and '.join(changes)}, "
        f"but the shard's GPUs are {','.join(node.cuda.uuids)}; leave it as it is"
    )
    return Problem("failure" if task.expects_cuda else "note", message)


def _devices(task: Task, node: Node, now: dict[str, str | None]) -> list[str]:
    """A rank that is bound in the usual way spares CUDA's start."""
    names, local = list(node.cuda.uuids), os.environ.get("LOCAL_RANK", "")
    own = names[int(local) % len(names)] if task.launcher and local.isdecimal() else None
    if own and now == {**node.cuda.variables, VISIBLE: own}:
        return [node.cuda.uuids[own]]
    return [one.uuid for one in Cuda(task.attempt.worker, node.python).devices(os.environ)]


def _are_enough(task: Task, node: Node, seen: list[str]) -> bool:
    """Ranks may divide the GPUs. The last of a node to come here sees whether they did."""
    hardware = task.attempt.load_job().hardware
    if not seen or len(seen) >= hardware.gpus or not (task.bind or task.ranks > 1):
        return len(seen) >= hardware.gpus
    (folder := node.folder / f"gpus-of-{task.path.name}").mkdir(exist_ok=True)
    write_whole(folder / f"{task.rank}.txt", " ".join(seen).encode())
    shares = [file.read_text().split() for file in folder.glob("[0-9]*.txt")]
    ranks = task.ranks // hardware.nodes
    used = {uuid for share in shares for uuid in share}
    return len(shares) != ranks or "" in seen or len(used) >= min(ranks, hardware.gpus)
