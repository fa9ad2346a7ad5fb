"""Tests that run on no stage."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from testyard.checks.lists.fates import Fate, Fates, State
from testyard.checks.lists.listing import Listings
from testyard.checks.lists.wording import some_of
from testyard.checks.source.collector import Absent, Collector, Test
from testyard.checks.source.tree import SourceTree
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.core.model.roots import in_project
from testyard.core.model.units import count
from testyard.worker.ids import file_of, nodes_of, scopes_of

_RULE = "runs-nowhere"


class Reach:
    def __init__(self, listings: Listings, tree: SourceTree) -> None:
        self._listings = listings
        self._tree = tree
        self._fates = Fates(listings, tree)
        self._in_part: dict[str, Source] = {}  # functions listed by case, whose cases are unknown
        rootings = {(one.stage.root, *one.stage.roots.items()): one for one in listings.stages}
        # Where a list names what no stage takes. The root is any stage's.
        self._idle = {
            in_project(path, root): entry.source
            for entry in listings.entries()
            for path in entry.paths
            for root in {one.root_of(entry) for one in rootings.values()}
            if not entry.args and not self._fates.is_listed(in_project(path, root))
        }

    def findings(self) -> Iterator[Diagnostic]:
        if unreadable := self._listings.unreadable:
            message = "cannot tell which tests run nowhere until this file can be read"
            yield Diagnostic("cannot-tell", Level.NOTE, Source(unreadable[0]), message)
            return
        held: dict[Fate, list[str]] = defaultdict(list)
        for file, collector in self._files().items():
            tests = self._tests(file, collector)
            fates = {test: self._fates.of(test) for test in tests}
            for fate, nodes in _widest(fates).items():
                if fate.state is State.UNLISTED:
                    yield from self._unlisted(file, nodes, tests)
                elif fate.state is not State.RUNS:
                    held[fate] += nodes
        yield from _held_back(held)
        yield from self._doubts(held)

    def _files(self) -> dict[str, Collector | None]:
        """Those that pytest would find under the stages' roots, and those that stages list."""
        tree = self._tree
        places: dict[Path, Collector] = {}
        listed: dict[str, Collector | None] = {}
        for listing in (one for one in self._listings.stages if not one.stage.command):
            stage = listing.stage
            for entry in listing.entries:
                root = listing.root_of(entry)
                collector = None if stage.lists_files else tree.collector(root, stage.args)
                listed |= {file_of(in_project(path, root)): collector for path in entry.paths}
            if not stage.lists_files:
                collector = tree.collector(stage.root, stage.args)
                places |= dict.fromkeys(collector.files.starts(), collector)
                for prefix, root in stage.roots.items():
                    places[tree.path(root, prefix)] = tree.collector(root, stage.args)
        for name, collector in listed.items():
            if collector and os.path.isdir(tree.path(name)):
                places.setdefault(tree.path(name), collector)
        files: dict[str, Collector | None] = {
            tree.name(path): collector
            for place, collector in places.items()
            for path in collector.files.under(place)
            if not tree.is_foreign(path)
        }
        return files | {name: listed[name] for name in listed if os.path.isfile(tree.path(name))}

    def _tests(self, file: str, collector: Collector | None) -> dict[str, int]:
        """Each with its line, and split into cases only where lists or waivers do so."""
        named = self._fates.named.get(file, set()) - {file}
        is_undivided = not named and self._fates.of(file).state is not State.UNLISTED
        if not collector or not file.endswith(".py") or is_undivided:
            return dict.fromkeys(named or [file], 0)
        path = self._tree.path(file)
        divided = {node for test in named for node in list(nodes_of(test))[1:]}
        tests: dict[str, int] = {}
        for test in collector.tests(path):
            name, line = f"{file}::{test.names}", _line_of(test)
            if name not in divided:
                tests[name] = line
            elif cases := collector.cases(test):
                tests |= dict.fromkeys([f"{name}[{one}]" for one in cases.ids] or [name], line)
            elif self._fates.of(name).state is State.UNLISTED:
                self._in_part[name] = Source(file, line)
            else:
                tests[name] = line
        known = {node for test in tests for node in nodes_of(test)}
        for name in sorted(named - known - divided):  # those that only pytest can find
            is_absent = isinstance(collector.find(path, name.partition("::")[2]), Absent)
            if not is_absent and self._fates.of(name).state is not State.UNLISTED:
                tests[name] = 0
        return tests

    def _unlisted(self, file: str, nodes: list[str], lines: dict[str, int]) -> Iterator[Diagnostic]:
        by_function = defaultdict(list)
        for node in nodes:
            names = node.removeprefix(file)
            by_function[file + names.partition("[")[0]].append(node)
        inside = defaultdict(list)
        for test, line in lines.items():
            for node in nodes_of(test):
                inside[node].append(line)
        for name, found in by_function.items():
            if found != [name]:
                cases = some_of(one.removeprefix(name) for one in found)
                message = f"no stage lists {count(len(found), 'case')} of {name}: {cases}"
            elif name in lines:
                message = f"no stage lists {name}"
            else:
                message = f"no stage lists {name}, which has {count(len(inside[name]), 'test')}"
            if idle := next(filter(None, map(self._idle.get, scopes_of(found[0]))), None):
                message += f"; {idle} names it, but no stage takes that line"
            yield Diagnostic(_RULE, Level.WARNING, Source(file, min(inside[found[0]])), message)

    def _doubts(self, held: dict[Fate, list[str]]) -> Iterator[Diagnostic]:
        unsure = {f.source: held[f] for f in held if f.state is State.MAY_RUN and f.source}
        if unsure:
            names = some_of(name for names in unsure.values() for name in names)
            message = f"cannot tell if all of {names} runs: -k, -m or a command chooses the tests"
            yield Diagnostic("cannot-tell", Level.NOTE, min(unsure), message)
        if self._in_part:
            message = f"cannot tell if every case of {some_of(self._in_part)} is listed: "
            message += "the parameter ids are known only once pytest collects them"
            yield Diagnostic("cannot-tell", Level.NOTE, next(iter(self._in_part.values())), message)


def _held_back(held: dict[Fate, list[str]]) -> Iterator[Diagnostic]:
    for fate, names in held.items():
        if fate.state is State.WAIVED and fate.source:
            message = f"waivers keep {some_of(names)} off every stage"
            yield Diagnostic(_RULE, Level.WARNING, fate.source, message)


def _widest(fates: dict[str, Fate]) -> dict[Fate, list[str]]:
    """Tests by fate. A file, class or function stands for its tests if they all share one."""
    inside = defaultdict(set)
    for test, fate in fates.items():
        for node in nodes_of(test):
            inside[node].add(fate)
    widest: dict[Fate, dict[str, None]] = defaultdict(dict)
    for test, fate in fates.items():
        widest[fate][[test, *(node for node in nodes_of(test) if len(inside[node]) == 1)][-1]] = (
            None
        )
    return {fate: list(nodes) for fate, nodes in widest.items()}


def _line_of(test: Test) -> int:
    """An inherited method may stand in another file, so its class speaks for it."""
    function, around = test.function, test.around
    is_own = function.scope is around[0] and function.scope.path == around[-1].path
    return function.line if is_own else around[-2].line
