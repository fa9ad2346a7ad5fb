"""The tests that requirements speak of, and the stages that list each."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from testyard.checks.lists.fates import Fate, Fates, State
from testyard.checks.lists.listing import Listing, Listings
from testyard.checks.source.tree import SourceTree
from testyard.core.config.hooks import HistoryOf, Misfit
from testyard.core.model.entry import Entry
from testyard.core.model.roots import as_id, in_project
from testyard.core.model.stage import hardware_of
from testyard.features import features_of
from testyard.fit.requirements import Requirement
from testyard.worker.ids import EVERYTHING, covers, file_of, is_within, may_cover_part


@dataclass(frozen=True)
class Listed:
    """One test, as one entry of one stage holds it."""

    id: str
    listing: Listing
    entry: Entry
    fate: Fate

    @property
    def misfit(self) -> Misfit | None:
        """Whether or not a waiver keeps it out too."""
        return self.listing.fit.misfit(self.entry, [self.id])

    @property
    def is_waived(self) -> bool:
        return self.fate.state is State.WAIVED


class Subjects:
    def __init__(self, listings: Listings, tree: SourceTree, history_of: HistoryOf) -> None:
        self.listings = listings
        self.catalog = listings.catalog
        self._tree = tree
        self._history_of = history_of
        self._patterns = [
            text for one in features_of(self.catalog).requirements.all for text in one.tests
        ]
        self.undecided: set[str] = set()  # patterns that may name what the source does not show

    @cached_property
    def _fates(self) -> Fates:
        return Fates(self.listings, self._tree)

    def listed(self, test: str) -> list[Listed]:
        """`test` is relative to the project."""
        return [
            Listed(as_id(test, listing.root_of(entry)), listing, entry, fate)
            for listing, entry, fate in self._fates.on_each(test)
        ]

    def requirements_of(self, test: Listed) -> list[Requirement]:
        return features_of(self.catalog).requirements.covering(test.id)

    @cached_property
    def tests(self) -> dict[str, list[Listed]]:
        """By id in the project. A function stands for its cases where all fare alike."""
        if not self._patterns and not any(one.stage.scripts for one in self.listings.stages):
            return {}
        found: dict[str, None] = {}
        seen = set()
        for scope, listing, root in self._fates.scopes():
            if listing.stage.lists_files:
                found[scope] = None
            elif (key := (scope, root, listing.stage.args)) not in seen:
                seen.add(key)
                found |= dict.fromkeys(self._within(scope, listing, root))
        return {test: self.listed(test) for test in found}

    def named(self) -> list[str]:
        """Each id that a list or a waiver names, in the files of `tests`."""
        files = dict.fromkeys(map(file_of, self.tests))
        return [test for file in files for test in sorted(self._fates.named[file])]

    def _touching(self, test: str, root: str) -> list[str]:
        own = as_id(test, root)
        return [one for one in self._patterns if covers(one, own) or may_cover_part(one, own)]

    def _within(self, scope: str, listing: Listing, root: str) -> Iterator[str]:
        if not self._touching(scope, root):
            return
        place = self._tree.path(file_of(scope))
        collector = self._tree.collector(root, listing.stage.args)
        has_shown = False
        for path in collector.files.under(place) if os.path.isdir(place) else [place]:
            file = self._tree.name(path)
            if not (file.endswith(".py") and os.path.isfile(path) and self._touching(file, root)):
                continue
            for test in collector.tests(path):
                name = f"{file}::{test.names}"
                if not (is_within(name, scope) and self._touching(name, root)):
                    continue
                has_shown = True
                is_divided = any(one.startswith(f"{name}[") for one in self._fates.named[file])
                if self._is_named(name, root) and not is_divided:
                    yield name
                    continue
                cases = collector.cases(test)
                ids = [f"{name}[{one}]" for one in cases.ids] if cases else []
                ids = ids or (self._recalled(name, listing, root) if not cases else [])
                if not cases and not ids:
                    self.undecided.update(self._touching(name, root))
                yield from (one for one in ids if self._is_named(one, root))
        if not has_shown and scope != EVERYTHING and self._is_named(scope, root):
            yield scope

    def _is_named(self, test: str, root: str) -> bool:
        return bool(features_of(self.catalog).requirements.covering(as_id(test, root)))

    def _recalled(self, function: str, listing: Listing, root: str) -> list[str]:
        """The cases that earlier runs collected, and those that lists and waivers name."""
        history = self._history_of(hardware_of(listing.stage, self.catalog.pool(listing.stage)))
        start = f"{as_id(function, root)}["
        collected = (t for tests in history.members.values() for t in tests if t.startswith(start))
        named = (t for t in self._fates.named[file_of(function)] if t.startswith(f"{function}["))
        return sorted({*(in_project(test, root) for test in collected), *named})
