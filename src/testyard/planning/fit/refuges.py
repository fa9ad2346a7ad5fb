"""Where else the tests that are unfit on a stage are listed, on stages selected or not."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from testyard.catalog.catalog import Catalog
from testyard.model.errors import UsageError
from testyard.model.refuge import Refuge, in_project
from testyard.model.stage import Stage
from testyard.planning.fit.rules import FitRules
from testyard.worker.ids import EVERYTHING, scopes_of


def refuges_for(catalog: Catalog, scopes: Iterable[str]) -> tuple[Refuge, ...]:
    """Only those that bear on these scopes, which are relative to the project."""
    wanted = set(scopes)
    around = {outer for scope in wanted for outer in scopes_of(scope)}
    found: list[Refuge] = []
    for stage in catalog.stages if wanted else ():
        rules = FitRules(catalog, stage)
        by_root = defaultdict(list)
        with contextlib.suppress(UsageError):  # a list that cannot be read shelters nothing
            for root, scope in _listed(catalog, stage, rules):
                path = in_project(scope, root)
                is_near = path in around or not wanted.isdisjoint(scopes_of(path))
                if is_near and not rules.misfit_of(scope):
                    by_root[root].append(scope)
        found += (
            Refuge(root, tuple(sorted(set(held))), tuple(rules.inside(held)))
            for root, held in by_root.items()
        )
    return tuple(dict.fromkeys(found))


def _listed(catalog: Catalog, stage: Stage, rules: FitRules) -> Iterator[tuple[str, str]]:
    if not (stage.is_command or catalog.blocks(stage) or stage.list):
        yield stage.root, EVERYTHING
    for entry in catalog.entries(stage):
        scopes = entry.paths or (EVERYTHING,)
        if entry.gpus is None or not rules.misfit(entry):
            yield from ((stage.root_of_test(scopes[0]), scope) for scope in scopes)
