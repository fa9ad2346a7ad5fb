"""Gives a stage the environment that its `packages` describe. `prepare` calls it on each node.

`requirements` reads the entries, `uv` resolves them, and `kept` holds what they resolve to, which
nothing may change. The tests run in a thin environment of the job's own that lies over that one.
It takes the `projects` of the tested tree, and whatever `setup` or a test installs.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ...events import Loaded, Problem, Resolved
from ...masking import Mask
from ...packages import installed_packages
from ...task import Task, without_secrets
from ..caches import can_hold_code
from ..install import Failed, layer_over
from ..interpreter import add_command, copy_script, find_python, no_python
from ..state import put_on_path
from .kept import kept_environment
from .projects import Projects
from .requirements import read_requirements
from .trees import digest_of
from .uv import Uv


class Environment:
    def __init__(self, task: Task, scratch: Path, env: dict[str, str]) -> None:
        """Builds what is not kept, and makes `env` that of the tests. Raises `Failed`."""
        job, self._task = task.job, task
        assert job.packages
        scratch = Path(os.path.realpath(scratch), "packages")
        scratch.mkdir()
        is_lasting = job.packages.folder and can_hold_code(job.packages.folder)
        store = Path(job.packages.folder) if is_lasting else scratch
        requirements = read_requirements(job.packages.entries, job.tree, env)
        own_cache = None if job.packages.shares_home else store
        uv = Uv(job.packages.uv, requirements, job.tree, own_cache, env)
        base = _interpreter(task, uv, env)
        self._version, interpreter = uv.describe(base)
        with contextlib.ExitStack() as held:
            projects = Projects(task, store, scratch, interpreter, held)
            lock = uv.resolve(base, requirements.text(projects.copy_of), scratch)
            digest = digest_of(interpreter, requirements.flags, lock.identity)
            kept = kept_environment(store, digest, base, lock, uv, self._note)
            self.python = layer_over(kept, scratch / "env", None, env, needs_pip=False)
            projects.install(lock.folders, kept, digest, uv, self.python)
        _add_commands(kept, self.python, uv.path)
        self._digest = digest_of(digest, projects.outside) if projects.outside else digest
        self._sites = [_site_of(self.python), _site_of(kept)]
        self._ours = set(os.listdir(self._sites[0]))
        if projects.used:  # so that an edit during the run is noticed, as that of an import is
            loaded = Loaded(projects.since, projects.used)
            task.events().write(without_secrets(loaded, task, Mask.of_job()))
        env.pop("PYTHONHOME", None)
        env["VIRTUAL_ENV"] = str(scratch / "env")
        put_on_path(self.python, env)

    def report(self, python: str) -> None:
        """Once `setup` and `install` are through, since what they have added counts too."""
        sites = list(dict.fromkeys([_site_of(python), *self._sites]))
        added = [
            _record_of(Path(site, name))
            for site in sites[:-1]
            for name in sorted(os.listdir(site))
            if name.endswith(".dist-info") and (site != self._sites[0] or name not in self._ours)
        ]
        digest = digest_of(self._digest, added) if added else self._digest
        self._task.events().write(Resolved(digest, self._version, installed_packages(sites)))

    def _note(self, message: str) -> None:
        self._task.events().write(Problem("note", message))


def _interpreter(task: Task, uv: Uv, env: dict[str, str]) -> str:
    job = task.job
    if not (version := job.python_version):
        return job.python
    is_named = not job.setup_picks_python
    found = find_python(version, job.python, is_named, env)
    if not (found := found or find_python(version, job.python, False, uv.env)):
        uv.run(["python", "install", "--no-bin", version], f"{no_python(version)}. uv got none")
        found = find_python(version, job.python, False, uv.env)
    if not found:
        raise Failed(no_python(version))
    return found


def _site_of(python: str) -> str:
    return str(next(Path(python).parent.parent.glob("lib/*/site-packages")))


def _record_of(info: Path) -> list[str]:
    """Without the scripts and the origin, which name the job's own folders."""
    with contextlib.suppress(OSError):
        lines = (info / "RECORD").read_text(errors="replace").splitlines()
        own = ("..", "__editable__", f"{info.name}/")
        return [
            info.name,
            *(one for one in lines if not one.startswith(own) and ".pyc," not in one),
        ]
    return [info.name]


def _add_commands(kept: str, python: str, uv: str) -> None:
    """A command that the environment lacks would silently be that of another one on PATH."""
    below, folder = Path(kept).parent, Path(python).parent
    for script in (one for one in below.iterdir() if not os.path.lexists(folder / one.name)):
        if not copy_script(script, folder / script.name, kept, python):
            (folder / script.name).symlink_to(script)
    for data in (one for one in below.parent.iterdir() if one.is_dir()):
        if not os.path.lexists(folder.parent / data.name):
            (folder.parent / data.name).symlink_to(data)
    add_command(folder / "pytest", [python, "-m", "pytest"])
    add_command(folder / "uv", [uv])
    for name in ("pip", "pip3"):
        add_command(folder / name, ["env", f"UV_PYTHON={python}", uv, "pip"])
