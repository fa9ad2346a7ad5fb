"""Says where a test runs, or what keeps it out, for `testyard which`.

It reads the config as the planner does, and asks the planner for the shards.
"""

from collections.abc import Iterator
from datetime import date
from functools import cache
from typing import Literal

from msgspec import Struct

from testyard.core.config.hooks import HistoryOf
from testyard.core.config.lists import Block
from testyard.core.config.project import ProjectConfig
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.history import collection_key
from testyard.core.model.plan import StagePlan
from testyard.core.model.request import Request
from testyard.core.model.stage import Entry, Stage, as_id, hardware_of
from testyard.core.planning import ctest
from testyard.core.planning.conditions import mismatch_of
from testyard.core.planning.planner import Planner
from testyard.core.planning.waivers import WaiverCache, Waivers, key_of
from testyard.worker.ids import (
    EVERYTHING,
    file_of,
    is_within,
    scopes_of,
    script_of,
    without_script,
)
from testyard.worker.job import SuiteStep, inner_of

State = Literal["runs", "waived", "unfit", "no_match", "no_stage"]


class Placement(Struct, frozen=True):
    test: str
    stage: str
    state: State
    source: Source  # of the line that decides
    reason: str = ""
    shards: tuple[str, ...] = ()


class Explainer:
    def __init__(
        self, config: ProjectConfig, planner: Planner, history_of: HistoryOf, today: date
    ) -> None:
        self._config = config
        self._planner = planner
        self._history_of = history_of
        self._waivers = WaiverCache(config, today)
        self._known = cache(self._find_known)
        self._matches: dict[tuple[object, ...], list[tuple[Block, Entry, str]]] = {}
        self.unreadable: dict[str, UsageError] = {}  # by stage

    def placements(self, query: str) -> list[Placement]:
        """For each entry or known test that the query names, is part of, or lies within."""
        found: list[Placement] = []
        for stage in self._config.stages:
            try:
                found += self._in_stage(query, stage)
            except UsageError as error:
                self.unreadable[stage.name] = error
        used = {stage.list for stage in self._config.stages}
        for name in self._config.lists.keys() - used:
            blocks = (block for one in self._config.lists[name] for block in one.blocks)
            reason = f"no stage uses the list {name}"
            found += (
                Placement(test, "", "no_stage", entry.source, reason)
                for block in blocks
                for entry in block.entries
                for test in _named(query, entry, ".", [])
            )
        return found

    def known_names(self) -> set[str]:
        lists = (one for named in self._config.lists.values() for one in named)
        return {entry.id for one in lists for block in one.blocks for entry in block.entries}

    def unmatched_blocks(self, stage: Stage) -> Iterator[tuple[Block, Source, str]]:
        for block in self._config.blocks(stage):
            if mismatch := mismatch_of(self._config, block, stage):
                yield block, *mismatch

    def _in_stage(self, query: str, stage: Stage) -> list[Placement]:
        if stage.is_command:
            return list(self._in_command(query, stage))
        if stage.ctest:
            return list(self._in_ctest(query, stage))
        blocks = self._config.blocks(stage)
        if not blocks:
            source = self._config.definition(stage).source
            blocks = (Block(source, (), (Entry(id=EVERYTHING, source=source, paths=(".",)),)),)
        known = self._known(query, hardware_of(stage, self._config.pool(stage)))
        # Many stages share a list, and few of its entries have to do with the query.
        key = (query, stage.list, stage.root, *stage.roots.items(), *known)
        if not stage.list or key not in self._matches:
            self._matches[key] = list(_matches(query, stage, blocks, known))
        best: dict[str, Placement] = {}
        for block, entry, test in self._matches[key]:
            placement = self._place(test, entry, block, stage, test in known)
            if test not in best or _rank(placement) < _rank(best[test]):
                best[test] = placement
        return list(best.values())

    def _in_command(self, query: str, stage: Stage) -> Iterator[Placement]:
        known = self._known(query, hardware_of(stage, self._config.pool(stage)))
        source = self._config.definition(stage).source_of("command")
        for test in filter(stage.has_inside, known or [query]):
            if waiver := _waiver_inside(self._waivers.of(stage, ()), stage, stage.name, test):
                yield Placement(test, stage.name, "waived", waiver.source, waiver.skip or "")
            else:
                shards = tuple(one.name for one in self._planner.plan_stage(stage).shards)
                yield Placement(test, stage.name, "runs", source, "as part of its command", shards)

    def _in_ctest(self, query: str, stage: Stage) -> Iterator[Placement]:
        history = self._history_of(hardware_of(stage, self._config.pool(stage)))
        known = history.members.get(_key_of_ctest(stage), ())
        waivers, fit = self._waivers.of(stage, ()), self._config.hooks.fit_rule(stage)
        source = self._config.definition(stage).source_of("ctest")
        tests = [query] if query in known else [test for test in known if query in test]
        may_list = not (known or ctest.is_pytests(query))
        for test in tests or [query] * may_list:
            if waiver := next((w for w in waivers.of_test(test) if w.skip is not None), None):
                yield Placement(test, stage.name, "waived", waiver.source, waiver.skip or "")
            elif misfit := fit.misfit_of(test):
                yield Placement(test, stage.name, "unfit", misfit.source, misfit.reason)
            else:
                shards = self._planner.plan_stage(stage).shards
                own = tuple(one.name for one in shards if len(shards) == 1)
                yield Placement(test, stage.name, "runs", source, "if CTest lists it", own)

    def _find_known(self, query: str, hardware: str) -> list[str]:
        others = {_key_of_ctest(stage) for stage in self._config.stages if stage.ctest}
        collections = self._history_of(hardware).members
        members = (collections[key] for key in collections if key not in others)
        return sorted({test for tests in members for test in tests if query in test})

    def _place(
        self, test: str, entry: Entry, block: Block, stage: Stage, is_one: bool
    ) -> Placement:
        if mismatch := mismatch_of(self._config, block, stage):
            return Placement(test, stage.name, "no_match", *mismatch)
        if not self._config.applies(entry, stage):
            return Placement(test, stage.name, "no_match", entry.source, f"is for {entry.platform}")
        waivers = self._waivers.of(stage, self._config.entries(stage))
        lines = [*waivers.covering(entry), *waivers.of_test(test)]
        waiver = next((line for line in lines if line.skip is not None), None)
        if waiver := waiver or _waiver_inside(waivers, stage, entry.id, test):
            return Placement(test, stage.name, "waived", waiver.source, waiver.skip or "")
        fit = self._config.hooks.fit_rule(stage)
        if misfit := fit.misfit(entry, [] if test == entry.id else [test]):
            return Placement(test, stage.name, "unfit", misfit.source, misfit.reason)
        reason = ""
        if test != entry.id:
            reason = "if pytest collects it" if entry.id == EVERYTHING else f"as part of {entry.id}"
            reason += ", if those options select it" * bool(entry.args)
        elif inner := [w for w in waivers.inside(key_of(entry)) if w.skip is not None]:
            reason = "without " + ", ".join(f"{w.id} (waived at {w.source})" for w in inner[:3])
        broad = () if is_one or stage.lists_files else entry.paths if test == entry.id else (test,)
        if unfit := fit.inside(broad):
            parts = (f"without any {pattern}, as unfit: {why}" for pattern, why in unfit.items())
            reason = ", ".join(filter(None, (reason, *parts)))
        shards = _shards(self._planner.plan_stage(stage), test, entry)
        return Placement(test, stage.name, "runs", entry.source, reason, shards)


