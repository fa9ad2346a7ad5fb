"""Lists the files of a tree, and tells whether their contents have changed.

Files in the repository have git's object ids, and files beyond it have stamps of size and time. The
project and reuse make their digests from both. `WorkingTree` and `Revision` let the checks read a
tree on disk or in a commit alike.
"""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

from msgspec import Struct

from testyard.core.model.errors import UsageError
from testyard.core.workspace.git import Blobs, commit_of, git, git_list, is_litter

_SUBMODULE, _LINK = "160000", "120000"
_MAX_HASHED = 64 << 20  # beyond it, size and time stand for the content
_MODULE = re.compile(r"\.(py|so(\.\d+)*)$|(^|/)\.?pytest\.(ini|toml)$")
TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")
NOT_COLLECTED = re.compile(r"\..*|.*\.egg|__pycache__|build|dist|node_modules|venv")  # by pytest
_FOLDERS_SEARCHED = 1000  # of each that is ignored, which may hold a data set
MAX_FILES = 100_000  # in a folder that is stamped
_CACHES = re.compile(r"__pycache__|\.(git|hypothesis|testyard|\w+_cache)")
_MAX_BYTES = 8 << 20  # of a file that a view reads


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
    return f"{mode} {_blob_id(content)}"


def _blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()


def digest_of(files: Iterable[TreeFile]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files, key=lambda file: file.path):
        digest.update(os.fsencode(f"{file.path}\0{file.identity}\0"))
    return digest.hexdigest()


def digest_of_sources(files: Iterable[TreeFile]) -> str:
    """Without the untracked files that tests may write."""
    return digest_of(file for file in files if file.tracked or file.path.endswith(".py"))


def ignored_modules(folder: Path) -> list[tuple[str, int, int]]:
    """Path, size and time. In a folder that is ignored whole, only what pytest would collect."""
    options = ("--others", "--ignored", "--exclude-standard", "--directory")
    ignored = git_list(folder, "ls-files", *options)
    modules = [path for path in ignored if _MODULE.search(path)]
    for one in (folder / path for path in ignored if path.endswith("/")):
        modules += sorted(os.path.relpath(path, folder) for path in _test_files(one))
    found = [(path, (folder / path).stat()) for path in modules if (folder / path).exists()]
    return [(path, status.st_size, status.st_mtime_ns) for path, status in found]


def _test_files(top: Path) -> Iterator[str]:
    for folder, folders, files in islice(os.walk(top), _FOLDERS_SEARCHED):
        folders.sort()
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        if is_environment or NOT_COLLECTED.fullmatch(os.path.basename(folder)):
            folders.clear()
        else:
            yield from (os.path.join(folder, name) for name in files if TEST_FILE.search(name))


class TooManyFiles(Exception):
    pass


def stamp_of(path: str) -> str:
    """Empty if there is no such file. Any other stamp ends in the time of the last write."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def stamp_of_all(top: Path, leave_out: Iterable[Path | None] = ()) -> str:
    """Of a file, or of a folder's files. Follows links, but enters no cache or environment."""
    digest, count, latest = hashlib.sha256(os.fsencode(top)), 0, 0
    seen = {str(path) for path in (top, *leave_out)}
    if not top.is_dir():
        digest.update(stamp_of(str(top)).encode())
    for folder, folders, files in os.walk(top, followlinks=True):
        if (count := count + len(files) + len(folders)) > MAX_FILES:
            raise TooManyFiles
        for path in sorted(os.path.join(folder, name) for name in files):
            stamp = stamp_of(path)
            digest.update(os.fsencode(f"{path}\0{stamp}\0"))
            latest = max(latest, int(stamp.rpartition(" ")[2] or 0))
        real = {os.path.realpath(os.path.join(folder, name)): name for name in sorted(folders)}
        folders[:] = [real[path] for path in real if path not in seen and _matters(path)]
        seen.update(real)
    return f"{digest.hexdigest()} {latest}"


def _matters(folder: str) -> bool:
    is_cache = _CACHES.fullmatch(os.path.basename(folder))
    return not is_cache and not os.path.exists(os.path.join(folder, "pyvenv.cfg"))


class WorkingTree:
    """A read-only view of a project's files as they lie on disk."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(name for name, mode in self._modes.items() if stat.S_ISREG(mode))

    @cached_property
    def closed(self) -> frozenset[str]:
        return frozenset(self._modes.keys() - self.paths)

    @cached_property
    def _modes(self) -> dict[str, int]:
        listed = git(self._root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        modes = {}
        for name in filter(None, listed.split("\0") if listed else self._walk()):
            with suppress(OSError):  # deleted, though git still lists it
                modes[name.rstrip("/")] = os.lstat(f"{self._root}/{name}").st_mode
        return modes

    def _walk(self) -> list[str]:
        paths: list[str] = []
        for folder, folders, files in os.walk(self._root):
            if "pyvenv.cfg" in files or "conda-meta" in folders:
                folders.clear()
                continue
            folders[:] = set(folders) - {".git", ".testyard", "node_modules"}
            links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
            paths += (f"{folder}/{name}" for name in (*files, *links))
            paths += [] if files or folders else [folder]  # as an archive leaves a submodule
        return [os.path.relpath(path, self._root) for path in paths]

    def read(self, path: str) -> bytes | None:
        file = (self._root / path).resolve()
        try:
            is_readable = file.is_relative_to(self._root) and file.stat().st_size <= _MAX_BYTES
            return file.read_bytes() if is_readable else None
        except OSError:
            return None

    def digest(self, path: str) -> str:
        return _blob_id(self.read(path) or b"")


class Revision:
    """The files of a commit, with no checkout. `folder` may be a bare repository.

    In a folder of a working tree, it holds what is below that folder. Use it in a `with`.
    """

    def __init__(self, folder: Path, revision: str) -> None:
        if not (commit := commit_of(folder, revision)):
            fix = "Check the name, or fetch it first."
            raise UsageError(f"{revision!r} is no commit here", fix)
        self.commit = commit
        self._reader = Blobs(folder)
        self._blobs: dict[str, str] = {}
        closed = set()
        for row in git_list(folder, "ls-tree", "-r", commit):
            about, _, path = row.partition("\t")
            mode, _, blob = about.split()
            if mode in (_SUBMODULE, _LINK):
                closed.add(path)
            else:
                self._blobs[path] = blob
        self.paths = frozenset(self._blobs)
        self.closed = frozenset(closed)

    def __enter__(self) -> Self:
        self._reader.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.__exit__()

    def read(self, path: str) -> bytes | None:
        return self._reader.read(self._blobs[path], _MAX_BYTES)

    def digest(self, path: str) -> str:
        return self._blobs[path]
