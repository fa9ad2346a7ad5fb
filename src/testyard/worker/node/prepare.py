"""Once a node, before any test: check the GPUs, run `setup`, ask CUDA, and install the project."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from .. import gpus
from ..events import Driver, Loaded, OtherModel, OtherPython, Problem, Writer
from ..job import Job
from ..masking import Mask
from ..names import without_secrets
from ..processes import describe_status
from ..task import Task
from .cuda import CudaError
from .devices import NodeDevices, SetupBrokeCuda
from .health import node_name
from .install import Failed, install, point_at_copy
from .state import Node, Prepared, put_on_path

_SHELL_VARIABLES = {"_", "SHLVL", "PWD", "OLDPWD", "LC_CTYPE"}
_DUMP = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"


def main(folder: str) -> int:
    task = Task.load(folder)
    try:
        return _prepare(task)
    except (gpus.ProbeError, CudaError) as error:
        advice = error.advice if isinstance(error, CudaError) else ""
        problem = Problem("infrastructure", f"{node_name()}: {error}", advice, node=node_name())
    except SetupBrokeCuda as error:
        problem = Problem("infrastructure", *error.args)
    Writer(task.stream(task.rank)).write(problem)
    return 1


def _prepare(task: Task) -> int:
    job, node = task.attempt.load_job(), Node(task)
    devices = NodeDevices(task, job)
    found = devices.given
    idle = {gpu.uuid: gpu.used_mib for gpu in found if gpu.used_mib is not None}
    if found and found[0].driver:
        Writer(task.stream(task.rank)).write(Driver(found[0].driver))
    env, python = dict(devices.env), job.python
    try:
        if job.setup:
            env = _run_setup(job.setup, node.folder, devices)
            if (python := _python_after_setup(job, env)) != job.python:
                Writer(task.stream(task.rank)).write(OtherPython())
            if folders := dict.fromkeys(_added_to_python_path(task, env), ""):
                loaded = without_secrets(Loaded(time.time_ns(), folders), task, Mask.of_job())
                Writer(task.stream(task.rank)).write(loaded)
        env.update(devices.confirm(python, env))
        _tell_of_gpus(devices, Writer(task.stream(task.rank)))
        if job.install:
            python = install(job, python, node.folder / "env", task.path / "install.lock", env)
            env["VIRTUAL_ENV"] = str(node.folder / "env")
            put_on_path(python, env)
        if job.original and not job.container and shutil.which(python):
            point_at_copy(python, job.original, str(task.attempt.copy), node.folder / "links", env)
    except Failed as error:
        print(error, flush=True)  # the supervisor reports the last line
        return 1
    names = {*env, *os.environ} - _SHELL_VARIABLES
    exports = {name: env.get(name) for name in names if env.get(name) != os.environ.get(name)}
    owns_gpus = job.hardware.mode == "checked"
    tokens = [gpu.token for gpu in found]
    node.save(Prepared(python, exports, idle, owns_gpus, tokens, devices.confirmed))
    return 0


def _tell_of_gpus(devices: NodeDevices, events: Writer) -> None:
    for gpu, why in devices.hidden.items():
        events.write(Problem("note", f"the tests do not get {gpu}: {why}"))
    for gpu in devices.other_models:
        message = f"{gpu} of {node_name()} is not the pool's model, so no pass will be reused"
        events.write(Problem("note", message))
        events.write(OtherModel(gpu.model))


def _run_setup(setup: str, scratch: Path, devices: NodeDevices) -> dict[str, str]:
    try:
        return _after_setup(setup, scratch, devices.env)
    except Failed:
        # A setup that uses CUDA fails on a broken node, and is not to blame.
        if (fault := devices.fault_before_setup()) and fault.is_the_nodes:
            raise fault from None
        raise


def _after_setup(setup: str, scratch: Path, env: dict[str, str]) -> dict[str, str]:
    """The environment that the shell has when it is through."""
    dump = scratch / "environment.json"
    save = shlex.join([sys.executable, "-I", "-c", _DUMP, str(dump)])
    try:
        status = subprocess.call(
            ["bash", "-e", "-o", "pipefail", "-c", f"{setup}\n\n{save}", "setup"], env=env
        )
    except FileNotFoundError:
        raise Failed("setup needs bash, which is not installed") from None
    if status:
        raise Failed(f"setup {describe_status(status)}")
    if not dump.exists():
        raise Failed("setup left its shell with exit or exec, so its exports are lost")
    return dict(json.loads(dump.read_text()))


def _added_to_python_path(task: Task, env: dict[str, str]) -> list[str]:
    """Beyond the tree. A process that a test starts may import from these unseen."""
    before, after = (one.get("PYTHONPATH", "").split(os.pathsep) for one in (os.environ, env))
    added = {os.path.abspath(entry) for entry in after if entry not in before}
    ours = (task.tree, task.scratch, str(task.attempt.path))
    return sorted(one for one in added if not any(map(Path(one).is_relative_to, ours)))


def _python_after_setup(job: Job, env: dict[str, str]) -> str:
    """That of an environment that `setup` activated, unless the user has named one."""
    activated = shutil.which("python", path=env.get("PATH"))
    if job.setup_picks_python and activated and activated != shutil.which("python"):
        return os.path.abspath(activated)
    return job.python
