"""Keeps environments by the digest of what was resolved.

`env-DIGEST/ready` names the finished one, with a stamp of its files. It is written last, so a build
that was killed is begun again. An environment that no longer has its stamp is replaced by one
beside it, since other jobs may still run in it.
"""

from __future__ import annotations

import contextlib
import fcntl
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...folder import write_whole
from .trees import stamp_of
from .uv import Lock, Uv

_KEPT_FOR = 14 * 86400  # since its last use


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """The lock lies beside the folder, which may be removed while another job waits."""
    with open(f"{folder}.lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        folder.mkdir(exist_ok=True)
        yield


def kept_environment(
    store: Path,
    digest: str,
    python: str,
    lock: Lock,
    uv: Uv,
    has_variables: bool,
    note: Callable[[str], None],
) -> str:
    """Returns its interpreter."""
    folder = store / f"env-{digest}"
    with locked(folder):
        ready = folder / "ready"
        number, stamp = ready.read_text().split() if ready.exists() else ("0", "")
        if stamp and stamp == stamp_of(folder / number):
            print(f"Using the kept environment {digest}.", flush=True)
        else:
            if stamp:
                note("something had written into its kept environment, which was built again")
            print(f"Building the environment {digest}.", flush=True)
            number = str(int(number) + 1)
            _build(folder / number, python, lock, uv, has_variables)
            write_whole(ready, f"{number} {stamp_of(folder / number)}".encode())
        folder.touch()
    _remove_unused(store)
    return str(folder / number / "bin" / "python")


def _build(folder: Path, python: str, lock: Lock, uv: Uv, has_variables: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    failure = "its packages cannot be installed"
    uv.run(["venv", "--quiet", "--no-project", f"--python={python}", str(folder)], failure)
    # Otherwise the first tests would pay for the compiling, and seem to have slowed down.
    args = ["--compile-bytecode", "--preview-features=pylock"]
    python = str(folder / "bin" / "python")
    is_joint = any(flag.startswith("--no-build-isolation-package") for flag in uv.asked.building)
    if lock.wheels and (is_joint or has_variables):
        uv.install(python, [*args, f"--requirement={lock.wheels}"], failure)
        # uv would hand out the wheel that it built with another torch, or another CUDA_HOME.
        args.append("--no-cache")
    uv.install(python, [*args, f"--requirement={lock.file}"], failure)


def _remove_unused(store: Path) -> None:
    """Each release of an unpinned package leaves one behind, and `prune` sees only the store."""

    def is_unused(folder: Path) -> bool:
        return folder.is_dir() and time.time() - folder.stat().st_mtime > _KEPT_FOR

    for folder in (*store.glob("env-*"), *store.glob(".projects-*")):
        with contextlib.suppress(OSError):
            if is_unused(folder):
                with locked(folder, wait=False):
                    if is_unused(folder):
                        shutil.rmtree(folder)
