"""Stands for `pip` and `uv` in a job's thin environment, into which it is copied.

uv sees only the thin environment's own folder. It would install the latest torch over the cell's,
for any package that needs one. So before it looks, the kept environment is unfolded into links.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys
from pathlib import Path


def unfold(kept: Path, thin: Path) -> None:
    """Each file gets a link of its own, so that uninstalling leaves the kept one as it is."""
    (site,) = thin.glob("lib/*/site-packages")
    with open(thin / "pyvenv.cfg", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_folded(site):
            return
        for folder in (one for one in kept.iterdir() if one.is_dir() and one.name != "bin"):
            if not folder.is_symlink():  # as lib64 is
                _link_files(folder, thin / folder.name)
        # uv leaves these when it replaces a module, and Python tells them only by size and second.
        shutil.rmtree(site / "__pycache__", ignore_errors=True)
        (site / "zzzz_testyard.pth").unlink()


def is_folded(site: Path) -> bool:
    return (site / "zzzz_testyard.pth").exists()


def _link_files(folder: Path, to: Path) -> None:
    if to.is_symlink():
        to.unlink()
    to.mkdir(exist_ok=True)
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            _link_files(Path(entry.path), to / entry.name)
        else:
            with contextlib.suppress(FileExistsError):
                (to / entry.name).symlink_to(entry.path)


def main(kept: str, thin: str, uv: str, args: list[str]) -> None:
    env = dict(os.environ)
    if "pip" in args or any(one == "-w" or one.startswith("--with") for one in args):
        unfold(Path(kept), Path(thin))
        if env.get("VIRTUAL_ENV") == sys.prefix:
            env["VIRTUAL_ENV"] = thin  # `install` may have laid another one over it
    os.execve(uv, [uv, *args], env)
