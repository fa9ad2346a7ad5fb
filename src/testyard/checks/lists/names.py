"""Entries and waivers that name no test."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from testyard.checks.lists.listing import Listing, Listings
from testyard.checks.lists.recall import Recall
from testyard.checks.lists.wording import some_of
from testyard.checks.source.collector import Absent, Answer, Unknown
from testyard.checks.source.settings import Words, option_values
from testyard.checks.source.tree import SourceTree
from testyard.core.config.hooks import HistoryOf
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.entry import Entry
from testyard.core.model.errors import did_you_mean
from testyard.core.model.stage import hardware_of
from testyard.core.model.units import count
from testyard.core.planning.waivers import key_of
from testyard.features import features_of
from testyard.worker.ids import EVERYTHING, file_of

_SELECTS = "pytest's options, such as -k and -m, choose the tests"
_LIST_MISSING = "such a waiver must equal an entry, and some lists cannot be read"


@dataclass(frozen=True)
class _Forgotten:
    """Source cannot tell, and the last collection lacked it."""

    why: str


_Verdict = Answer | _Forgotten
_BEST_FIRST = (type(None), Unknown, _Forgotten, Absent)


class NameCheck:
    def __init__(self, listings: Listings, tree: SourceTree, history_of: HistoryOf) -> None:
        self._listings = listings
        self._tree = tree
        self._recall = Recall(history_of)
        self._keys = {key_of(entry) for entry in listings.entries()}
        self._answers: dict[tuple[str, str, Words], Answer] = {}
        self._doubts: dict[tuple[str, str], list[Entry]] = defaultdict(list)

    def findings(self) -> Iterator[Diagnostic]:
        yield from self._entries()
        yield from self._waivers()
        for (_, why), lines in self._doubts.items():
            first = min(lines, key=lambda line: line.source)
            if len(lines) == 1:
                what = f"{first.id} names a test"
            else:
                others = some_of(str(line.source.line) for line in lines if line is not first)
                what = f"{count(len(lines), 'line')} name tests ({first.id}, and at {others})"
            yield Diagnostic(
                "cannot-tell", Level.NOTE, first.source, f"cannot tell if {what}: {why}"
            )

    def _entries(self) -> Iterator[Diagnostic]:
        stages = [one for one in self._listings.stages if not one.stage.lists_files]
        takers: dict[Entry, list[Listing]] = defaultdict(list)
        for listing in stages:
            for entry in listing.entries:
                takers[entry].append(listing)
        scripts = {e for one in self._listings.stages if one.stage.lists_files for e in one.entries}
        for entry in self._listings.entries():
            if entry in takers:  # it must be there for each stage that gets it
                verdict = max(self._verdicts(entry, takers[entry]), key=_rank)
                yield from self._report("stale-entry", entry, verdict, Level.ERROR)
            elif stages and entry not in scripts:  # it breaks no run, and its root is a guess
                verdict = min(self._verdicts(entry, stages), key=_rank)
                yield from self._report("stale-entry", entry, verdict, Level.WARNING)

    def _waivers(self) -> Iterator[Diagnostic]:
        listings = self._listings
        are_whole = not listings.unreadable and all(one.is_whole for one in listings.stages)
        for lines in listings.waiver_files.values():
            readers = [one for one in listings.stages if one.waiver_lines is lines]
            for line in lines:
                verdict: _Verdict
                if line.args and line.id not in self._keys:
                    why = "with options or several paths, a waiver must equal an entry"
                    near = did_you_mean(line.id, self._keys)
                    verdict = Absent(why + near) if are_whole else Unknown(_LIST_MISSING)
                elif line.args:  # the entry is checked in its place
                    continue
                elif key_of(line) not in self._keys and self._is_folder(line, readers):
                    message = f"the waiver of {line.id} covers nothing: no entry is that folder, "
                    message += "and a folder does not stand for its files; waive each file"
                    yield Diagnostic("unscopable-waiver", Level.WARNING, line.source, message)
                    continue
                else:
                    verdict = min(self._verdicts(line, readers), key=_rank)
                yield from self._report("stale-waiver", line, verdict, Level.ERROR)

    def _is_folder(self, line: Entry, readers: list[Listing]) -> bool:
        roots = {one.root_of(line) for one in readers}
        return any(os.path.isdir(self._tree.path(root, line.paths[0])) for root in roots)

    def _report(
        self, rule: str, line: Entry, verdict: _Verdict, level: Level
    ) -> Iterator[Diagnostic]:
        if isinstance(verdict, Unknown):
            self._doubts[line.source.path, verdict.why].append(line)
        elif isinstance(verdict, Absent):
            message = f"{line.id} names no test: {verdict.why}"
            yield Diagnostic(rule, level, line.source, message, line.id)
        elif verdict:
            message = f"{line.id} may name no test: {verdict.why}"
            yield Diagnostic(rule, Level.WARNING, line.source, message, line.id)

    def _verdicts(self, line: Entry, stages: list[Listing]) -> Iterator[_Verdict]:
        """One for each way in which the stages read the line."""
        if features_of(self._listings.catalog).serving.knows(line):
            yield None
            return
        hardware: dict[tuple[str, Words, bool], set[str]] = defaultdict(set)
        for one in stages:
            stage = one.stage
            reading = one.root_of(line), (*line.args, *stage.args), bool(stage.scripts)
            hardware[reading].add(hardware_of(stage, self._listings.catalog.pool(stage)))
        for (root, args, is_script), kinds in hardware.items():
            if is_script and line.id in self._keys and os.path.isfile(self._tree.path(line.id)):
                yield None
            elif isinstance(answer := self._from_source(line, root, args), Unknown):
                yield self._from_history(line, root, args, sorted(kinds), answer)
            else:
                yield answer

    def _from_source(self, line: Entry, root: str, args: Words) -> Answer:
        # After an option, a bare word may be its second value.
        sure = next((at for at, arg in enumerate(line.args) if arg[:1] == "-"), len(line.paths))
        paths = [p for at, p in enumerate(line.paths) if at < sure or "/" in p or ".py" in p]
        if "--pyargs" in args:
            return Unknown(_SELECTS)
        for path in paths:
            if (path, root, args) not in self._answers:
                self._answers[path, root, args] = self._tree.find(path, root, args)
        answers = [self._answers[path, root, args] for path in paths]
        if len(answers) > 1:  # pytest minds a path that is not there, but not an empty one
            answers = [
                answer
                for path, answer in zip(paths, answers, strict=True)
                if "::" in path or not os.path.exists(self._tree.path(root, path))
            ]
        if option_values(line.args, "-k", "-m") or not paths:
            answers.append(Unknown(_SELECTS))
        return max(answers, key=_rank, default=None)

    def _from_history(
        self, line: Entry, root: str, args: Words, kinds: list[str], doubt: Unknown
    ) -> _Verdict:
        test = EVERYTHING if line.args else line.paths[0]
        collections = [self._recall.last_collection(test, kind, root, args) for kind in kinds]
        if any(found and test in found for found in collections):
            return None
        # A collection that lacks the whole file is older than the file, or had it deselected.
        if last := next((found for found in collections if found and file_of(test) in found), None):
            near = did_you_mean(test, (one for one in last if one.startswith(f"{file_of(test)}::")))
            return _Forgotten(f"pytest did not find it when it last collected that file{near}")
        return None if any(self._recall.has_run(test, kind) for kind in kinds) else doubt


def _rank(verdict: _Verdict) -> int:
    return _BEST_FIRST.index(type(verdict))
