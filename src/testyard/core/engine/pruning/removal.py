"""Measures and removes files and image tags, without following links."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Mapping
from pathlib import Path

from testyard.core.executors.base import Account
from testyard.worker.site import Unavailable
from testyard.worker.site.container import find_runtime
from testyard.worker.site.image import tag_of

_PATIENCE = 600


def size_of(path: Path) -> int:
    """Of the blocks that it takes. What cannot be read counts as empty."""
    inside = (
        os.path.join(folder, name)
        for folder, folders, files in (() if path.is_symlink() else os.walk(path))
        for name in (*folders, *files)
    )
    size = 0
    for one in (str(path), *inside):
        with contextlib.suppress(OSError):
            size += os.lstat(one).st_blocks * 512
    return size


class Remover:
    def __init__(self, account: Account, env: Mapping[str, str]) -> None:
        """The jobs' account and environment, since their files and images are theirs."""
        self._account = account
        self._env = env
        self.problems: list[str] = []

    def remove(self, path: Path) -> bool:
        try:
            if path.is_dir() and not path.is_symlink():
                self._remove_folder(path)
            else:
                path.unlink(missing_ok=True)
        except (OSError, RecursionError) as error:
            self.problems.append(f"cannot remove {path}: {error}")
            return False
        return True

    def _remove_folder(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        if path.exists():
            if self._account.prefix:
                self._call("rm", "-rf", "--", str(path))
            _make_writable(path)
        if path.exists():
            shutil.rmtree(path)

    def find_tag(self, runtime: str | None, image: str) -> tuple[str, str] | None:
        """The runtime's command and testyard's tag, if the image still has it."""
        try:
            command, tag = find_runtime(runtime), tag_of(image)
        except Unavailable:
            return None
        return None if self._call(command, "image", "inspect", tag) else (command, tag)

    def remove_tag(self, command: str, tag: str) -> bool:
        """Not by force, so an image that a container uses, or that has another name, stays."""
        if problem := self._call(command, "rmi", tag):
            self.problems.append(f"cannot remove {tag}: {problem}")
        return not problem

    def _call(self, *command: str) -> str | None:
        """What went wrong, if anything did."""
        try:
            done = subprocess.run(
                [*self._account.prefix, *command],
                env=self._env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        said = done.stderr.decode(errors="replace").strip()[-300:]
        return said or f"status {done.returncode}" if done.returncode else None


def _make_writable(top: Path) -> None:
    """Some tools leave folders read-only, such as Go's cache of modules."""
    for folder, folders, _ in os.walk(top):
        for path in (Path(folder, name) for name in folders):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
