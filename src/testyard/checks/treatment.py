"""What the stages, taken together, do with a test: they run it, waive it or leave it out.

The ids here are relative to the project.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from testyard.checks.source.collector import SourceTree
from testyard.checks.source.files import ignored_by, option_values
from testyard.core.config.files import read_text
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import Entry, as_id, in_project
from testyard.core.planning.listing import Listing, Listings
from testyard.worker.ids import EVERYTHING, file_of, is_within, scopes_of


class Inclusion(IntEnum):
    """The first that holds on any stage counts."""

    RUNS = 0
    MAY_RUN = 1
    WAIVED = 2
    UNFIT = 3
    UNLISTED = 4


class Treatment(Struct, frozen=True):
    state: Inclusion
    source: Source | None = None  # of the line that decides
    why: str = ""


class _StageEntry(Struct, frozen=True):
    listing: Listing
    entry: Entry
    root: str


class Treatments:
    def __init__(self, listings: Listings, tree: SourceTree) -> None:
        self._tree = tree
        self._entries: dict[str, list[_StageEntry]] = defaultdict(list)
        self._mentions: dict[str, Source] = {}
        self.named: dict[str, set[str]] = defaultdict(set)  # by file: the ids listed or waived
        for listing in listings.stages:
            source = listings.config.definition(listing.stage).source
            self._add(listing, source)
            for text in _commands(listing, tree):
                self._mentions |= dict.fromkeys(self._run_by(text), source)

    def _add(self, listing: Listing, source: Source) -> None:
        whole = [Entry(id=EVERYTHING, source=source, paths=())] * listing.holds_everything
        for entry in (*whole, *listing.entries):
            root = listing.root_of(entry)
            scopes = [in_project(path, root) for path in entry.paths]
            for scope in scopes or self._starts(listing, root):
                self._entries[scope].append(_StageEntry(listing, entry, root))
                self.named[file_of(scope)].add(scope)
        for line in listing.waiver_lines:
            if not line.args and line.skip is not None:
                test = in_project(line.paths[0], listing.root_of(line))
                self.named[file_of(test)].add(test)

    def _starts(self, listing: Listing, root: str) -> list[str]:
        args = listing.stage.args
        values = option_values(args, "--ignore", "--deselect", "-c", "-k", "-m", "--rootdir")
        given = [in_project(arg, root) for arg in args if arg not in values and arg[:1] != "-"]
        if paths := [one for one in given if os.path.exists(self._tree.path(file_of(one)))]:
            return paths
        return list(map(self._tree.name, self._tree.collector(root, args).files.starts()))

    def _run_by(self, command: str) -> list[str]:
        """The tests that a shell command may run."""
        words = {posixpath.normpath(word) for word in re.findall(r"[\w./-]+", command)}
        paths = [w for w in words if w[0] not in "./" and os.path.exists(self._tree.path(w))]
        if "pytest" not in words:
            return [path for path in paths if path.endswith(".py")]
        return paths or [EVERYTHING]

    def scopes(self) -> Iterator[tuple[str, Listing, str]]:
        """Each that a stage lists, with the root of its ids."""
        return ((s, one.listing, one.root) for s, held in self._entries.items() for one in held)

    def is_listed(self, test: str) -> bool:
        return test in self._entries

    def of(self, test: str) -> Treatment:
        best = Treatment(Inclusion.UNLISTED)
        for scope in scopes_of(test):
            if scope in self._mentions and best.state > Inclusion.MAY_RUN:
                best = Treatment(Inclusion.MAY_RUN, self._mentions[scope])
            for listed in self._entries.get(scope, ()):
                treatment = self._on(listed, test)
                if treatment.state is Inclusion.RUNS:
                    return treatment
                best = treatment if treatment.state < best.state else best
        return best

    def on_each(self, test: str) -> Iterator[tuple[Listing, Entry, Treatment]]:
        """For each entry of each stage that holds the test."""
        for listed in (one for scope in scopes_of(test) for one in self._entries.get(scope, ())):
            if (treatment := self._on(listed, test)).state is not Inclusion.UNLISTED:
                yield listed.listing, listed.entry, treatment

    def _on(self, listed: _StageEntry, test: str) -> Treatment:
        stage, waivers, entry = listed.listing.stage, listed.listing.waivers, listed.entry
        args = (*entry.args, *stage.args) if not stage.lists_files else ()
        own = test if listed.root == "." else as_id(test, listed.root)
        if args and self._is_left_out(own, listed.root, args):
            return Treatment(Inclusion.UNLISTED)
        lines = (*waivers.covering(entry), *waivers.of_test(own))
        if waiver := next((line for line in lines if line.skip is not None), None):
            return Treatment(Inclusion.WAIVED, waiver.source, waiver.skip or "")
        if misfit := listed.listing.fit.misfit(entry, [own]):
            return Treatment(Inclusion.UNFIT, entry.source, misfit.reason)
        # A run fails if it deselects a test that its list names.
        if option_values(args, "-k", "-m") and (entry.args or "::" not in entry.id):
            return Treatment(Inclusion.MAY_RUN, entry.source)
        return Treatment(Inclusion.RUNS)

    def _is_left_out(self, test: str, root: str, args: tuple[str, ...]) -> bool:
        path = self._tree.path(root, file_of(test))
        return any(is_within(test, one) for one in option_values(args, "--deselect")) or any(
            fnmatchcase(str(one), pattern)
            for pattern in ignored_by(args, self._tree.path(root))
            for one in (path, *path.parents)
        )


def _commands(listing: Listing, tree: SourceTree) -> Iterator[str]:
    if listing.stage.command:
        yield listing.stage.command
    for entry in listing.entries if listing.stage.scripts else ():
        yield text_if_readable(tree.path(entry.id))


def text_if_readable(path: Path) -> str:
    try:
        return read_text(path, path.name)
    except UsageError:  # a listed script is reported with the other unreadable files
        return ""
