"""Reaches into each Python of a launch, to start the recorder and to find a script's pytests.

The keeper puts a `sitecustomize` on PYTHONPATH. `PYTEST_PLUGINS` would break a pytest
that cannot import the plugin, and an entry point would be turned off with all the others.
"""

from __future__ import annotations

import marshal
import os
import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..folder import write_whole
from ..job import inner_of
from ..loader import renamed
from ..task import INNER_VARIABLE, Task

_REPLACES_PATH = re.compile(rb"\bPYTHONPATH=(?!\S*PYTHONPATH)|\bunset [\w ]*PYTHONPATH")
_LONGEST_SCRIPT = 1 << 20
_STARTERS = ("python", "python3", "pytest", "torchrun", "coverage", "uv")
_CUSTOMIZE = """import marshal, sys
if sys.version_info >= (3,):
    is_ours = sys.version == {!a}
    code = marshal.loads({!a}) if is_ours else compile({!a}, "<testyard>", "exec")
    exec(code, dict(__name__="startup", __file__="<testyard>", NAME=__name__, SETTINGS={!a}))
"""
_SHIM = """#!/bin/sh
case :$PYTHONPATH: in *:{site}:*) ;; *)
    export PYTHONPATH={site}"${{PYTHONPATH:+:$PYTHONPATH}}"
esac
# The script may have changed what follows us on PATH, as `conda activate` does.
exec "$(PATH=${{PATH##*{shims}:}}; command -v {name} || echo {program})" "$@"
"""


def site_of(task: Task) -> Path:
    """Outside the project, which a script may measure or pack. Other nodes see only the attempt."""
    is_shared = task.job.snapshot and inner_of(task.step)
    return (task.path if is_shared else Path(task.scratch)) / f"site-{task.path.name}-{task.rank}"


def install(task: Task, env: dict[str, str], settings: dict[str, Any]) -> dict[str, str]:
    """Writes the `sitecustomize`. Returns the variables that all below a script keep."""
    (folder := site_of(task)).mkdir(exist_ok=True)
    places = {"site": str(folder), "worker": str(task.attempt.worker), "cache": task.scratch}
    settings = {**settings, **places, "has_inner": bool(inner_of(task.step))}
    write_whole(folder / "sitecustomize.py", _customize(settings).encode())
    if not inner_of(task.step):
        return {}
    path = os.pathsep.join(filter(None, (str(folder), env.get("PYTHONPATH"))))
    added = {"PYTHONPATH": path, INNER_VARIABLE: task.folder}
    if _REPLACES_PATH.search(_text_of(task)):
        added["PATH"] = _with_shims(folder, folder / "shims", env.get("PATH", os.defpath))
    return added


def _customize(settings: dict[str, Any]) -> str:
    """With bytecode for Pythons like ours, since compiling takes a tenth of a Python's start."""
    spec: Any = find_spec(f"{__name__}.customize")
    source, code = spec.loader.get_data(spec.origin), spec.loader.get_code(spec.name)
    compiled = marshal.dumps(renamed(code, "<testyard>"))  # coverage.py passes over such a name.
    return _CUSTOMIZE.format(sys.version, compiled, source, settings)


def _text_of(task: Task) -> bytes:
    script = Path(task.job.tree, task.step.name)
    if task.command[-1] != f"./{task.step.name}":
        return os.fsencode(task.command[-1])
    with script.open("rb") as file:
        return file.read(_LONGEST_SCRIPT)


def _with_shims(site: Path, shims: Path, path: str) -> str:
    """Each puts our folder back. Only such a script gets them, since `which python` shows them."""
    shims.mkdir(exist_ok=True)
    for name in _STARTERS:
        if program := shutil.which(name, path=path):
            words = {"site": site, "shims": shims, "name": name, "program": program}
            text = _SHIM.format_map({key: shlex.quote(str(one)) for key, one in words.items()})
            write_whole(shims / name, os.fsencode(text), mode=0o755)
    return f"{shims}{os.pathsep}{path}"
