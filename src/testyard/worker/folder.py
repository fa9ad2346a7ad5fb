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
        self.copy = path / "tree"  # of the snapshot
        self.inputs = path / "inputs"
        self.artifacts = path / "artifacts"
        self.tmp = path / "tmp"  # what failed tests left in their `tmp_path`
        self._zipapp = path / "worker.zip"  # coverage.py finds no source in a `.pyz`
        self._claim = path / "claim"

    @property
    def worker(self) -> Path:
        """The program that reads this folder's job. In the formats 0001 and 0002 it was no zip."""
        older = self.path / _PACKAGE / "__main__.py"
        return older if not self._zipapp.exists() and older.exists() else self._zipapp

    def create(self, job: bytes) -> None:
        """Safe to repeat: the job is written last, and a folder that has one is left alone."""
        if self.job.exists():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._zipapp.write_bytes(zipapp())
        write_whole(self.job, job)

    def load_job(self) -> Job:
        return load_job(json.loads(self.job.read_bytes()), str(self.path))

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
def zipapp() -> bytes:
    """The worker as one file. Without bytecode in it, every attempt would compile the worker."""
    import compileall
    import io
    import marshal
    import zipfile
    from importlib.machinery import SourceFileLoader
    from importlib.util import MAGIC_NUMBER, cache_from_source

    here, data = Path(__file__).parent, io.BytesIO()
    compileall.compile_dir(here, quiet=2)  # It does nothing where the folder is read-only.
    header = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # an unchecked pyc, by PEP 552
    with zipfile.ZipFile(data, "w") as archive:
        for file in sorted(here.rglob("*.py")):
            if file.name == "__main__.py":
                archive.writestr(file.name, file.read_bytes())
                continue
            folder = Path(_PACKAGE, file.parent.relative_to(here))
            code = SourceFileLoader(file.stem, str(file)).get_code(file.stem)  # from its cache
            compiled = folder / "__pycache__" / os.path.basename(cache_from_source(file))
            archive.writestr(str(folder / file.name), file.read_bytes())
            archive.writestr(str(compiled), header + marshal.dumps(code))
    return data.getvalue()


def write_whole(path: Path, data: bytes) -> None:
    """Readers see all of the data or none of it."""
    draft = path.with_name(f".{path.name}.{os.urandom(16).hex()}")
    draft.write_bytes(data)
    draft.replace(path)
