"""The working tree as a list of files with digests, submodules included."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from testyard.core.workspace.git import git_list, is_litter

_SUBMODULE, _LINK = "160000", "120000"
_MAX_HASHED = 64 << 20  # beyond it, size and time stand for the content
_MODULE = re.compile(r"\.(py|so(\.\d+)*)$|(^|/)\.?pytest\.(ini|toml)$")
TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")
_NOT_COLLECTED = re.compile(r"\..*|.*\.egg|__pycache__|build|dist|node_modules|venv")  # by pytest
_FOLDERS_SEARCHED = 1000  # of each that is ignored, which may hold a data set


class TreeFile(Struct, frozen=True):
    path: str
    identity: str  # git's mode and object id, so that committing a change keeps the digest
    tracked: bool
    is_submodule: bool = False

    @property
    def is_link(self) -> bool:
        return self.identity.startswith(f"{_LINK} ")


def tree_files(top: Path, prefix: str = "") -> Iterator[TreeFile]:
    """Tracked files, and untracked ones that are neither ignored nor in a virtual environment."""
    folder = top / prefix
    modified = set(git_list(folder, "ls-files", "--modified"))
    staged = {}
    for line in git_list(folder, "ls-files", "--stage", "-v"):
        fields, _, path = line.partition("\t")
        tag, *staged[path] = fields.split()
        # Git does not look at a file that is marked assume-unchanged or skip-worktree.
        if tag.islower() or (tag == "S" and os.path.lexists(folder / path)):
            modified.add(path)
    for path, (mode, object_id, _) in staged.items():
        if mode == _SUBMODULE:
            yield TreeFile(prefix + path, object_id, tracked=True, is_submodule=True)
            if (folder / path / ".git").exists():
                yield from tree_files(top, f"{prefix}{path}/")
        elif identity := _identity(folder / path) if path in modified else f"{mode} {object_id}":
            yield TreeFile(prefix + path, identity, tracked=True)
    others = git_list(folder, "ls-files", "--others", "--exclude-standard")
    environments = tuple(p.removesuffix("pyvenv.cfg") for p in others if p.endswith("/pyvenv.cfg"))
    for path in others:
        if is_litter(path) or path.startswith(environments):
            continue
        if path.endswith("/"):  # another repository
            yield from tree_files(top, prefix + path)
        elif identity := _identity(folder / path):
            yield TreeFile(prefix + path, identity, tracked=False)


def ignored_modules(folder: Path) -> list[tuple[str, int, int]]:
    """Path, size and time. In a folder that is ignored whole, only what pytest would collect."""
    ignored = git_list(
        folder, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    modules = [path for path in ignored if _MODULE.search(path)]
    for one in (folder / path for path in ignored if path.endswith("/")):
        modules += sorted(os.path.relpath(path, folder) for path in _test_files(one))
    found = [(path, (folder / path).stat()) for path in modules if (folder / path).exists()]
    return [(path, status.st_size, status.st_mtime_ns) for path, status in found]


def _test_files(top: Path) -> Iterator[str]:
    for folder, folders, files in islice(os.walk(top), _FOLDERS_SEARCHED):
        folders.sort()
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        if is_environment or _NOT_COLLECTED.fullmatch(os.path.basename(folder)):
            folders.clear()
        else:
            yield from (os.path.join(folder, name) for name in files if TEST_FILE.search(name))


def folder_files(top: Path, suffix: str = "") -> Iterator[TreeFile]:
    """Outside git, where nothing says what to ignore."""
    for folder, folders, files in os.walk(top):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        folders[:] = [
            name
            for name in folders
            if name != ".git" and not is_litter(f"{name}/")
            if not Path(folder, name, "pyvenv.cfg").exists()
        ]
        for path in (Path(folder, name) for name in (*files, *links) if name.endswith(suffix)):
            if identity := _identity(path):
                yield TreeFile(str(path.relative_to(top)), identity, tracked=False)


def _identity(path: Path) -> str | None:
    try:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            mode, content = _LINK, os.fsencode(path.readlink())
        elif not stat.S_ISREG(status.st_mode):
            return None
        elif status.st_size > _MAX_HASHED or not os.access(path, os.R_OK):
            return f"{status.st_size} {status.st_mtime_ns}"
        else:
            mode = "100755" if status.st_mode & stat.S_IXUSR else "100644"
            content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False)
    return f"{mode} {blob.hexdigest()}"


def digest_of_sources(files: Iterable[TreeFile]) -> str:
    """Without the untracked files that tests may write."""
    return digest_of(file for file in files if file.tracked or file.path.endswith(".py"))


def digest_of(files: Iterable[TreeFile]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files, key=lambda file: file.path):
        digest.update(os.fsencode(f"{file.path}\0{file.identity}\0"))
    return digest.hexdigest()
