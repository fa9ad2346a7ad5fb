"""Reads many files from git through one process."""

import subprocess
from pathlib import Path
from typing import Self

from testyard.core.workspace import git

_CHUNK = 1 << 20


class Blobs:
    """Use it in a `with`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        self._git = subprocess.Popen(
            ["git", "cat-file", "--batch"],
            cwd=self._folder,
            env=git.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._git.communicate()

    def read(self, object_id: str, most: int | None = None) -> bytes | None:
        """None if git lacks it, as a partial clone may, or if it has more than `most` bytes."""
        requests, answers = self._git.stdin, self._git.stdout
        assert requests and answers
        requests.write(f"{object_id}\n".encode())
        requests.flush()
        header = answers.readline().split()
        if len(header) != 3:
            return None
        size = int(header[2])
        if most is None or size <= most:
            return answers.read(size + 1)[:-1]
        for left in range(size + 1, 0, -_CHUNK):  # the next answer comes after it
            answers.read(min(left, _CHUNK))
        return None
