"""Becomes the prepared environment's torchrun or mpirun, with a keeper as each rank."""

from __future__ import annotations

import os
import sys

from .. import mpi
from ..events import Problem, Writer
from ..task import Task
from .state import Node


def main(folder: str) -> int:
    task = Task.load(folder)
    job, env = task.attempt.load_job(), Node(task).environment()
    assert job.launcher
    nodes = job.hardware.nodes
    if task.launcher == "torchrun":
        options = {
            "nnodes": nodes,
            "nproc_per_node": task.ranks // nodes,
            "node_rank": env["SLURM_NODEID"] if nodes > 1 else 0,
            "master_addr": env["MASTER_ADDR"],
            "master_port": env["MASTER_PORT"],
        }
        # With underscores, which every torch takes.
        flags = [*(f"--{name}={value}" for name, value in options.items()), "--no_python"]
    else:
        flags = ["-n", str(task.ranks)]
        env = mpi.for_mpirun(env, job.launcher.args, nodes)
    keeper = [sys.executable, "-I", str(task.attempt.worker), "keep", folder]
    try:
        os.execvpe(task.launcher, [task.launcher, *flags, *job.launcher.args, *keeper], env)
    except OSError as error:
        fix = "Install it where the tests run, or put it on PATH in the stage's setup."
        problem = Problem("misuse", f"cannot start {task.launcher}: {error.strerror}", fix)
        Writer(task.stream(0)).write(problem)
        return 127
