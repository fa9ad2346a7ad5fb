"""Makes the record of a stage's units at the end of a run, from their footprints and results.

A unit lends its results only if all its tests ran here and none failed. Each of its launches must
have left a footprint, on each rank, and only the shard that ran it can speak for it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from msgspec import Struct, structs

from testyard.core.engine.affected.changes import folders_above, with_folders
from testyard.core.engine.affected.outline import Version
from testyard.core.engine.affected.products import Products
from testyard.core.engine.affected.records import (
    DOCSTRINGS,
    Fact,
    FactTable,
    StageRecord,
    Summary,
    UnitRecord,
    Use,
    keys_of,
)
from testyard.core.engine.affected.sources import Sources, from_top, object_id
from testyard.core.engine.affected.trees import Files
from testyard.core.engine.events import EventsByShard, ShardEvents
from testyard.core.engine.reuse.inputs import Unseen
from testyard.core.engine.reuse.outside import OutsideInputs
from testyard.core.engine.reuse.record import WITHOUT_PASS, ReuseRecord
from testyard.core.model.history import Groups, History, startup_key
from testyard.core.model.plan import Shard, StagePlan
from testyard.core.model.results import Outcome, Result
from testyard.core.model.run import Run
from testyard.core.planning.units import new_groups
from testyard.worker import events as ev
from testyard.worker.ids import EVERYTHING, file_of, reach_of, scopes_of
from testyard.worker.job import Suite, unit_of

_MOST_FACTS = 2_000_000  # of a stage


class UnitsToSave(Struct, frozen=True):
    summary: Summary
    record: StageRecord | None = None


class _Launched(Struct, frozen=True):
    """A unit, in the shard that has run it."""

    step: str
    suite: Suite
    shard: Shard
    events: ShardEvents

    @property
    def collected(self) -> ev.Collected:
        return self.events.collections[self.step]


def _launched(stage: StagePlan, shard_events: EventsByShard) -> Iterator[_Launched]:
    for step in stage.steps:
        having = [one for one in stage.shards if shard_events[one.name].launches[step.name]]
        owners = [one for one in having if shard_events[one.name].collections[step.name].tests]
        if (suite := unit_of(step)) and having and len(owners) < 2:
            shard = (owners or having)[0]
            yield _Launched(step.name, suite, shard, shard_events[shard.name])


class Recorder:
    """`shared` is what the stage leaves for runs with equal inputs, and says what may be lent."""

    def __init__(
        self,
        run: Run,
        stage: StagePlan,
        shard_events: EventsByShard,
        results: Iterable[Result],
        shared: ReuseRecord,
    ) -> None:
        self._run, self._stage, self._shard_events, self._shared = run, stage, shard_events, shared
        self._own = [shard_events[shard.name] for shard in stage.shards]
        self._results = {one.id: one for one in results if one.shard}
        collected = {t for e in self._own for one in e.collections.values() for t in one.tests}
        self._loose: dict[str, list[Result]] = defaultdict(list)  # of whole files and folders
        for result in (one for one in self._results.values() if one.id not in collected):
            self._loose[reach_of(file_of(result.id))].append(result)
        self._table = FactTable()

    def not_passed(self) -> set[str]:
        """The keys of the units whose earlier records must serve no longer."""
        is_sound = EVERYTHING not in self._shared.not_passed
        keys: set[str] = set()
        for step in self._stage.steps:
            if suite := unit_of(step):
                found = (one.collections.get(step.name) for one in self._own)
                tests = [test for one in found if one for test in one.tests]
                outcomes = {one.outcome for one in self._results_of(suite, tests)}
                has_run = any(one.launches[step.name] for one in self._own)
                if any(one.is_failure or one is Outcome.FLAKY for one in outcomes) or (
                    has_run and not is_sound
                ):
                    keys.update(keys_of(suite))
        return keys

    def record(self, tree: Files, products: Products, outside: OutsideInputs) -> StageRecord | None:
        shared, request = self._shared, self._run.plan.request
        is_debugged = any(one.asides.was_debugged for one in self._own)
        if shared.unseen or EVERYTHING in shared.not_passed or is_debugged or request.last_failed:
            return None
        files = tree | products.files
        known = with_folders(files)
        with Sources(self._run, products.read) as sources:
            units = [
                self._unit(one, results, sources.prefix, known, outside)
                for one in _launched(self._stage, self._shard_events)
                if (results := self._whole_results(one)) is not None
            ]
            facts = list(self._table.numbers)
            modules = {path: files[path] for use, path, _ in facts if use is Use.MODULE}
            lacking = sources.not_in_git(modules.values())
            outlines = {
                object_id(identity): outline
                for path, identity in modules.items()
                if object_id(identity) in lacking
                if (outline := sources.outline(identity, self._python, path))
            }
        top = os.path.realpath(self._run.root / os.path.relpath("/", f"/{sources.prefix}"))
        loaded = {
            path: stamp
            for path, stamp in shared.loaded.items()
            if os.path.realpath(path).removeprefix(f"{top}/") not in files
        }
        return StageRecord(
            tree=self._run.provenance.tree or "",
            products=products.files,
            python=self._python,
            outlines=outlines,
            facts=facts,
            units=units,
            shared=structs.replace(shared.for_units(), loaded=loaded),
        )

    @cached_property
    def _python(self) -> Version:
        told = (one.environment.python for one in self._own if one.environment)
        minor = re.match(r"3\.(\d{1,2})\.", next(told, ""))
        return 3, max(9, int(minor[1]) if minor else 0)

    def _results_of(self, suite: Suite, tests: Iterable[str]) -> list[Result]:
        scopes: Collection[str] = {scope for file in suite.only for scope in scopes_of(file)}
        scopes = scopes or self._loose.keys() - set(suite.others)
        loose = (one for scope in scopes for one in self._loose.get(scope, ()))
        return [*filter(None, map(self._results.get, tests)), *loose]

    def _whole_results(self, unit: _Launched) -> list[Result] | None:
        collected, files = unit.collected, set(map(file_of, unit.collected.tests))
        results = self._results_of(unit.suite, collected.tests)
        is_whole = len(collected.tests) == collected.total and not collected.missing
        is_whole = is_whole and all(map(unit.suite.has_file, files))
        is_whole = is_whole and all(test in self._results for test in collected.tests)
        is_good = all(
            one.outcome in WITHOUT_PASS
            or (one.outcome is Outcome.PASSED and one.id in self._shared.passed)
            for one in results
        )
        return results if is_whole and is_good else None

    def _unit(
        self,
        unit: _Launched,
        results: list[Result],
        prefix: str,
        known: set[str],
        outside: OutsideInputs,
    ) -> UnitRecord:
        footprints = list(unit.events.footprints.get(unit.step, ()))
        unknown = next(filter(None, map(_unknown_in, footprints)), "")
        facts = [*_facts_of_pytest(unit, prefix), *_facts_in(footprints, known)]
        # A module that is no file of the tree, such as one that `setup` has made, is a file read.
        widened = [replace(f, read=[*f.read, *(f.code.keys() - known)]) for f in footprints]
        try:
            if unit.events.lacks_footprint(unit.step, unit.shard.resources.launcher):
                raise Unseen("a part of its record is missing")
            if len(self._table.numbers) + len(facts) > _MOST_FACTS:
                raise Unseen("the stage's record is too large")
            stamps = outside.of(self._stage, widened, known)
            facts += ((Use.OUTSIDE, fact, stamp) for fact, stamp in stamps.items())
            is_void = False
        except Unseen as error:
            facts, unknown, is_void = [], str(error), True
        return UnitRecord(
            keys=keys_of(unit.suite),
            packed_facts=self._table.pack(facts),
            tests=unit.collected.tests,
            unpassed=[
                (one.id, WITHOUT_PASS[one.outcome], one.reason, one.caveat)
                for one in results
                if one.outcome in WITHOUT_PASS
            ],
            seconds=unit.collected.seconds + sum(one.seconds for one in results),
            unknown=unknown,
            is_void=is_void,
        )


def _unknown_in(footprint: ev.Footprint) -> str:
    if footprint.programs:
        return ev.clip(f"it starts {footprint.programs[0]}, which leaves no record", 300)
    return footprint.gap and ev.clip(f"its record is not whole: {footprint.gap}", 300)


def _facts_of_pytest(unit: _Launched, prefix: str) -> Iterator[Fact]:
    suite = unit.suite
    files = {*suite.only, *map(file_of, unit.collected.tests)}
    inside = [from_top(prefix, suite.root, file) for file in files]
    searched = [from_top(prefix, suite.root, folder) for folder in unit.collected.searched]
    starts = [from_top(prefix, suite.root, path) for path in suite.paths]
    folders = {from_top(prefix, suite.cwd), *searched, *starts}
    for folder in sorted(folders.union(*map(folders_above, (*inside, *folders)))):
        yield Use.ABOVE, folder, ""
    # A command line takes each new file, though another unit may take it too.
    yield from ((Use.SEARCHED if suite.others else Use.SCANNED, one, "") for one in searched)
    yield from ((Use.LEFT, from_top(prefix, suite.root, file), "") for file in suite.others)


def _facts_in(footprints: Sequence[ev.Footprint], known: set[str]) -> Iterator[Fact]:
    for one in footprints:
        for path, functions in one.code.items():
            if path in known and path.endswith(".py"):
                yield Use.MODULE, path, DOCSTRINGS if one.reads_docstrings else ""
            else:
                yield Use.READ, path, ""
            yield from ((Use.FUNCTION, path, name) for name in functions)
        uses: Mapping[Use, list[str]] = {
            Use.READ: one.read,
            Use.PROBED: one.probed,
            Use.LISTED: one.listed,
            Use.SOUGHT: one.sought,
        }
        for use, paths in uses.items():
            yield from ((use, path, "") for path in paths if not path.startswith("/"))


def learn_groups(
    stage: StagePlan, shard_events: EventsByShard, known: History
) -> dict[str, Groups]:
    """A group stays as it is, so that its record holds, until something makes it always run."""
    starts, seconds, broken = (
        defaultdict(list),
        defaultdict[str, dict[str, float]](dict),
        set[str](),
    )
    for unit in _launched(stage, shard_events):
        key, files = startup_key(stage.name, unit.suite.whole), unit.suite.only
        tries = [one for test in unit.collected.tests for one in unit.events.tries.get(test, ())]
        if any(map(_unknown_in, unit.events.footprints.get(unit.step, ()))):
            broken.update(files)
        elif len(files) == 1 and len(tries) == unit.collected.total:
            starts[key].append(unit.collected.seconds)
            if all(one.outcome in ("passed", *WITHOUT_PASS.values()) for one in tries):
                seconds[key][files[0]] = sum(one.seconds for one in tries)
    found = {}
    for key in (startup_key(stage.name, name) for name in stage.whole_suites):
        before = known.groups.get(key, ())
        kept = tuple(group for group in before if broken.isdisjoint(group))
        taken = {file for group in kept for file in group}
        free = {file: time for file, time in seconds[key].items() if file not in taken}
        if (groups := kept + new_groups(starts[key], free)) != before:
            found[key] = groups
    return found
