"""Says which condition keeps a list's entries off a stage, for `which` and for a run's page."""

from collections.abc import Iterator, Sequence

from testyard.core.config.lists import Block, unmet
from testyard.core.config.pools import facts_of
from testyard.core.config.project import ProjectConfig
from testyard.core.model.errors import Source
from testyard.core.model.plan import Unmatched
from testyard.core.model.stage import Stage


def mismatch_of(config: ProjectConfig, block: Block, stage: Stage) -> tuple[Source, str] | None:
    facts = facts_of(stage, config.pool(stage))
    if not (failed := unmet(block.constraints, facts)):
        return None
    return failed[0].source, "; ".join(f"needs {one}, has {facts[one.key]}" for one in failed)


def unmatched_entries(config: ProjectConfig, stages: Sequence[Stage]) -> tuple[Unmatched, ...]:
    """Each entry is told once, for the stage on which it misses the fewest conditions."""
    held: set[str] = set()
    missed: list[Unmatched] = []
    for stage in (one for one in stages if one.list or one.tests):
        for block in config.blocks(stage):
            if found := mismatch_of(config, block, stage):
                missed.append(Unmatched(stage.name, *found, tuple(e.id for e in block.entries)))
                continue
            for entry in block.entries:
                if entry.platform is None or config.applies(entry, stage):
                    held.add(entry.id)
                else:
                    reason = f"is for {entry.platform}"
                    missed.append(Unmatched(stage.name, entry.source, reason, (entry.id,)))

    def untold() -> Iterator[Unmatched]:
        for one in sorted(missed, key=lambda one: one.reason.count(";")):
            if ids := tuple(name for name in one.ids if name not in held):
                held.update(ids)
                yield Unmatched(one.stage, one.source, one.reason, ids)

    return tuple(untold())
