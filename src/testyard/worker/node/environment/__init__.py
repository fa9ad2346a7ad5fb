"""Gives a stage the environment that its `packages` describe. `prepare` calls it on each node.

`requirements` reads the entries, `uv` resolves them, and `kept` holds what they resolve to, which
nothing may change. The tests run in a thin environment of the job's own that lies over that one.
It takes the `projects` of the tested tree, and whatever `setup` or a test installs.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from pathlib import Path

from ...events import Loaded, Problem, Resolved
from ...masking import Mask
from ...packages import installed_packages
from ...task import Task, without_secrets
from ..caches import can_hold_code
from ..install import Failed, layer_over
from ..interpreter import add_command, copy_script, find_python, no_python, steer_uv
from ..state import is_virtual, put_on_path
from . import installer
from .kept import kept_environment
from .projects import Projects, build_variables
from .requirements import read_requirements
from .trees import digest_of
from .uv import Uv

_PIP = """\
import os, sys, _testyard_uv
if __name__ != "__main__":
    raise ModuleNotFoundError("No module named 'pip'", name="pip")
os.environ["UV_PYTHON"] = sys.executable
args = sys.argv[1:]
_testyard_uv.main(*_testyard_uv.PLACES, args if args in (["-V"], ["--version"]) else ["pip", *args])
"""
_UV = """
PLACES = {!a}
if __name__ == "__main__":
    main(*PLACES, sys.argv[1:])
"""


class Environment:
    def __init__(self, task: Task, scratch: Path, env: dict[str, str]) -> None:
        """Builds what is not kept, and makes `env` that of the tests. Raises `Failed`."""
        job, self._task = task.job, task
        assert job.packages
        scratch = Path(os.path.realpath(scratch), "packages")
        scratch.mkdir()
        is_lasting = job.packages.folder and can_hold_code(job.packages.folder)
        store = Path(job.packages.folder) if is_lasting else scratch
        if "PYTHONPATH" not in job.env:  # The shell's would come before the packages.
            env.pop("PYTHONPATH", None)
        requirements = read_requirements(job.packages.entries, job.tree, env)
        own_cache = None if job.packages.shares_home else store
        uv = Uv(job.packages.uv, requirements, job.tree, own_cache, env)
        base = _interpreter(task, uv, env)
        self._version, interpreter = uv.describe(base)
        with contextlib.ExitStack() as held:
            projects = Projects(task, store, scratch, interpreter, held)
            lock = uv.resolve(
                base, self._version.rstrip("+"), requirements.text(projects.copy_of), scratch
            )
            variables = build_variables(job) if lock.wheels else {}
            digest = digest_of(interpreter, requirements.flags, lock.identity, variables)
            kept = kept_environment(store, digest, base, lock, uv, bool(variables), self._note)
            uv.hold_to_requirements(kept, lock, scratch)
            self.python = layer_over(kept, scratch / "env", None, env, needs_pip=False)
            projects.install(lock.folders, kept, digest, uv, self.python)
        _add_commands(kept, self.python)
        self._digest = digest_of(digest, projects.outside) if projects.outside else digest
        self._sites = [_site_of(self.python), _site_of(kept)]
        self._ours = set(os.listdir(self._sites[0]))
        _add_installers(kept, self.python, uv.path, job.setup)
        if projects.used:  # so that an edit during the run is noticed, as that of an import is
            loaded = Loaded(projects.since, projects.used)
            task.events().write(without_secrets(loaded, task, Mask.of_job()))
        _activate(self.python, env)
        steer_uv(task, job.python_version or self._version.rpartition(".")[0], scratch, env)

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
        seen = sites if installer.is_folded(Path(self._sites[0])) else sites[:-1]
        self._task.events().write(Resolved(digest, self._version, installed_packages(seen)))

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


def _add_commands(kept: str, python: str) -> None:
    """A command that the environment lacks would silently be that of another one on PATH."""
    below, folder = Path(kept).parent, Path(python).parent
    for script in (one for one in below.iterdir() if not os.path.lexists(folder / one.name)):
        if not copy_script(script, folder / script.name, kept, python):
            (folder / script.name).symlink_to(script)
    for data in (one for one in below.parent.iterdir() if one.is_dir()):
        if not os.path.lexists(folder.parent / data.name):
            (folder.parent / data.name).symlink_to(data)
    add_command(folder / "pytest", [python, "-m", "pytest"])


def _add_installers(kept: str, python: str, uv: str, setup: str | None) -> None:
    folder, site = Path(python).parent, Path(_site_of(python))
    below, thin = Path(kept).parent.parent, folder.parent
    has_pip, has_uv = ((below / "bin" / name).exists() for name in ("pip", "uv"))
    if has_pip or has_uv or re.search(r"\buv\b", setup or ""):  # which may not be our commands
        installer.unfold(below, thin)
    places = _UV.format((str(below), str(thin), uv))
    (site / "_testyard_uv.py").write_text(inspect.getsource(installer) + places)
    add_command(folder / "uv", [python, "-I", "-m", "_testyard_uv"])
    if not has_pip:
        (site / "pip.py").write_text(_PIP)
    for name in ("pip", "pip3"):
        add_command(folder / name, [python, "-I", "-m", "pip"])


def _activate(python: str, env: dict[str, str]) -> None:
    """Another environment's `coverage` or `torchrun` would test that one's packages."""
    path = env.get("PATH", os.defpath).split(os.pathsep)
    env["PATH"] = os.pathsep.join(one for one in path if not is_virtual(one))
    put_on_path(python, env)
    for name in ("PYTHONHOME", "UV_SYSTEM_PYTHON"):
        env.pop(name, None)
    # Otherwise `uv run` makes an environment of its own from `uv.lock`.
    env.update(VIRTUAL_ENV=str(Path(python).parent.parent), UV_NO_PROJECT="1")
