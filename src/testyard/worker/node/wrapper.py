"""A stage's `wrapper`, which stands between a keeper and its pytest."""

from __future__ import annotations

import os

from .. import processes
from ..events import Exited, Problem
from ..task import Task


def wrapped(task: Task, pytest: list[str]) -> list[str]:
    """A program that is named by a path is relative to the project, as the config's paths are."""
    if not task.wrapper:
        return pytest
    program, *words = task.wrapper
    return [os.path.join(task.tree, program) if "/" in program else program, *words, *pytest]


def pytest_below(task: Task, child: int) -> int:
    """The process to signal, since a shell passes no signal on."""
    file = task.pid_file(task.rank)
    if not (task.wrapper and file.exists()):
        return child
    # A wrapper may give pytest a namespace in which that number means another process.
    ours = {str(one.pid): one.pid for one in processes.descendants(os.getpid())}
    return ours.get(file.read_text(), child)


def never_started(task: Task, exit: Exited) -> Problem | None:
    if not task.wrapper or task.rank >= task.testing_ranks or task.pid_file(task.rank).exists():
        return None
    how = "was ended" if exit.killed else processes.describe_status(exit.status)
    message = f"the wrapper {task.wrapper[0]} {how} without having started pytest"
    if task.rank:
        message += ' on a rank above 0; if that is meant, set pytest_ranks = "first"'
    return Problem("failure", message, exit.last_output)
