"""What git knows and the database does not. Pages do without it where there is no clone."""

import functools
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from testyard.core.config.files import read_text, stays_inside
from testyard.core.workspace.git import git

_HASH = re.compile("[0-9a-f]{40,64}")
_COMMITS_KEPT = 20_000
_BLAMES_KEPT = 32


class Commit(Struct, frozen=True):
    time: int
    title: str


class Clone:
    def __init__(self, folder: Path | None, is_bare: bool = True) -> None:
        self._folder = folder
        self._is_bare = is_bare
        self._commits: dict[str, Commit] = {}
        self._blame = functools.lru_cache(_BLAMES_KEPT)(self._blame_anew)

    def _git(self, *args: str) -> str | None:
        return git(self._folder, *args) if self._folder and self._folder.is_dir() else None

    def commits(self, hashes: Iterable[str | None]) -> dict[str, Commit]:
        """Those that the clone has."""
        if len(known := self._commits) > _COMMITS_KEPT:
            known = self._commits = {}
        wanted = {one for one in hashes if one and _HASH.fullmatch(one)}
        if new := [one for one in wanted if one not in known]:
            options = ("--no-walk", "--ignore-missing", "--no-show-signature", "-z")
            found = self._git("log", *options, "--format=%H %ct %s", *new, "--") or ""
            for name, time, title in (line.split(" ", 2) for line in found.split("\0") if line):
                known[name] = Commit(int(time), title)
        return {one: known[one] for one in wanted if one in known}

    def dated_file(self, path: str, commit: str | None) -> tuple[str, list[int]] | None:
        """The text, and when each line was last changed. A working tree's is as it is now."""
        if self._is_bare:
            if not _HASH.fullmatch(commit or ""):
                return None
            text = self._git("cat-file", "blob", f"{commit}:{posixpath.normpath(path)}")
            return None if text is None else (text, self._blame(path, commit, None))
        file = self._folder and self._folder / path
        if not (self._folder and file and file.is_file() and stays_inside(file, self._folder)):
            return None
        text = read_text(file, path)
        return text, self._blame(path, None, (self._git("rev-parse", "HEAD"), hash(text)))

    def _blame_anew(self, path: str, commit: str | None, _version: object) -> list[int]:
        found = self._git("blame", "--line-porcelain", *filter(None, [commit]), "--", path)
        return [int(time) for time in re.findall(r"(?m)^committer-time (\d+)$", found or "")]
