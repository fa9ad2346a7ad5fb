"""Tests and scripts that no stage runs."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from testyard.checks.context import CheckContext
from testyard.checks.source.collector import Absent, Collector, Test
from testyard.checks.treatment import Inclusion, Treatment, text_if_readable
from testyard.core.config.files import shown
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.core.model.stage import in_project
from testyard.core.model.units import count, some_of
from testyard.worker.ids import file_of, nodes_of, scopes_of, script_of

_RULE = "runs-nowhere"
_HEADER = re.compile(r"^\s*#\s*(CI_TIMEOUT|GPU_COUNT)\s*=", re.MULTILINE)


def unrun_tests(context: CheckContext) -> Iterator[Diagnostic]:
    return _UnrunCheck(context).diagnostics()


class _UnrunCheck:
    def __init__(self, context: CheckContext) -> None:
        self._listings = listings = context.listings
        self._tree = context.tree
        self._treatments = context.treatments
        self._in_part: dict[str, Source] = {}  # functions listed by case, whose cases are unknown
        rootings = {(one.stage.root, *one.stage.roots.items()): one for one in listings.stages}
        # Where a list names what no stage takes. The root is any stage's.
        self._untaken = {
            in_project(path, root): entry.source
            for entry in listings.entries()
            for path in entry.paths
            for root in {one.root_of(entry) for one in rootings.values()}
            if not entry.args and not self._treatments.is_listed(in_project(path, root))
        }

    def diagnostics(self) -> Iterator[Diagnostic]:
        if unreadable := self._listings.unreadable:
            message = "cannot tell which tests run nowhere until this file can be read"
            yield Diagnostic("cannot-tell", Level.NOTE, Source(unreadable[0]), message)
            return
        held: dict[Treatment, list[str]] = defaultdict(list)
        for file, collector in self._files().items():
            tests = self._tests(file, collector)
            treatments = {test: self._treatments.of(test) for test in tests}
            for treatment, nodes in _widest(treatments).items():
                if treatment.state is Inclusion.UNLISTED:
                    yield from self._unlisted(file, nodes, tests)
                elif treatment.state is not Inclusion.RUNS:
                    held[treatment] += nodes
        for treatment, names in held.items():
            if treatment.state is Inclusion.WAIVED and treatment.source:
                message = f"waivers keep {some_of(names)} off every stage"
                yield Diagnostic(_RULE, Level.WARNING, treatment.source, message)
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
            if not (stage.lists_files or stage.ctest):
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
        named = self._treatments.named.get(file, set()) - {file}
        named = {one for one in named if not script_of(one, [file])}  # The script still runs.
        is_undivided = not named and self._treatments.of(file).state is not Inclusion.UNLISTED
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
            elif self._treatments.of(name).state is Inclusion.UNLISTED:
                self._in_part[name] = Source(file, line)
            else:
                tests[name] = line
        known = {node for test in tests for node in nodes_of(test)}
        for name in sorted(named - known - divided):  # those that only pytest can find
            is_absent = isinstance(collector.find(path, name.partition("::")[2]), Absent)
            if not is_absent and self._treatments.of(name).state is not Inclusion.UNLISTED:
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
            if untaken := next(filter(None, map(self._untaken.get, scopes_of(found[0]))), None):
                message += f"; {untaken} names it, but no stage takes that line"
            yield Diagnostic(_RULE, Level.WARNING, Source(file, min(inside[found[0]])), message)

    def _doubts(self, held: dict[Treatment, list[str]]) -> Iterator[Diagnostic]:
        unsure = {f.source: held[f] for f in held if f.state is Inclusion.MAY_RUN and f.source}
        if unsure:
            names = some_of(name for names in unsure.values() for name in names)
            message = f"cannot tell if all of {names} runs: -k, -m or a command chooses the tests"
            yield Diagnostic("cannot-tell", Level.NOTE, min(unsure), message)
        if self._in_part:
            message = f"cannot tell if every case of {some_of(self._in_part)} is listed: "
            message += "the parameter ids are known only once pytest collects them"
            yield Diagnostic("cannot-tell", Level.NOTE, next(iter(self._in_part.values())), message)


def _widest(treatments: dict[str, Treatment]) -> dict[Treatment, list[str]]:
    """Tests by treatment. A file, class or function stands for its tests if they all share one."""
    inside = defaultdict(set)
    for test, treatment in treatments.items():
        for node in nodes_of(test):
            inside[node].add(treatment)
    widest: dict[Treatment, dict[str, None]] = defaultdict(dict)
    for test, treatment in treatments.items():
        uniform = [node for node in nodes_of(test) if len(inside[node]) == 1]
        widest[treatment][uniform[-1] if uniform else test] = None
    return {treatment: list(nodes) for treatment, nodes in widest.items()}


def _line_of(test: Test) -> int:
    """An inherited method may stand in another file, so its class speaks for it."""
    function, around = test.function, test.around
    is_own = function.scope is around[0] and function.scope.path == around[-1].path
    return function.line if is_own else around[-2].line


def unlisted_scripts(context: CheckContext) -> Iterator[Diagnostic]:
    """Those that lie beside listed scripts, and look like them."""
    listings = context.listings
    root = listings.config.root
    listed = {root / e.id for one in listings.stages if one.stage.scripts for e in one.entries}
    shapes = defaultdict(set)
    for path in listed:
        shapes[path.parent, path.suffix].add(_shape(path))
    # A helper is named by what calls it.
    texts = [
        *map(text_if_readable, listed),
        *(stage.command or "" for stage in listings.config.stages),
    ]
    for (folder, suffix), known in shapes.items():
        for path in (folder / name for name in os.listdir(folder)):
            if path in listed or path.suffix != suffix or not path.is_file():
                continue
            is_alike = _shape(path) in known or _HEADER.search(text_if_readable(path))
            if is_alike and not any(path.name in text for text in texts):
                name = shown(path, root)
                message = f"no stage lists {name}, though it looks like the scripts beside it"
                yield Diagnostic(_RULE, Level.WARNING, Source(name), message)


def _shape(path: Path) -> str:
    """The name's first word without its digits, so that L0_a.sh and L3_b.sh are alike."""
    return re.sub(r"\d+", "0", re.split(r"[_.-]", path.name)[0])
