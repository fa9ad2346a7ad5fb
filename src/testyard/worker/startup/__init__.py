"""Reaches into each Python of a launch, to start the recorder and to find a script's pytests.

The keeper puts a `sitecustomize` on PYTHONPATH. `PYTEST_PLUGINS` would break a pytest
that cannot import the plugin, and an entry point would be turned off with all the others.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from ..folder import write_whole
from ..job import inner_of
from ..task import INNER_VARIABLE, Task

_REPLACES_PATH = re.compile(rb"\bPYTHONPATH=(?!\S*PYTHONPATH)|\bunset [\w ]*PYTHONPATH")
_LONGEST_SCRIPT = 1 << 20
_STARTERS = ("python", "python3", "pytest", "torchrun", "coverage", "uv")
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
    source = __loader__.get_data(os.path.join(os.path.dirname(__file__), "customize.py"))  # type: ignore[name-defined]
    places = {"site": str(folder), "worker": str(task.attempt.worker), "cache": task.scratch}
    settings = {**settings, **places, "has_inner": bool(inner_of(task.step))}
    given = {"__name__": "startup", "SETTINGS": settings}
    # coverage.py passes over code whose file has such a name.
    run = f"exec(compile({source!r}, '<testyard>', 'exec'), dict({given!a}, NAME=__name__))"
    code = f"if __import__('sys').version_info >= (3,):\n    {run}\n"
    write_whole(folder / "sitecustomize.py", code.encode())
    if not inner_of(task.step):
        return {}
    path = os.pathsep.join(filter(None, (str(folder), env.get("PYTHONPATH"))))
    added = {"PYTHONPATH": path, INNER_VARIABLE: task.folder}
    if _REPLACES_PATH.search(_text_of(task)):
        added["PATH"] = _with_shims(folder, folder / "shims", env.get("PATH", os.defpath))
    return added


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
