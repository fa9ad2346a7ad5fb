"""Where else the tests that are unfit on a stage are listed, on stages selected or not."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from testyard.core.config.catalog import Catalog
from testyard.core.config.hooks import FitRule
from testyard.core.model.errors import UsageError
from testyard.core.model.refuge import Refuge
from testyard.core.model.stage import Stage, in_project
from testyard.worker.ids import EVERYTHING, scopes_of

_Lister = tuple[FitRule, str]  # a stage's rules, and one of its roots


class Refuges:
    """Scopes are relative to the project here. No list is read until a test is unfit."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @cached_property
    def _listed(self) -> dict[str, list[tuple[_Lister, str]]]:
        listed = defaultdict(list)
        for stage in self._catalog.stages:
            rules = self._catalog.hooks.fit_rule(stage)
            with contextlib.suppress(UsageError):  # a list that cannot be read takes no test
                for root, scope in self._scopes(stage, rules):
                    listed[in_project(scope, root)].append(((rules, root), scope))
        return listed

    @cached_property
    def _inside(self) -> dict[str, list[str]]:
        inside = defaultdict(list)
        for path in self._listed:
            for outer in scopes_of(path):
                inside[outer].append(path)
        return inside

    def _scopes(self, stage: Stage, rules: FitRule) -> Iterator[tuple[str, str]]:
        if not (stage.is_command or stage.list or stage.tests or stage.lists_files):
            yield stage.root, EVERYTHING
        for entry in self._catalog.entries(stage):
            scopes = entry.paths or (EVERYTHING,)
            if entry.gpus is None or not rules.misfit(entry):
                yield from ((stage.root_of_test(scopes[0]), scope) for scope in scopes)

    def near(self, scopes: Iterable[str]) -> tuple[Refuge, ...]:
        """Those that list something around or within these scopes."""
        paths = {path for one in scopes for path in (*scopes_of(one), *self._inside.get(one, ()))}
        held: dict[_Lister, set[str]] = defaultdict(set)
        for path in sorted(paths):
            for (rules, root), scope in self._listed.get(path, ()):
                if not rules.misfit_of(scope):
                    held[rules, root].add(scope)
        found = (
            Refuge(root, tuple(sorted(own)), tuple(rules.inside(own)))
            for (rules, root), own in held.items()
        )
        return tuple(dict.fromkeys(found))

    def take_only_part(self, scope: str) -> bool:
        """Then only collecting it can tell whether one of its tests fits nowhere."""
        near = self.near([scope])
        takes_some = any(refuge.takes_some(scope) for refuge in near)
        return takes_some and not any(refuge.takes_all(scope) for refuge in near)
