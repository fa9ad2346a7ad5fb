"""Holds the imported stages against the tree's lists, so that an empty stage surprises no one."""

from collections.abc import Iterator
from pathlib import Path

from testyard.core.config.files import expand, shown
from testyard.core.config.lists import TestList, read_lists, unmet
from testyard.core.config.pools import facts_of
from testyard.core.model.errors import UsageError
from testyard.core.model.units import count
from testyard.importers.result import Imported, some_of


def list_notes(root: Path, patterns: tuple[str, ...], imported: Imported) -> Iterator[str]:
    lists: dict[str, TestList] = {}
    faults: list[UsageError] = []
    for path in expand(root, patterns):
        try:
            lists |= {one.name: one for one in read_lists(path, shown(path, root))}
        except UsageError as error:
            faults.append(error)
    faults += (error for one in lists.values() for error in one.errors)
    if faults:
        first = f"{faults[0].source}: {faults[0].message}"
        yield f"The lists have {count(len(faults), 'fault')}, such as {first}."
    named = {stage.list for stage in imported.stages if stage.list}
    if missing := sorted(named - lists.keys()):
        yield (
            f"The tree lacks {count(len(missing), 'list')}, whose stages cannot be planned: "
            f"{some_of(missing, 3)}."
        )
    empty = [
        stage.name
        for stage in imported.stages
        if stage.list in lists
        for facts in [facts_of(stage, imported.pools[stage.pool])]
        if all(unmet(block.constraints, facts) for block in lists[stage.list].blocks)
    ]
    if empty:
        yield (
            f"No block of the list matches {count(len(empty), 'stage')}: {some_of(empty)}. "
            "See why with: testyard which --stage NAME"
        )
    if unused := sorted(lists.keys() - named):
        yield f'No stage runs {some_of(unused)}. To run one, add a stage with list = "NAME".'
