"""Makes each pytest below a script load our plugin, whatever Python it runs in.

The keeper puts a `sitecustomize` on the script's PYTHONPATH. `PYTEST_PLUGINS` would break a pytest
that cannot import the plugin, and an entry point would be turned off with all the others.
"""

from __future__ import annotations

import os
from pathlib import Path

from ..folder import write_whole
from ..task import INNER_VARIABLE, Task


def variables(task: Task, env: dict[str, str]) -> dict[str, str]:
    import pkgutil  # which is slow, and most jobs have no script

    # Outside the project, which a script may measure or pack. Other nodes see only the attempt.
    home = task.path if task.job.snapshot else Path(task.scratch)
    (folder := home / "site").mkdir(exist_ok=True)
    source = pkgutil.get_data(__name__, "startup.py")
    given = {"__name__": "startup", "FOLDER": str(folder), "WORKER": str(task.attempt.worker)}
    # coverage.py passes over code whose file has such a name.
    code = f"exec(compile({source!r}, '<testyard>', 'exec'), {given!a})\n"
    write_whole(folder / "sitecustomize.py", code.encode())
    path = os.pathsep.join(filter(None, (str(folder), env.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, INNER_VARIABLE: task.folder}
