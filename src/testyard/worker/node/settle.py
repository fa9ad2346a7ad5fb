"""Once a node, after an abort: shows that the node still works, and waits for its GPUs' memory."""

from __future__ import annotations

from ..events import Writer
from ..task import Task
from .state import Node


def main(folder: str) -> int:
    task = Task.load(folder)
    for problem in Node(task).wait_for_gpu_memory(give_up=lambda: False):
        Writer(task.stream(task.rank)).write(problem)
    return 0
