"""Makes each pytest below a script load our plugin, whatever Python it runs in.

The keeper puts a `sitecustomize` on the script's PYTHONPATH. `PYTEST_PLUGINS` would break a pytest
that cannot import the plugin, and an entry point would be turned off with all the others.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path

from ..folder import write_whole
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


def variables(task: Task, env: dict[str, str]) -> dict[str, str]:
    import pkgutil  # which is slow, and most jobs have no script

    # Outside the project, which a script may measure or pack. Other nodes see only the attempt.
    home = task.path if task.job.snapshot else Path(task.scratch)
    (folder := home / "site").mkdir(exist_ok=True)
    source = pkgutil.get_data(__name__, "startup.py")
    given = {"__name__": "startup", "FOLDER": str(folder), "WORKER": str(task.attempt.worker)}
    # coverage.py passes over code whose file has such a name.
    run = f"exec(compile({source!r}, '<testyard>', 'exec'), {given!a})"
    code = f"if __import__('sys').version_info >= (3,):\n    {run}\n"
    write_whole(folder / "sitecustomize.py", code.encode())
    path = os.pathsep.join(filter(None, (str(folder), env.get("PYTHONPATH"))))
    added = {"PYTHONPATH": path, INNER_VARIABLE: task.folder}
    if _REPLACES_PATH.search(_text_of(task)):
        added["PATH"] = _with_shims(folder, home / "shims", env.get("PATH", os.defpath))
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
