"""Lists, digests and copies the files from which a project is built."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...folder import REPOSITORY_VARIABLES, file_digest

Listing = dict[str, str]  # by relative path: the content's digest, then what else counts of it


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def git(top: Path, *args: str) -> str | None:
    """None unless `top` is the top of a repository that git can read here."""
    if not (top / ".git").exists():
        return None
    env = {name: to for name, to in os.environ.items() if name not in REPOSITORY_VARIABLES}
    try:
        done = subprocess.run(["git", *args], cwd=top, env=env, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout)


def all_files(top: Path, skips_tools: bool = False) -> Iterator[str]:
    """With links, but without what git, Python and setuptools keep for themselves."""
    for folder, folders, files in os.walk(top):
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        folders[:] = (
            name
            for name in folders
            if name not in (".git", "__pycache__") and not name.endswith(".egg-info")
            if not (skips_tools and _is_a_tools(Path(folder, name)))
        )
        inside = os.path.relpath(folder, top)
        yield from (os.path.normpath(f"{inside}/{n}") for n in (*files, *links) if n != ".git")


def sources(top: Path) -> Iterator[str]:
    """What git does not ignore, so that nothing of an earlier build gets into this one."""
    listed = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listed is None:
        yield from all_files(top, skips_tools=True)
    for name in filter(None, (listed or "").split("\0")):
        if (top / name).is_dir() and not (top / name).is_symlink():  # a submodule
            yield from (os.path.join(name, inner) for inner in sources(top / name))
        elif "__pycache__/" not in name and ".egg-info/" not in name:
            yield name


def listing_of(top: Path, names: Iterable[str]) -> Listing:
    listing = {}
    for name, path in ((name, top / name) for name in names):
        with contextlib.suppress(OSError):  # It is deleted, or was another stage's for a moment.
            if path.is_symlink():
                target = _target(top, path)
                listing[name] = f"{target} {stamp_of(Path(target)) if target[0] == '/' else ''}"
            elif path.is_file():
                listing[name] = f"{file_digest(path)} {path.stat().st_mode & 0o100}"
    return listing


def copy_files(top: Path, names: Iterable[str], to: Path) -> None:
    shutil.rmtree(to, ignore_errors=True)
    to.mkdir(parents=True)
    for name in names:
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if (top / name).is_symlink():
                (to / name).symlink_to(_target(top, top / name))
            else:
                shutil.copy(top / name, to / name)


def stamp_of(top: Path) -> str:
    """It changes when a file is written, added or removed, and reads none of them."""
    found = []
    for path in [top] if top.is_file() else (top / name for name in sorted(all_files(top))):
        with contextlib.suppress(OSError):
            status = path.lstat()
            found.append((str(path), status.st_size, status.st_mtime_ns, status.st_mode))
    return digest_of(found)


def _target(top: Path, link: Path) -> str:
    """Relative if it lies in the tree, so that it leads into the copy, and otherwise absolute."""
    target = Path(os.path.realpath(link))
    return os.path.relpath(target, link.parent) if target.is_relative_to(top) else str(target)


def _is_a_tools(folder: Path) -> bool:
    """An environment, a cache, testyard's state, or what setuptools has built."""
    with contextlib.suppress(OSError):
        if (folder / ".gitignore").read_bytes().strip() == b"*":
            return True
    marks = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
    is_built = folder.name == "build" and any(folder.glob("bdist.*"))
    return is_built or any((folder / mark).exists() for mark in marks)
