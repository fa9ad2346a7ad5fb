"""Once a node, before any test: check the GPUs, run `setup`, and install the project."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from .. import gpus
from ..events import Driver, Loaded, OtherPython, Problem, Writer
from ..job import Hardware, Job
from ..masking import Mask
from ..names import without_secrets
from ..processes import describe_status
from ..task import Task
from .health import healthy_gpus, node_name
from .install import Failed, install, point_at_copy
from .state import Node, Prepared, put_on_path

_SHELL_VARIABLES = {"_", "SHLVL", "PWD", "OLDPWD", "LC_CTYPE"}
_DUMP = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"


def main(folder: str) -> int:
    task = Task.load(folder)
    job, node = task.attempt.load_job(), Node(task)
    try:
        found = _own_gpus(job.hardware)
    except gpus.ProbeError as error:
        problem = Problem("infrastructure", f"{node_name()}: {error}", node=node_name())
        Writer(task.stream(task.rank)).write(problem)
        return 1
    idle = {gpu.uuid: gpu.used_mib for gpu in found if gpu.used_mib is not None}
    if found and found[0].driver:
        Writer(task.stream(task.rank)).write(Driver(found[0].driver))
    env, python = dict(os.environ), job.python
    try:
        if job.setup:
            env = _after_setup(job.setup, node.folder)
            if (python := _python_after_setup(job, env)) != job.python:
                Writer(task.stream(task.rank)).write(OtherPython())
            if folders := dict.fromkeys(_added_to_python_path(task, env), ""):
                loaded = without_secrets(Loaded(time.time_ns(), folders), task, Mask.of_job())
                Writer(task.stream(task.rank)).write(loaded)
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
    node.save(Prepared(python, exports, idle, owns_gpus=job.hardware.mode == "checked"))
    return 0


def _own_gpus(hardware: Hardware) -> list[gpus.Gpu]:
    found: list[gpus.Gpu] = []
    if hardware.has_real_gpus and hardware.mode == "checked":
        found = healthy_gpus(hardware)
    elif hardware.has_real_gpus:
        with contextlib.suppress(gpus.ProbeError):
            found = list(gpus.visible(gpus.probe(), os.environ).values())
    return found


def _after_setup(setup: str, scratch: Path) -> dict[str, str]:
    """The environment that the shell has when it is through."""
    dump = scratch / "environment.json"
    save = shlex.join([sys.executable, "-I", "-c", _DUMP, str(dump)])
    try:
        status = subprocess.call(
            ["bash", "-e", "-o", "pipefail", "-c", f"{setup}\n\n{save}", "setup"]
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
