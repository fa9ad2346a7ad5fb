"""Finds the project that the current folder belongs to, and its state."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from testyard.model.errors import UsageError
from testyard.model.patterns import matches_path
from testyard.model.run import Provenance
from testyard.model.stage import CONFIG
from testyard.workspace import git
from testyard.workspace.tree import TreeFile, digest_of, folder_files, tree_files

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
        if not self.top:
            sources = digest_of(folder_files(self.root, ".py"))
            return Provenance(repository=self.repository, sources=sources)
        files = self.files(generated)
        return Provenance(
            repository=self.repository,
            commit=git.commit_of(self.top),
            branch=git.branch_of(self.top),
            base=base,
            edited=bool(git.edits_of(self.top)),
            tree=digest_of(files),
            sources=digest_of(file for file in files if file.tracked or file.path.endswith(".py")),
        )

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
                return os.path.relpath(base / file, self.root) + separator + rest
        raise UsageError(
            f"there is no file or folder {file!r}", "Arguments for pytest go after a lone --."
        )

    def create_home(self) -> None:
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            # A home that the user pointed at a folder of their own must not hide its files.
            if not self.root.is_relative_to(self.home) and not (self.home / ".gitignore").exists():
                (self.home / ".gitignore").write_text("*\n")
        except OSError as error:
            fix = "Set TESTYARD_HOME to a folder that you can write to."
            raise UsageError(f"cannot keep state in {self.home}: {error.strerror}", fix) from None
