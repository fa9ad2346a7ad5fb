"""Once a node, after tests have run: whether CUDA still starts as it did before them."""

from __future__ import annotations

import os

from ..events import Problem, Writer
from ..task import Task
from .cuda import OUT_OF_MEMORY, UNAVAILABLE, Cuda, CudaError
from .health import node_name
from .state import Node


def main(folder: str) -> int:
    task = Task.load(folder)
    try:
        _ask(task, Node(task))
    except CudaError as error:
        message = f"{node_name()}: after tests had run, {error}"
        problem = Problem("infrastructure", message, error.advice, node=node_name())
        Writer(task.stream(task.rank)).write(problem)
        return 1
    return 0


def _ask(task: Task, node: Node) -> None:
    if not (before := node.cuda).count:
        return
    names = {uuid: name for name, uuid in before.uuids.items()}
    seen = Cuda(task.attempt.worker, node.python).devices(os.environ, list(names))
    if len(seen) < before.count:
        raise CudaError(f"it finds {len(seen)} GPUs, and found {before.count} before")
    for device in seen:
        # A process that has just ended, or a leak, may still fill the card or hold it exclusively.
        if device.code not in (0, OUT_OF_MEMORY, UNAVAILABLE):
            raise CudaError(f"GPU {names[device.uuid]}: {device.error}", device.code)
