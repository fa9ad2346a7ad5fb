"""Keeps artifacts in the state's folder, by the digest of their content.

The engine takes them in from a job that has ended, and copies them to the jobs that need them. The
dashboard serves them, and pruning removes them.
"""

import contextlib
import hashlib
import os
import shutil
import uuid
from pathlib import Path

from testyard.worker.events import open_plain_file


class Artifacts:
    def __init__(self, home: Path) -> None:
        self._folder = home / "artifacts"

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def has(self, digest: str) -> bool:
        """Notes the time too, from which `prune` sees that a run is about to use it."""
        with contextlib.suppress(OSError):
            os.utime(self.path(digest))
        return self.path(digest).exists()

    def size(self, digest: str) -> int | None:
        return self.path(digest).stat().st_size if self.path(digest).exists() else None

    def take(self, source: Path, digest: str) -> bool:
        """Move a job's file in. False if it is not what the job said. Safe to repeat."""
        if not self.has(digest):
            self._folder.mkdir(exist_ok=True)
            draft = self._folder / f".{uuid.uuid4().hex}"
            try:
                with open(open_plain_file(source), "rb") as file, draft.open("wb+") as copy:
                    shutil.copyfileobj(file, copy)
                    copy.seek(0)
                    if hashlib.file_digest(copy, "sha256").hexdigest() != digest:
                        return False
                draft.replace(self.path(digest))
            except OSError:
                return False
            finally:
                draft.unlink(missing_ok=True)
        if not source.parent.is_symlink():
            source.unlink(missing_ok=True)
        return True

    def copy(self, digest: str, executable: bool, target: Path) -> None:
        """A copy, since a job could change the store through a link."""
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.path(digest), target)
        if executable:
            os.chmod(target, 0o755)
