"""The files of a repository, as this package sees them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Protocol

from testyard.core.config.files import decode
from testyard.core.model.errors import Source
from testyard.core.model.patterns import matches_path
from testyard.core.model.stage import CONFIG
from testyard.core.workspace.project import Project
from testyard.stack.text import HOLE, Text


class FileTree(Protocol):
    @property
    def paths(self) -> frozenset[str]:
        """Every file, relative to the root."""

    @property
    def closed(self) -> frozenset[str]:
        """Submodules and links: what is in or behind them is unknown."""

    def read(self, path: str) -> bytes | None:
        """None if it cannot be had."""

    def digest(self, path: str) -> str: ...


class Unreadable(Exception):
    """A file that cannot be understood. It becomes a note."""

    def __init__(self, reason: str, source: Source | None = None) -> None:
        super().__init__(reason)
        self.source = source


class Repository:
    def __init__(self, tree: FileTree, exclude: tuple[str, ...] = ()) -> None:
        self.tree = tree
        self.paths = tree.paths
        self.unreadable: dict[Source, str] = {}
        self.steps = 0  # of scripts, so that no tree can keep its reader busy for long
        self._exclude = exclude
        self._contents: dict[str, str] = {}
        self._texts: dict[str, Text] = {}

    @cached_property
    def folders(self) -> set[str]:
        folders = {""}
        for path in self.paths:
            while (path := path.rpartition("/")[0]) not in folders:
                folders.add(path)
        return folders

    def named(self, pattern: str) -> list[str]:
        """The paths, other than excluded ones, in which the expression is found."""
        found = filter(re.compile(pattern).search, self.paths)
        return sorted(path for path in found if not self.is_excluded(path))

    def is_excluded(self, path: str) -> bool:
        return any(matches_path(pattern, path) for pattern in self._exclude)

    def is_closed(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{one}/") for one in self.tree.closed)

    def content(self, path: str) -> str:
        if path not in self._contents:
            data = self.tree.read(path) if path in self.paths else b""
            if data is None or b"\0" in data:
                self.note(Source(path), "it is binary, too large or out of reach")
                data = b""
            content = decode(data).replace("\r\n", "\n")
            self._contents[path] = content.replace(HOLE, "?")
        return self._contents[path]

    def text(self, path: str) -> Text:
        if path not in self._texts:
            self._texts[path] = Text.of_file(self.content(path), path)
        return self._texts[path]

    def note(self, source: Source, reason: str) -> None:
        self.unreadable.setdefault(source, reason)

    @contextmanager
    def reading(self, source: Source) -> Iterator[None]:
        """Whatever a file holds, the others are still read."""
        try:
            yield
        except Unreadable as error:
            self.note(error.source or source, str(error))
        except RecursionError:
            self.note(source, "it is nested too deeply")
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            self.note(source, f"it has an unexpected shape ({type(error).__name__})")


def folder_to_read(project: Project) -> Path:
    """With no config, the whole repository: a build takes files from outside its own folder."""
    return project.root if (project.root / CONFIG).exists() else project.top or project.root
