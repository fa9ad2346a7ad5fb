"""What each stage lists, for the rules of `testyard check`.

It reads the same config as the planner, but goes on past a fault, so that one run can report
them all. `checks` makes it, and hands it to its own rules and to those of `fit` and `serving`.
"""

from dataclasses import dataclass
from datetime import date

from testyard.core.config.entries import parse_line, read_script
from testyard.core.config.files import expand, shown
from testyard.core.config.hooks import FitRule
from testyard.core.config.lists import Block, unmet
from testyard.core.config.pools import facts_of
from testyard.core.config.project import ProjectConfig
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import Entry, Stage
from testyard.core.planning.waivers import Waivers


@dataclass(eq=False)
class Listing:
    stage: Stage
    blocks: list[Block]  # whether or not their conditions hold
    entries: list[Entry]  # those that hold, with repeats
    waiver_lines: list[Entry]  # whatever their scope
    waivers: Waivers  # in force
    is_whole: bool  # False if its list is missing or has a fault
    fit: FitRule

    @property
    def holds_everything(self) -> bool:
        return not (self.stage.has_entries or self.stage.command or self.stage.ctest)

    def root_of(self, line: Entry) -> str:
        return "." if self.stage.lists_files else self.stage.root_of(line.scopes[0])


class Listings:
    def __init__(self, config: ProjectConfig, today: date) -> None:
        self.config = config
        self.today = today
        files = config.list_files
        self.unreadable = [name for name in files if isinstance(files[name], UsageError)]
        self.lists = [one for named in config.lists.values() for one in named]
        self.faults = [one for one in files.values() if isinstance(one, UsageError)]
        self.faults += [error for one in self.lists for error in one.errors]
        self.waiver_files: dict[str, list[Entry]] = {}
        self.stages = [self._listing(stage) for stage in config.stages]

    @property
    def are_whole(self) -> bool:
        """Whether every list could be read, so that what none of them names is really unlisted."""
        return not self.unreadable and all(one.is_whole for one in self.stages)

    def entries(self) -> list[Entry]:
        """Every line of every list and stage, once."""
        blocks = {id(block): block for one in self.lists for block in one.blocks}
        blocks |= {id(block): block for one in self.stages for block in one.blocks}
        return list(dict.fromkeys(entry for block in blocks.values() for entry in block.entries))

    def _listing(self, stage: Stage) -> Listing:
        config = self.config
        blocks, is_whole = self._blocks(stage)
        facts = facts_of(stage, config.pool(stage))
        matching = (block for block in blocks if not unmet(block.constraints, facts))
        entries = [one for block in matching for one in block.entries if config.applies(one, stage)]
        lines = self._waiver_lines(stage)
        in_force = [entry for entry in entries if entry.skip is not None]
        in_force += [line for line in lines if config.applies(line, stage)]
        waivers, fit = Waivers(in_force, self.today), config.hooks.fit_rule(stage)
        return Listing(stage, blocks, entries, lines, waivers, is_whole, fit)

    def _blocks(self, stage: Stage) -> tuple[list[Block], bool]:
        config = self.config
        if stage.list:
            named = config.lists.get(stage.list, [])
            blocks = [block for one in named for block in one.blocks]
            return blocks, len(named) == 1 and not named[0].errors
        if stage.benchmarks:
            try:
                return list(config.blocks(stage)), True
            except UsageError as error:
                self.faults.append(error)
                return [], False
        definition, faults = config.definition(stage), len(self.faults)
        entries: list[Entry | None] = []
        sources = definition.settings["tests"].sources_of(stage.tests) if stage.tests else ()
        for text, source in zip(stage.tests, sources, strict=True):
            try:
                entries.append(parse_line(text, source))
            except UsageError as error:
                self.faults.append(error)
        for path in expand(config.root, stage.scripts):
            name = shown(path, config.root)
            try:
                entries.append(read_script(path, name))
            except UsageError as error:
                self.faults.append(error)
                entries.append(Entry(id=name, source=Source(name), paths=(name,)))
        block = Block(definition.source, (), tuple(filter(None, entries)))
        return [block], len(self.faults) == faults

    def _waiver_lines(self, stage: Stage) -> list[Entry]:
        if not (stage.waivers and stage.has_waivers):
            return []
        if stage.waivers not in self.waiver_files:
            try:
                lines = self.config.waiver_lines(stage)
            except UsageError as error:
                lines = [error]
            self.faults += [line for line in lines if isinstance(line, UsageError)]
            self.waiver_files[stage.waivers] = [line for line in lines if isinstance(line, Entry)]
        return self.waiver_files[stage.waivers]
