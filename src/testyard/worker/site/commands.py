"""The command lines that start the worker where a task is to run."""

from __future__ import annotations

import contextlib
import math
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from .. import mpi
from ..events import Writer
from ..folder import MARKER_VARIABLE, AttemptFolder
from ..job import Job, ServingStep
from ..task import Task
from . import Unavailable
from .container import LocalContainer, enroot_variables, pyxis_flags, pyxis_secrets

_PORTS = range(10_000, 20_000)  # below those that the kernel hands out, and torch's default
_INSTEAD_OF_CPUS = ("--cpus-per-gpu", "--tres-per-task=cpu")  # srun refuses both at once
# The worker needs just any Python. The tests' own may not exist until `setup` has run.
ANY_PYTHON = (
    'python=$(command -v "$0" || command -v python3 || command -v python) || '
    '{ echo "testyard needs Python 3.9 or newer here" >&2; exit 127; }; exec "$python" -I "$@"'
)


class Site:
    """A temporary folder, a port and perhaps a container, which concurrent jobs do not share."""

    def __init__(self, job: Job, folder: AttemptFolder, events: Writer) -> None:
        self._job = job
        self._folder = folder
        self._events = events
        self._stack = contextlib.ExitStack()
        self._pyxis: list[str] = []
        self.container: LocalContainer | None = None

    def open(self) -> None:
        job, stack = self._job, self._stack
        # Not in the attempt's folder: the path of a Unix socket must be short, and its disk local.
        self.scratch = tempfile.mkdtemp(prefix="testyard-")
        stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        port = str(stack.enter_context(reserved_port()))
        self.env = {
            MARKER_VARIABLE: str(self._folder.path),
            "TESTYARD_ARTIFACTS": str(self._folder.inputs),
            "TESTYARD_PORT": port,
            "MASTER_PORT": port,
            "MASTER_ADDR": socket.gethostname() if job.hardware.nodes > 1 else "127.0.0.1",
            **(mpi.AS_ROOT if job.container else {}),  # in most, we are root
            **job.env,
        }
        each = self._srun(job.hardware.nodes, job.hardware.nodes, contained=False)
        if job.hardware.nodes > 1:
            stack.callback(subprocess.call, [*each, "--immediate=5", "rm", "-rf", self.scratch])
            if subprocess.call([*each, "mkdir", "-p", "-m", "700", self.scratch]):
                raise Unavailable("srun could not reach the job's nodes")
        shared = [str(self._folder.path), self.scratch, *([] if job.snapshot else [job.tree])]
        if job.container and job.container.runtime == "pyxis":
            self._pyxis = pyxis_flags(job.container, shared, self.scratch, self._events)
            self._pyxis += pyxis_secrets(job)
            os.environ.update(enroot_variables(job, os.environ))
            # pyxis keeps a named container, unless its container_scope is "job".
            remove = ["enroot", "remove", "--force", f"pyxis_{os.path.basename(self.scratch)}"]
            stack.callback(subprocess.call, [*each, "--immediate=5", *remove])
        elif job.container:
            self.container = LocalContainer(job, job.container, self._events)
            stack.callback(self.container.stop)
            self.env.update(self.container.start(shared, self.scratch, self._python()))

    def close(self) -> None:
        self._stack.close()

    def command(self, task: Task) -> list[str]:
        nodes = self._job.hardware.nodes
        if task.launcher == "srun":
            srun = self._srun_of_role(task) if task.part else self._srun(nodes, task.ranks)
            if any(arg.startswith(_INSTEAD_OF_CPUS) for arg in task.launcher_args):
                srun = [arg for arg in srun if not arg.startswith("--cpus-per-task")]
            return [*srun, *task.launcher_args, *self._worker("keep", task)]
        worker = self._worker("launch" if task.launcher else "keep", task)
        if task.launcher == "torchrun" and nodes > 1:
            return [*self._srun(nodes, nodes), *worker]
        return [*self._on_first_node(), *worker]

    def attach_command(self, task: Task) -> list[str]:
        """For a user's terminal, on the machine from which the run was started."""
        job_id = os.environ.get("SLURM_JOB_ID") if self._job.snapshot else None
        srun = ["srun", f"--jobid={job_id}", "--overlap", "--nodes=1", "--ntasks=1", "--pty"]
        enter = self.container.exec_command(interactive=True) if self.container else self._pyxis
        return [*(srun if job_id else []), *enter, *self._worker("attach", task)]

    def _on_first_node(self) -> list[str]:
        if self.container:
            return self.container.exec_command()
        return [*self._srun(1, 1), "--relative=0"] if self._pyxis else []

    def _srun_of_role(self, task: Task) -> list[str]:
        assert task.part and isinstance(task.step, ServingStep)
        role, serving = task.part.role, task.step.serving
        return [
            *self._srun(role.nodes, task.ranks),
            f"--relative={role.first_node}",
            *([f"--mpi={serving.mpi}"] if serving.mpi else []),
        ]

    def _srun(self, nodes: int, tasks: int, contained: bool = True) -> list[str]:
        per_node = math.ceil(tasks / nodes)
        return [
            "srun",
            f"--nodes={nodes}",
            f"--ntasks={tasks}",
            f"--ntasks-per-node={per_node}",
            *_cpu_share(per_node),
            "--overlap",
            "--export=ALL",
            "--kill-on-bad-exit=1",  # a keeper exits with 0, whatever becomes of its tests
            *(self._pyxis if contained else ()),
        ]

    def _python(self) -> list[str]:
        if self._job.container:
            return ["sh", "-c", ANY_PYTHON, self._job.python]
        return [sys.executable, "-I"]

    def _worker(self, role: str, task: Task) -> list[str]:
        return [*self._python(), str(self._folder.worker), role, task.folder]


def _cpu_share(tasks: int) -> list[str]:
    """Divides the job's CPUs on a node among a step's tasks there.

    Before 23.11 srun does not take the job's count over. Since then it does, and a task that
    starts several ranks, such as torchrun, would have the CPUs of one.
    """
    each = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if not each.isdecimal():
        return []  # a step then has all of them
    layout = re.sub(r"\(x\d+\)", "", os.environ.get("SLURM_TASKS_PER_NODE", "1"))  # as in 4(x2),3
    on_node = int(each) * min(map(int, layout.split(",")))
    return [f"--cpus-per-task={max(1, on_node // tasks)}"]


def is_free(port: int) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as servers do
        try:
            trial.bind(("", port))
        except OSError:
            return False
    return True


@contextlib.contextmanager
def reserved_port(width: int = 1) -> Iterator[int]:
    """The first of `width` free ports in a row."""
    for first in random.sample(_PORTS, 200):
        with contextlib.ExitStack() as held:
            if all(_reserve(port, held) for port in range(first, first + width)):
                yield first
                return
    raise Unavailable(f"found no free port from {_PORTS.start} to {_PORTS.stop}")


def _reserve(port: int, held: contextlib.ExitStack) -> bool:
    """Other jobs pass a port over while we hold an abstract socket of its name."""
    try:
        held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0testyard-port-{port}")
    except OSError:
        return False
    return is_free(port)
