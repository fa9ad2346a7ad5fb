"""The places where a feature takes part in reading a config and in planning.

The core imports no feature. `testyard.features` implements `Hooks` and hands it to the config,
through which the planner reaches it too. Serving is the source of steps, and fit extends the rule.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from testyard.core.model.errors import Source, UsageError
from testyard.core.model.history import History
from testyard.core.model.metrics import PastValue, Thresholds
from testyard.core.model.plan import StagePlan
from testyard.core.model.request import Request
from testyard.core.model.results import Remark
from testyard.core.model.stage import Entry, Stage
from testyard.core.model.units import count
from testyard.worker.job import Step

HistoryOf = Callable[[str], History]  # by hardware


class Hooks(Protocol):
    tables: tuple[str, ...]  # those of `testyard.toml` that belong to features

    def check_tables(self) -> None:
        """Raises the first fault of those tables. The config has read no stage by then."""

    @property
    def step_source(self) -> "StepSource":
        """Asking for it imports the feature, so the core asks only where a stage needs it."""

    @property
    def has_requirements(self) -> bool:
        """Whether the kind of a stage's GPUs can decide which tests it runs."""

    def fit_rule(self, stage: Stage) -> "FitRule": ...

    def fit_remarks(self, stages: Sequence[StagePlan], history_of: HistoryOf) -> dict[str, Remark]:
        """By stage: a warning about tests that run there, and may not fit."""


class Baselines(Struct, frozen=True):
    """What the metrics of a run are held against."""

    past_values: Callable[[str, str], Sequence[PastValue]]  # by settings and metric, oldest first
    merged: bool = False  # what the run tests is merged already


class StepSource(Protocol):
    """Makes the steps of entries that are neither pytest tests nor scripts: the benchmarks."""

    def sized(self, stage: Stage) -> Stage:
        """Checks a stage that has `engine` or `benchmarks`, and fills in its GPUs and nodes."""

    def entries(self, line: Entry) -> list[Entry]:
        """What a line of a stage's `benchmarks` stands for."""

    def waivers(self, line: Entry, stage: Stage) -> list[Entry]:
        """The waiver under the ids of those entries, if it calls them by another name."""

    def step(self, entry: Entry, stage: Stage, timeout: float, request: Request) -> Step | None:
        """None if the entry is an ordinary test after all."""

    def thresholds(
        self, stage: Stage, steps: Sequence[Step], baselines: Baselines
    ) -> dict[str, Thresholds]:
        """By the name of each of its own steps: the limits of what the step measures."""

    def remarks(self, planned: StagePlan) -> Iterable[Remark]: ...


class Misfit(Struct, frozen=True):
    """Why a test is left out of a stage, and the line that declares its need."""

    reason: str
    source: Source

    def __str__(self) -> str:
        return self.reason


class FitRule:
    """Says which tests one stage cannot hold. On its own it knows only scripts' `GPU_COUNT`."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.faults: list[UsageError] = []  # of the declarations consulted so far

    def misfit(self, entry: Entry, scopes: Iterable[str] = ()) -> Misfit | None:
        """Why no test of the entry fits, or none of these parts of it."""
        has = self._stage.gpus  # a stage that does not say proves nothing
        if entry.gpus is not None and has is not None and entry.gpus > has:
            reason = f"its GPU_COUNT asks for {count(entry.gpus, 'GPU')}, and the stage has {has}"
            return Misfit(reason, entry.source)
        found = [self.misfit_of(scope) for scope in scopes or entry.scopes]
        return found[0] if all(found) else None

    def misfit_of(self, scope: str) -> Misfit | None:
        """Why no test in the scope fits."""
        return None

    def inside(self, scopes: Iterable[str]) -> Mapping[str, Misfit]:
        """By pattern: what keeps out some of the tests that these scopes may hold."""
        return {}