def _waiver_inside(waivers: Waivers, stage: Stage, script: str, test: str) -> Entry | None:
    """A line names a script's test by its whole id, or as the stage's other waivers would."""
    if not (stage.sees_inner_tests and script_of(test, [script])):
        return None
    path = without_script(test, script)
    lines = waivers.of_test(test)
    for root in dict.fromkeys((stage.root, *stage.roots.values())):
        lines += waivers.of_test(as_id(path, root))
    return next((line for line in lines if line.skip is not None), None)


def _key_of_ctest(stage: Stage) -> str:
    return collection_key(ctest.suite_of(stage, Request()), EVERYTHING)


def _matches(
    query: str, stage: Stage, blocks: tuple[Block, ...], known: list[str]
) -> Iterator[tuple[Block, Entry, str]]:
    for block in blocks:
        for entry in block.entries:
            root = "." if stage.lists_files else stage.root_of(entry.scopes[0])
            for test in _named(query, entry, root, known):
                yield block, entry, test


def _named(query: str, entry: Entry, root: str, known: list[str]) -> list[str]:
    if query in entry.id and entry.id != EVERYTHING:
        return [entry.id]
    tests = [test for test in known if any(is_within(test, path) for path in entry.paths)]
    for test in _readings(query, root):
        for path in entry.paths:
            if is_within(path, test):
                return [entry.id]
        for path in entry.paths if not tests and ".py" in test else ():
            if is_within(test, path):
                return [test]
    return tests


@cache
def _readings(query: str, root: str) -> list[str]:
    """The query may be a path from the project's root, where ids start at the stage's."""
    tests = dict.fromkeys((as_id(query, root), query))
    return [test for test in tests if not test.startswith("../") and test != EVERYTHING]


def _rank(placement: Placement) -> tuple[int, int]:
    """Of several lines for one test on one stage, the one that comes nearest to running it."""
    order = ("runs", "waived", "unfit", "no_match")
    return order.index(placement.state), placement.reason.count(";")


def _shards(planned: StagePlan, test: str, entry: Entry) -> tuple[str, ...]:
    indices: set[int] = set()
    for at, step in enumerate(planned.steps):
        suite = step.suite if isinstance(step, SuiteStep) else None
        if step.name == entry.id and (test == entry.id or inner_of(step)):
            indices |= {shard.index for shard in planned.shards if at in shard.steps}
        elif suite and suite.is_unit and step.name != entry.id:
            key = key_of(entry) if test == entry.id else test
            is_wide = any(is_within(key, one) for one in suite.scopes)
            has_part = any(is_within(one, key) for one in suite.scopes)
            if has_part or (is_wide and suite.has_file(file_of(key))):
                indices.update(suite.owners[EVERYTHING])
        elif suite and (
            step.name == entry.id or (not entry.args and entry.paths[0] in suite.scopes)
        ):
            scope = key_of(entry) if test == entry.id else test
            inner = {
                shard.index
                for shard in planned.shards
                for share in shard.entries
                if share.step == at and (share.id == test or is_within(share.id, scope))
            }
            owners = (suite.owners[s] for s in scopes_of(scope) if s in suite.owners)
            indices.update(inner or next(owners))
    return tuple(shard.name for shard in planned.shards if shard.index in indices)
