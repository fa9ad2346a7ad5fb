"""Finds the interpreter that a cell's axis `python` asks for, and makes commands mean it.

`prepare` calls it on the node, since only there can anyone see which Pythons exist. Each candidate
is asked for its version, so no cell ever runs on another's.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..job import PYTHON_VERSION, is_version
from ..task import Task
from .install import Failed
from .state import is_virtual, node_name

_HEADER = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*\n")  # the first is for odd paths
_DESCRIBE = """\
import sys, sysconfig
kind, free = sys.implementation.name, sysconfig.get_config_var("Py_GIL_DISABLED")
print("\\n%s%d.%d.%d%s" % (kind.replace("cpython", ""), *sys.version_info[:3], "t" * bool(free)))
print(sys.executable)"""


def find_python(version: str, default: str, is_named: bool, env: dict[str, str]) -> str | None:
    """`default` comes first, and is the only choice if the user has named it."""
    wanted = PYTHON_VERSION.fullmatch(version)
    assert wanted
    has, path = _describe(default, env)
    if is_version(has, version):
        return default
    if is_named:
        raise Failed(f"the axis python is {version}, but {default} is {has or 'no Python'}")
    for candidate in _candidates(wanted, env):
        has, path = _describe(candidate, env)
        if is_version(has, version):
            return path  # not that of a shim, which may lead elsewhere from another folder
    return None


def no_python(version: str) -> str:
    return f"{node_name()} has no Python {version}; put one on PATH, or install it with uv or pyenv"


def add_commands(python: str, folder: Path, env: dict[str, str]) -> None:
    """Puts `folder` first on PATH. Without these, a command would find another Python's."""
    folder.mkdir(exist_ok=True)
    python = shutil.which(python, path=env.get("PATH")) or python
    beside = os.path.dirname(python)
    modules = {name: ["-m", name.rstrip("3")] for name in ("pytest", "pip", "pip3")}
    for name, args in {"python": [], "python3": [], **modules}.items():
        add_command(folder / name, [python, *args])
    path = env.get("PATH", os.defpath).split(os.pathsep)
    first = [str(folder), *([beside] if is_virtual(beside) or beside not in path else [])]
    env["PATH"] = os.pathsep.join(dict.fromkeys([*first, *path]))


def steer_uv(task: Task, version: str, scratch: Path, env: dict[str, str]) -> None:
    """`uv run` would go by `.python-version`, and replaces a `.venv` of another version."""
    env["UV_PYTHON"] = version
    usual = Path(task.job.tree, env.get("UV_PROJECT_ENVIRONMENT") or ".venv")
    is_private = task.job.snapshot and usual.is_relative_to(task.job.tree)
    if not (is_private or is_version(_describe(str(usual / "bin" / "python"), env)[0], version)):
        env["UV_PROJECT_ENVIRONMENT"] = str(scratch / "uv-project")


def add_command(path: Path, command: list[str]) -> None:
    if not os.path.lexists(path):
        path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        path.chmod(0o755)


def copy_script(script: Path, to: Path, old: str, new: str) -> bool:
    """For the interpreter `new`. False, and nothing is written, unless it is a script of `old`."""
    if not script.is_file():
        return False
    with script.open("rb") as file:
        header = _HEADER.match(start := file.read(4096))
        if not (header and os.fsencode(os.path.dirname(old)) in header[0]):
            return False
        body = start[header.end() :] + file.read()
    is_plain = re.fullmatch(r"\S{1,120}", new)  # as the kernel needs it
    first = new if is_plain else f"/bin/sh\n'''exec' {shlex.quote(new)} \"$0\" \"$@\"\n' '''"
    to.write_bytes(os.fsencode(f"#!{first}\n") + body)
    to.chmod(0o755)
    return True


def _describe(python: str, env: dict[str, str]) -> tuple[str, str]:
    """Its version as an axis would name it, and its path. Both are empty if it does not start."""
    try:
        done = subprocess.run(
            [python, "-I", "-c", _DESCRIBE], env=env, capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return "", ""
    *_, version, path = ["", "", *os.fsdecode(done.stdout).splitlines()]
    return version, path


def _candidates(wanted: re.Match[str], env: dict[str, str]) -> Iterator[str]:
    """uv's own search gives up at a pyenv shim of a version that is not active."""
    home = env.get("HOME", "/root")
    data = env.get("XDG_DATA_HOME") or f"{home}/.local/share"
    stores = (
        env.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python",
        f"{env.get('PYENV_ROOT') or f'{home}/.pyenv'}/versions",
    )
    folders = env.get("PATH", os.defpath).split(os.pathsep)
    for store in stores:
        folders += sorted(glob.glob(f"{glob.escape(store)}/*/bin"), key=_numbers, reverse=True)
    name = f"{wanted[1] or 'python'}{wanted[2]}{wanted[4]}"
    return filter(os.path.exists, (os.path.join(one, name) for one in dict.fromkeys(folders)))


def _numbers(path: str) -> list[int]:
    return list(map(int, re.findall(r"[0-9]+", path)))
