"""Finds the project that the current folder belongs to, its state's folder, and its Python.

Commands begin with a `Project`. It lists its files by `tree`, and gives the engine a run's
provenance. An interpreter's links are never followed, since that would leave its virtual
environment.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from testyard.core.model.errors import UsageError
from testyard.core.model.patterns import matches_path
from testyard.core.model.run import Provenance
from testyard.core.model.stage import CONFIG
from testyard.core.workspace import git
from testyard.core.workspace.tree import (
    TooManyFiles,
    TreeFile,
    digest_of,
    digest_of_sources,
    folder_files,
    stamp_of_all,
    tree_files,
)

_PYTEST_ROOTS = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py")


class Project:
    def __init__(self, start: Path) -> None:
        self.start = start.resolve()
        self.top = git.top_folder(self.start)
        # Test ids are relative to the root, so without a config it is where pytest would put its.
        self.root = self._nearest((CONFIG,)) or self._nearest(_PYTEST_ROOTS) or self.start
        home = os.environ.get("TESTYARD_HOME")
        self.home = Path(home).resolve() if home else (self.top or self.start) / ".testyard"

    def _nearest(self, names: tuple[str, ...]) -> Path | None:
        folders = (self.start, *self.start.parents)
        inside = (folder for folder in folders if folder.is_relative_to(self.top or self.start))
        return next((one for one in inside if any((one / name).exists() for name in names)), None)

    @cached_property
    def repository(self) -> str:
        """The same for each clone, so that a CI that caches the state keeps its history."""
        top = self.top or self.root
        name = (self.top and git.origin_of(top)) or top.name
        return str(Path(name, self.root.relative_to(top)))

    def provenance(self, base: str | None = None, generated: Sequence[str] = ()) -> Provenance:
        """`generated` holds patterns for what builds write, which is no input."""
        files = self.sources(generated)
        if not self.top:
            return Provenance(repository=self.repository, sources=digest_of_sources(files))
        try:
            tree = digest_of(self.with_link_targets(files))
        except TooManyFiles:
            tree = None
        return Provenance(
            repository=self.repository,
            commit=git.commit_of(self.top),
            branch=git.branch_of(self.top),
            base=base,
            edited=bool(git.edits_of(self.top)),
            tree=tree,
            sources=digest_of_sources(files),
        )

    def sources(self, generated: Sequence[str]) -> list[TreeFile]:
        """Outside git, where nothing says what to ignore, only the Python files."""
        return self.files(generated) if self.top else list(folder_files(self.root, ".py"))

    def with_link_targets(self, files: list[TreeFile]) -> Iterator[TreeFile]:
        """Adds a stamp for each link that leads to none of the files."""
        yield from files
        top = self.top or self.root
        for link in (file for file in files if file.is_link):
            target = Path(os.path.realpath(top / link.path))
            inside = f"{os.path.relpath(target, top)}/"
            if target != top and not any(f"{file.path}/".startswith(inside) for file in files):
                yield TreeFile(f"{link.path}/", stamp_of_all(target, (top, self.home)), False)

    def files(self, generated: Sequence[str] = ()) -> list[TreeFile]:
        """Relative to the repository's top, or to the root outside git."""
        top = self.top or self.root
        patterns = [str(self.root.relative_to(top) / pattern) for pattern in generated]
        patterns += [str(self.home.relative_to(top))] if top in self.home.parents else []
        return [
            file
            for file in (tree_files(top) if self.top else folder_files(top))
            if file.tracked or not any(matches_path(pattern, file.path) for pattern in patterns)
        ]

    def target(self, text: str, roots: list[str]) -> str:
        """A path or an id as typed, relative to the project. An id as printed works too."""
        file, separator, rest = text.partition("::")
        for base in (self.start, *(self.root / root for root in (*roots, "."))):
            if file and os.path.exists(base / file):
                return self._relative(base / file) + separator + rest
        raise UsageError(
            f"there is no file or folder {file!r}", "Arguments for pytest go after a lone --."
        )

    def _relative(self, path: Path) -> str:
        """The way into the project may lead through a link. Links within it stay as they are."""
        path = Path(os.path.abspath(path))
        for outer in () if path.is_relative_to(self.root) else (*reversed(path.parents), path):
            if (resolved := outer.resolve()).is_relative_to(self.top or self.root):
                return os.path.relpath(resolved / path.relative_to(outer), self.root)
        return os.path.relpath(path, self.root)

    def create_home(self) -> None:
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            # A home that the user pointed at a folder of their own must not hide its files.
            if not self.root.is_relative_to(self.home) and not (self.home / ".gitignore").exists():
                (self.home / ".gitignore").write_text("*\n")
        except OSError as error:
            fix = "Set TESTYARD_HOME to a folder that you can write to."
            raise UsageError(f"cannot keep state in {self.home}: {error.strerror}", fix) from None


def default_python(*folders: Path) -> str:
    """The active environment's, else that of a `.venv` in one of the folders, else PATH's."""
    virtual, conda = os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")
    if os.environ.get("CONDA_DEFAULT_ENV") == "base":
        conda = None  # active without anyone having chosen it, and first on PATH anyway
    for environment in (virtual, conda, *(folder / ".venv" for folder in folders)):
        if environment and os.access(python := Path(environment, "bin", "python"), os.X_OK):
            return os.path.abspath(python)
    found = shutil.which("python") or shutil.which("python3")
    return os.path.abspath(found) if found else "python3"


def locate_python(name: str, folder: Path) -> str:
    """A path from `folder`, to an interpreter or its environment, or else a name on PATH."""
    path = folder / os.path.expanduser(name)
    if (path / "bin" / "python").exists():
        return os.path.abspath(path / "bin" / "python")
    return os.path.abspath(path) if "/" in name else name


def is_same_python(name: str, path: str, folder: Path) -> bool:
    found = shutil.which(locate_python(name, folder))
    return found is not None and os.path.abspath(found) == path


def require_python(name: str, folder: Path) -> str:
    found = shutil.which(locate_python(name, folder))
    if not found:
        fix = "Give the path of the interpreter that has your tests' packages."
        raise UsageError(f"there is no Python at {name!r}", fix)
    return os.path.abspath(found)
