"""An attempt's folder, and the files that go into it and come out.

The engine creates it with the job and the worker's zipapp. The supervisor claims it, unpacks the
snapshot and the earlier stages' artifacts, and leaves this stage's artifacts there.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from .ctest.layout import LAYOUT, layout_of, restore
from .events import Artifact, Event, Problem
from .job import ImageStep, Job, Unavailable, load_job
from .masking import Mask, holds_secret

MARKER_VARIABLE = "TESTYARD_ATTEMPT"  # set for all that an attempt starts
# A remote job is told what the pool calls its node, and the command that leads a user there.
NODE_VARIABLE, LOGIN_VARIABLE = "TESTYARD_NODE", "TESTYARD_LOGIN"
IMAGE_VARIABLE = "TESTYARD_IMAGE_ID"  # of a pod's image
# Git sets these for its hooks. They would lead any git command to the user's repository.
REPOSITORY_VARIABLES = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_SHALLOW_FILE"),
)
_PACKAGE = "testyard_worker"
Stamps = dict[Path, tuple[int, int]]
_STATE = {".testyard", ".git"}


class AttemptFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job.json"
        self.events = path / "events.jsonl"
        self.cancel = path / "cancel"
        self.heartbeat = path / "heartbeat"
        self.supervisor_log = path / "supervisor.log"
        self.copy = path / "tree"  # of the snapshot
        self.inputs = path / "inputs"
        self.artifacts = path / "artifacts"
        self.tmp = path / "tmp"  # what failed tests left in their `tmp_path`
        self.coverage = path / "coverage"
        self.junit = path / "junit"
        self.skew = path / ".skew"  # in a mirror: the seconds by which the far clock is ahead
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


def repository_top(folder: Path) -> Path:
    """Outside git, the folder itself."""
    return next((one for one in (folder, *folder.parents) if (one / ".git").exists()), folder)


def write_whole(path: Path, data: bytes, mode: int | None = None) -> None:
    """Readers see all of the data or none of it."""
    draft = path.with_name(f".{path.name}.{os.urandom(16).hex()}")
    draft.write_bytes(data)
    if mode:
        draft.chmod(mode)
    draft.replace(path)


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


def lay_out_tree(job: Job, folder: AttemptFolder) -> None:
    if job.snapshot:
        folder.copy.mkdir()
        unpack = ["tar", "-x", "--no-same-owner", "-f", job.snapshot, "-C", str(folder.copy)]
        # The repository differs with each commit, and `COPY . .` would never find its cache.
        is_context = any(isinstance(step, ImageStep) for step in job.steps)
        if subprocess.call([*unpack, *(["--exclude=.git"] if is_context else [])]):
            raise Unavailable(f"cannot unpack {job.snapshot}")
        if job.is_far:
            _set_back_from_future(folder.copy)
    layouts = {}
    for one in job.inputs:
        source, target = folder.inputs / one.shard / one.path, Path(job.tree, one.path)
        if not source.is_file() or file_digest(source) != one.digest:
            raise Unavailable(f"the artifact {one.path} of {one.shard} arrived damaged")
        if target.name == LAYOUT:
            layouts[target.parent] = source
        elif not (target.is_file() and file_digest(target) == one.digest):
            # In a working tree, another shard may be reading it.
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".{os.urandom(16).hex()}")
            shutil.copy(source, draft)
            draft.replace(target)
    for build, layout in layouts.items():
        restore(build, layout.read_bytes())


def _set_back_from_future(copy: Path) -> None:
    """Where this clock is behind the engine's, make and Ninja would never be done."""
    now, newest = time.time(), copy / ".git"  # which was made with the snapshot
    if newest.exists() and newest.stat().st_mtime > now:
        for path in (one for one in copy.rglob("*") if one.lstat().st_mtime > now):
            os.utime(path, (now, now), follow_symlinks=False)


def artifact_stamps(job: Job) -> Stamps:
    """To tell afterwards what this attempt wrote from what an older build left."""
    paths = (path for pattern in job.artifacts for path in _matches(job, pattern))
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths}


def collect_artifacts(
    job: Job, folder: AttemptFolder, before: Stamps, required: bool
) -> Iterator[Event]:
    for pattern in job.artifacts:
        if not _matches(job, pattern):
            message = f"no file matches the artifact {pattern}"
            yield Problem("failure" if required else "note", message)
    mask = Mask.of_job()
    stamps = artifact_stamps(job)
    layouts = {one.parent / LAYOUT: one.parent for one in stamps if _is_top_of_ctest(one, stamps)}
    for path in {**stamps, **layouts}:
        if holds_secret(mask, name := os.path.relpath(path, job.tree)):
            yield Problem("failure", f"the name of the artifact {name} holds a secret")
            continue
        folder.artifacts.mkdir(exist_ok=True)
        draft = folder.artifacts / "draft"
        if path in layouts:
            draft.write_bytes(layout_of(layouts[path]))
        else:
            shutil.copyfile(path, draft)
        digest = file_digest(draft)
        draft.replace(folder.artifacts / digest)
        executable = path in stamps and bool(path.stat().st_mode & 0o100)
        yield Artifact(name, digest, executable, before.get(path) != stamps.get(path))


def _is_top_of_ctest(path: Path, files: Stamps) -> bool:
    return path.name == "CMakeCache.txt" and path.with_name("CTestTestfile.cmake") in files


def _matches(job: Job, pattern: str) -> list[Path]:
    """A folder stands for its files."""
    found = sorted(Path(job.tree).glob(pattern))
    paths = (path for one in found for path in (sorted(one.rglob("*")) if one.is_dir() else [one]))
    return [p for p in paths if p.is_file() and _STATE.isdisjoint(p.relative_to(job.tree).parts)]


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def empty(folder: Path) -> None:
    """The folder itself stays, since other nodes may remember it."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
