"""Says which waiver covers which tests on a stage.

`steps.py` leaves waived entries out and turns the other lines into marks, which the worker applies
to the tests that it collects. `testyard which` and the checks ask the same questions.
"""

from collections.abc import Iterable, Iterator
from datetime import date
from itertools import chain

from msgspec import structs

from testyard.core.config.project import ProjectConfig
from testyard.core.model.results import Remark, Severity
from testyard.core.model.stage import Entry, Stage, scope_names
from testyard.worker.ids import EVERYTHING, nodes_of, scopes_of
from testyard.worker.job import Mark

NO_REASON = "no reason given"

_NOTHING_SAID = (None, None, None)


def key_of(line: Entry) -> str:
    """A command line is known by its exact text, and anything else by its path."""
    return line.id if line.args else line.paths[0]


def reason_of(waiver: Entry) -> str:
    return f"{waiver.skip or NO_REASON} ({waiver.source})"


class Waivers:
    """The lines in force on one stage. They match at `::` and `[`; a folder is no prefix."""

    def __init__(self, lines: Iterable[Entry], today: date) -> None:
        self._today = today
        self._all_marks: dict[bool, tuple[Mark, ...]] = {}
        self._by_key: dict[str, list[Entry]] = {}
        self._by_scope: dict[str, list[Entry]] = {}
        for line in lines:
            if line.has_expired(today):
                continue
            self._by_key.setdefault(key_of(line), []).append(line)
            for scope in scopes_of(line.paths[0]) if _names_tests(line) else ():
                self._by_scope.setdefault(scope, []).append(line)

    def covering(self, entry: Entry) -> list[Entry]:
        """The lines that speak of all the entry's tests, narrowest and latest first."""
        if not entry.args and len(entry.paths) == 1:
            return self._under(nodes_of(entry.paths[0]))
        keys = [entry.id] if entry.args else []
        if len(entry.paths) == 1 and _is_in_a_file(entry.paths[0]):
            keys += nodes_of(entry.paths[0])
        return self._under(keys)

    def inside(self, scope: str) -> list[Entry]:
        """The lines that speak of tests within the scope, latest first."""
        return self._by_scope.get(scope, [])[::-1]

    def of_test(self, test: str) -> list[Entry]:
        return list(filter(_names_tests, self._under(nodes_of(test))))

    def _under(self, keys: list[str]) -> list[Entry]:
        if self._by_key.keys().isdisjoint(keys):
            return []
        return [line for key in keys for line in reversed(self._by_key.get(key, ()))]

    def marks(
        self, scopes: Iterable[str], own: Iterable[tuple[str, Entry]], runs_waived: bool
    ) -> tuple[Mark, ...]:
        """What these lines, and a list's `own`, say of the scopes' tests.

        Waivers come first, since the first of two timeouts for one scope wins.
        """
        if scopes != [EVERYTHING]:
            named = (s for s in scopes if s in self._by_scope or self._under(nodes_of(s)))
            related = (w for s in named for w in self.inside(s) + self.of_test(s))
            return self._marks([*((w.paths[0], w) for w in related), *own], runs_waived)
        if runs_waived not in self._all_marks:  # each command line of each stage asks for these
            lines = ((w.paths[0], w) for w in self.inside(EVERYTHING))
            self._all_marks[runs_waived] = self._marks(lines, runs_waived)
        return self._all_marks[runs_waived] + self._marks(own, runs_waived)

    def _marks(self, lines: Iterable[tuple[str, Entry]], runs_waived: bool) -> tuple[Mark, ...]:
        marks: dict[Mark, None] = {}
        for scope, line in lines:
            waived = reason_of(line) if line.skip is not None and not runs_waived else None
            said = (waived, line.xfail, line.unstable)
            if line.until and line.has_expired(self._today):
                said = _NOTHING_SAID
            if said != _NOTHING_SAID or line.timeout is not None or line.isolate:
                marks[Mark(scope, *said, line.timeout, line.isolate)] = None
        return tuple(marks)


class WaiversByName(Waivers):
    """For CTest. A line speaks of the one test whose name is its text."""

    def __init__(self, lines: Iterable[Entry], today: date) -> None:
        named = (structs.replace(line, paths=(line.id,), args=()) for line in lines)
        super().__init__(named, today)

    def inside(self, scope: str) -> list[Entry]:
        if scope != EVERYTHING:
            return self._under([scope])
        return [line for name in self._by_key for line in self._under([name])]

    def of_test(self, test: str) -> list[Entry]:
        return self._under([test])


class WaiverCache:
    """Indexes a file of waivers once for all the stages on which the same lines hold."""

    def __init__(self, config: ProjectConfig, today: date) -> None:
        self._config = config
        self._today = today
        self._scoped: dict[str | None, list[Entry]] = {}  # by file: a line of each `full:` scope
        self._made: dict[tuple[object, ...], Waivers] = {}

    def of(self, stage: Stage, entries: Iterable[Entry]) -> Waivers:
        """A list's own SKIP is a waiver too, also for a broad entry that holds the same test."""
        config = self._config
        if stage.ctest:
            return WaiversByName(config.waivers(stage), self._today)
        skips = [entry for entry in entries if entry.skip is not None]
        if skips or not stage.has_waivers or stage.benchmarks:
            of_file = config.waivers(stage) if stage.has_waivers else []
            return Waivers([*skips, *of_file], self._today)
        key = (stage.waivers, *(config.applies(one, stage) for one in self._scopes(stage)))
        if key not in self._made:
            self._made[key] = Waivers(config.waivers(stage), self._today)
        return self._made[key]

    def _scopes(self, stage: Stage) -> list[Entry]:
        if stage.waivers not in self._scoped:
            lines = (line for line in self._config.waiver_lines(stage) if isinstance(line, Entry))
            self._scoped[stage.waivers] = list({line.platform: line for line in lines}.values())
        return self._scoped[stage.waivers]

    def miscased(self, stage: Stage) -> Iterator[Remark]:
        """Case counts in a scope, as it does for TensorRT-LLM, and is easily overlooked."""
        if not stage.has_waivers:
            return
        blocks = self._config.blocks(stage) if stage.list or stage.tests else ()
        listed = [entry for block in blocks for entry in block.entries if entry.platform]
        dropping = {entry.platform for entry in listed if entry.skip is None}
        lines = chain(self._scopes(stage), listed)
        names = scope_names(stage, self._config.pool(stage))
        by_lower_case = {name.lower(): name for name in names}
        for scope, line in {one.platform: one for one in lines if one.platform}.items():
            if scope not in names and (meant := by_lower_case.get(scope.lower())):
                message = f"{line.source}: full:{scope}/ does not apply, since case counts"
                # A waiver that misses lets a test run. An entry that misses keeps one from running.
                severity = Severity.INCOMPLETE if scope in dropping else Severity.NOTE
                yield Remark(severity, f"{message}; write full:{meant}/", stage.name)


def _names_tests(line: Entry) -> bool:
    return not line.args and _is_in_a_file(line.paths[0])


def _is_in_a_file(path: str) -> bool:
    return "::" in path or path.endswith(".py")
