"""What the requirements say about one stage."""

from collections.abc import Iterable

from testyard.core.config.hooks import FitRule, Misfit
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import Stage
from testyard.fit.assessment import Assessment, Fit, assess
from testyard.fit.demand import gpus_of
from testyard.fit.requirements import Requirement, Requirements
from testyard.worker.ids import covers, may_cover_part


class UnmetRequirement(Misfit, frozen=True):
    requirement: Requirement

    def __str__(self) -> str:
        return f"{self.reason} ({self.source})"


class RequirementRule(FitRule):
    def __init__(self, requirements: Requirements, stage: Stage) -> None:
        super().__init__(stage)
        self._requirements = requirements
        self._assessed: dict[Requirement, Assessment] = {}
        self.gpus = gpus_of(stage, requirements.catalog.pool(stage))

    def assessment(self, requirement: Requirement) -> Assessment:
        if requirement not in self._assessed:
            try:
                found = assess(self._requirements.demand(requirement), self.gpus)
            except UsageError as error:
                self.faults.append(error)
                found = Assessment(Fit.UNKNOWN, error.message)
            self._assessed[requirement] = found
        return self._assessed[requirement]

    def misfit_of(self, scope: str) -> Misfit | None:
        return next(filter(None, map(self._misfit, self._requirements.covering(scope))), None)

    def inside(self, scopes: Iterable[str]) -> dict[str, Misfit]:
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
            return UnmetRequirement(found.reason, requirement.source, requirement)
        return None
