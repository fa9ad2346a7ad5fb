"""Becomes a shell with the tests' folder and environment, for `--debug`."""

from __future__ import annotations

import os

from ..task import Task
from .state import Node


def main(folder: str) -> int:
    task = Task.load(folder)
    os.chdir(os.path.join(task.tree, task.cwd))
    os.execvpe("bash", ["bash", "--norc"], Node(task).environment())
