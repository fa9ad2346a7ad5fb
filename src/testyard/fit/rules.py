"""What the requirements, and scripts' own headers, say about one stage."""

from collections.abc import Iterable

from msgspec import Struct

from testyard.core.config.catalog import Catalog
from testyard.core.model.entry import Entry
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import Stage
from testyard.core.model.units import count
from testyard.fit.assessment import Assessment, Fit, assess
from testyard.fit.demand import gpus_of
from testyard.fit.requirements import Requirement
from testyard.worker.ids import EVERYTHING, covers, may_cover_part


class Misfit(Struct, frozen=True):
    reason: str
    source: Source  # of the declaration
    requirement: Requirement | None = None  # None: a script's header

    def __str__(self) -> str:
        return f"{self.reason} ({self.source})" if self.requirement else self.reason


class FitRules:
    def __init__(self, catalog: Catalog, stage: Stage) -> None:
        self._requirements = catalog.requirements
        self._stage = stage
        self._assessed: dict[Requirement, Assessment] = {}
        self.gpus = gpus_of(stage, catalog.pool(stage))
        self.faults: list[UsageError] = []  # of the requirements consulted so far

    def assessment(self, requirement: Requirement) -> Assessment:
        if requirement not in self._assessed:
            try:
                found = assess(self._requirements.demand(requirement), self.gpus)
            except UsageError as error:
                self.faults.append(error)
                found = Assessment(Fit.UNKNOWN, error.message)
            self._assessed[requirement] = found
        return self._assessed[requirement]

    def misfit(self, entry: Entry, scopes: Iterable[str] = ()) -> Misfit | None:
        """Why no test of the entry fits, or none of these parts of it."""
        has = self._stage.gpus  # a stage that does not say proves nothing
        if entry.gpus is not None and has is not None and entry.gpus > has:
            reason = f"its GPU_COUNT asks for {count(entry.gpus, 'GPU')}, and the stage has {has}"
            return Misfit(reason, entry.source)
        if not self._requirements.all:
            return None
        found = [self.misfit_of(scope) for scope in scopes or entry.paths or (EVERYTHING,)]
        return found[0] if all(found) else None

    def misfit_of(self, scope: str) -> Misfit | None:
        return next(filter(None, map(self._misfit, self._requirements.covering(scope))), None)

    def inside(self, scopes: Iterable[str]) -> dict[str, Misfit]:
        """By pattern: what keeps out some of the tests that these scopes may hold."""
        scopes = list(scopes)
        found: dict[str, Misfit] = {}
        for requirement in self._requirements.all:
            for pattern in requirement.tests:
                touches = any(may_cover_part(pattern, s) or covers(pattern, s) for s in scopes)
                if touches and (misfit := self._misfit(requirement)):
                    found.setdefault(pattern, misfit)
        return found

    def _misfit(self, requirement: Requirement) -> Misfit | None:
        found = self.assessment(requirement)
        if found.verdict is Fit.CANNOT_FIT:
            return Misfit(found.reason, requirement.source, requirement)
        return None
