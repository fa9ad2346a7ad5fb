"""What git knows and the database does not. Pages do without it where there is no clone."""

import functools
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from testyard.core.config.files import read_text, stays_inside
from testyard.core.workspace.git import branch_of, commit_of, git

_HASH = re.compile("[0-9a-f]{40,64}")
_COMMITS_KEPT = 20_000
_BLAMES_KEPT = 32


class Commit(Struct, frozen=True):
    time: int
    title: str


class LineChange(Struct, frozen=True):
    """When a line was last changed."""

    commit: str | None  # None if that is not committed; the time is then its file's
    time: float


DatedFile = tuple[str, dict[int, LineChange]]  # its text, and each line's last change


class Clone:
    def __init__(self, folder: Path | None, is_bare: bool = True) -> None:
        self._folder = folder
        self.is_bare = is_bare
        self._commits: dict[str, Commit] = {}
        self._blame = functools.lru_cache(_BLAMES_KEPT)(self._blame_anew)

    @property
    def folder(self) -> Path | None:
        return self._folder if self._folder and self._folder.is_dir() else None

    def _git(self, *args: str) -> str | None:
        return git(self.folder, *args) if self.folder else None

    def head(self) -> str | None:
        return commit_of(self.folder) if self.folder and not self.is_bare else None

    def checked_out_branch(self) -> str | None:
        return branch_of(self.folder) if self.folder else None

    def tip(self, branch: str) -> str | None:
        """In a working tree. A server's mirror names no branch."""
        places = (f"refs/{kind}/{branch}" for kind in ("heads", "remotes/origin"))
        return next(
            filter(None, (self._git("show-ref", "-s", "--verify", p) for p in places)), None
        )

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

    def committed_file(self, path: str, commit: str) -> DatedFile | None:
        if not _HASH.fullmatch(commit):
            return None
        place = ("" if self.is_bare else "./") + posixpath.normpath(path)
        text = self._git("cat-file", "blob", f"{commit}:{place}")
        return None if text is None else (text, self._blame(path, commit, None))

    def working_file(self, path: str, head: str | None) -> DatedFile | None:
        file = self._folder and self._folder / path
        if not (self._folder and file and file.is_file() and stays_inside(file, self._folder)):
            return None
        text, unsaved = read_text(file, path), LineChange(None, file.stat().st_mtime)
        known = self._blame(path, None, (head, hash(text)))
        return text, {line: known.get(line, unsaved) for line in range(1, text.count("\n") + 2)}

    def _blame_anew(self, path: str, commit: str | None, _version: object) -> dict[int, LineChange]:
        """A line that came by a merge is as old as that merge."""
        options = ("--line-porcelain", "--first-parent", "--ignore-revs-file=")
        found = self._git("blame", *options, *filter(None, [commit]), "--", path) or ""
        lines = re.findall(r"(?ms)^([0-9a-f]{40,64}) \d+ (\d+).*?^committer-time (\d+)$", found)
        return {int(line): LineChange(by, int(at)) for by, line, at in lines if by.strip("0")}
