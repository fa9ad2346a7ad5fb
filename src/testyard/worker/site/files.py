"""The files that go in and come out: the private copy of the snapshot, and artifacts."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..events import Artifact, Event, Problem
from ..folder import AttemptFolder
from ..job import ImageStep, Job
from ..masking import Mask
from ..names import holds_secret
from . import Unavailable

Stamps = dict[Path, tuple[int, int]]
_STATE = {".testyard", ".git"}


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def lay_out(job: Job, folder: AttemptFolder) -> None:
    if job.snapshot:
        folder.copy.mkdir()
        unpack = ["tar", "-x", "--no-same-owner", "-f", job.snapshot, "-C", str(folder.copy)]
        # The repository differs with each commit, and `COPY . .` would never find its cache.
        is_context = any(isinstance(step, ImageStep) for step in job.steps)
        if subprocess.call([*unpack, *(["--exclude=.git"] if is_context else [])]):
            raise Unavailable(f"cannot unpack {job.snapshot}")
    for one in job.inputs:
        source, target = folder.inputs / one.shard / one.path, Path(job.tree, one.path)
        if not source.is_file() or digest_of(source) != one.digest:
            raise Unavailable(f"the artifact {one.path} of {one.shard} arrived damaged")
        if not (target.is_file() and digest_of(target) == one.digest):
            # In a working tree, another shard may be reading it.
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".{os.urandom(16).hex()}")
            shutil.copy(source, draft)
            draft.replace(target)


def _matches(job: Job, pattern: str) -> list[Path]:
    """A folder stands for its files."""
    found = sorted(Path(job.tree).glob(pattern))
    paths = (path for one in found for path in (sorted(one.rglob("*")) if one.is_dir() else [one]))
    return [p for p in paths if p.is_file() and _STATE.isdisjoint(p.relative_to(job.tree).parts)]


def stamps(job: Job) -> Stamps:
    """To tell afterwards what this attempt wrote from what an older build left."""
    paths = (path for pattern in job.artifacts for path in _matches(job, pattern))
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths}


def collect(job: Job, folder: AttemptFolder, before: Stamps, required: bool) -> Iterator[Event]:
    for pattern in job.artifacts:
        if not _matches(job, pattern):
            yield Problem(
                "failure" if required else "note", f"no file matches the artifact {pattern}"
            )
    mask = Mask.of_job()
    for path, stamp in stamps(job).items():
        if holds_secret(mask, name := os.path.relpath(path, job.tree)):
            yield Problem("failure", f"the name of the artifact {name} holds a secret")
            continue
        folder.artifacts.mkdir(exist_ok=True)
        draft = shutil.copyfile(path, folder.artifacts / "draft")
        digest = digest_of(draft)
        draft.replace(folder.artifacts / digest)
        executable = bool(path.stat().st_mode & 0o100)
        yield Artifact(name, digest, executable, before.get(path) != stamp)
