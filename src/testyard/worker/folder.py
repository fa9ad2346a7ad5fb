"""The files of an attempt."""

from __future__ import annotations

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from .job import Job, load_job

MARKER_VARIABLE = "TESTYARD_ATTEMPT"  # set for all that an attempt starts
# Git sets these for its hooks. They would lead any git command to the user's repository.
REPOSITORY_VARIABLES = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_SHALLOW_FILE"),
)
_PACKAGE = "testyard_worker"


class AttemptFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job.json"
        self.events = path / "events.jsonl"
        self.cancel = path / "cancel"
        self.supervisor_log = path / "supervisor.log"
        self.worker = path / _PACKAGE / "__main__.py"
        self.copy = path / "tree"  # of the snapshot
        self.inputs = path / "inputs"
        self.artifacts = path / "artifacts"
        self.tmp = path / "tmp"  # what failed tests left in their `tmp_path`
        self._claim = path / "claim"

    def create(self, job: bytes) -> None:
        """Safe to repeat: the job is written last, and a folder that has one is left alone."""
        if self.job.exists():
            return
        files, package = _worker_files(), self.path / _PACKAGE
        for folder in sorted({os.path.dirname(name) for name in files}):
            (package / folder).mkdir(parents=True, exist_ok=True)
        for name, (content, modified) in files.items():
            with open(f"{package}/{name}", "wb") as copy:
                copy.write(content)
            os.utime(copy.name, ns=(modified, modified))  # which keeps the bytecode valid
        write_whole(self.job, job)

    def load_job(self) -> Job:
        return load_job(json.loads(self.job.read_bytes()))

    def claim(self, **claimant: Any) -> bool:
        """True for exactly one caller. A hard link is atomic on NFS too."""
        draft = self.path / f"claim.{os.urandom(16).hex()}"
        draft.write_text(json.dumps(claimant))
        try:
            os.link(draft, self._claim)
        except FileExistsError:
            return draft.stat().st_nlink == 2  # NFS may answer so to its own repeated request
        finally:
            draft.unlink()
        return True

    def claimant(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._claim.read_text()))
        except FileNotFoundError:
            return None

    def logs(self) -> list[Path]:
        """The tests' output: one file, or one for each rank in order."""
        return sorted(self.path.glob("output*.log"), key=lambda log: (len(log.name), log.name))


@cache
def _worker_files() -> dict[str, tuple[bytes, int]]:
    """Each file's content and time. Without bytecode, every attempt would compile the worker."""
    import compileall

    here = Path(__file__).parent
    compileall.compile_dir(here, quiet=2)  # does nothing where the folder is read-only
    return {
        str(file.relative_to(here)): (file.read_bytes(), file.stat().st_mtime_ns)
        for file in (*here.rglob("*.py"), *here.rglob("*.pyc"))
    }


def write_whole(path: Path, data: bytes) -> None:
    """Readers see all of the data or none of it."""
    draft = path.with_name(f".{path.name}.{os.urandom(16).hex()}")
    draft.write_bytes(data)
    draft.replace(path)
