"""Serving as the planner's source of steps. The methods are those of the core's `StepSource`."""

import contextlib
from collections.abc import Iterator, Sequence

from msgspec import structs

from testyard.core.config.hooks import Baselines
from testyard.core.executors import executor_of
from testyard.core.model.errors import UsageError
from testyard.core.model.metrics import Thresholds
from testyard.core.model.plan import StagePlan
from testyard.core.model.request import Request
from testyard.core.model.results import Remark, Severity
from testyard.core.model.stage import Entry, Stage
from testyard.serving.cases import Case
from testyard.serving.configs import ServingConfigs, name_in
from testyard.serving.roles import lay_out
from testyard.serving.settings import require_engine
from testyard.serving.thresholds import idle_limits, thresholds_of
from testyard.worker.job import ServingStep, Step


class BenchmarkSteps:
    def __init__(self, configs: ServingConfigs) -> None:
        self._configs = configs
        self._config = configs.project
        self._cases: dict[tuple[str, str], Case] = {}  # by the names of stage and step

    def sized(self, stage: Stage) -> Stage:
        """As large as its largest case, for selectors and reports. Each shard is sized apart."""
        config, configs = self._config, self._configs
        if stage.engine:
            source = config.definition(stage).source_of("engine")
            require_engine(stage.engine, configs.engines, source)
        with contextlib.suppress(UsageError):  # it concerns only those who plan this stage
            blocks = config.blocks(stage) if stage.benchmarks else ()
            entries = (entry for block in blocks for entry in block.entries)
            cases = [case for entry in entries if (case := configs.case_of(entry, stage))]
            if cases and not executor_of(config.pool(stage)).spans_nodes:
                return structs.replace(stage, nodes=1, gpus=max(one.gpus_used for one in cases))
            if largest := max(cases, key=lambda case: case.gpus_held, default=None):
                return structs.replace(stage, nodes=largest.nodes, gpus=largest.gpus_held)
        return stage

    def entries(self, line: Entry) -> list[Entry]:
        """The line is FILE or FILE::CASE, and may carry markers."""
        cases = self._configs.matching(line)
        return [structs.replace(line, id=case.id, paths=(case.id,), args=()) for case in cases]

    def waivers(self, line: Entry, stage: Stage) -> list[Entry]:
        """One of TensorRT-LLM's ids waives a case that the stage names by its file."""
        name = line.may_name_benchmark and name_in(line.id)
        entries = self._config.entries(stage) if name else ()
        cases = (self._configs.case_of(entry, stage) for entry in entries)
        ids = [case.id for case in cases if case and case.name == name]
        return [structs.replace(line, id=one, paths=(one,)) for one in ids] or [line]

    def step(self, entry: Entry, stage: Stage, timeout: float, request: Request) -> Step | None:
        if not (case := self._configs.case_of(entry, stage)):
            return None
        serving = lay_out(case, self._configs, self._configs.engine_name(stage), request.submission)
        self._cases[stage.name, entry.id] = case
        return ServingStep(entry.id, timeout, serving)

    def thresholds(
        self, stage: Stage, steps: Sequence[Step], baselines: Baselines
    ) -> dict[str, Thresholds]:
        return {
            step.name: thresholds_of(case, step.serving, stage, self._configs, baselines)
            for step, case in self._with_cases(stage, steps)
        }

    def remarks(self, planned: StagePlan) -> Iterator[Remark]:
        gpu = self._config.gpu_of(planned.pool)
        for step, case in self._with_cases(planned.config, planned.steps):
            if message := case.misplacement(gpu):
                yield Remark(Severity.NOTE, message, planned.name)
            for metric in idle_limits(case, step.serving, self._configs.perf.limit):
                message = f"{case.name} does not measure {metric}, so its limit gates nothing"
                yield Remark(Severity.NOTE, message, planned.name)

    def _with_cases(self, stage: Stage, steps: Sequence[Step]) -> list[tuple[ServingStep, Case]]:
        own = (step for step in steps if isinstance(step, ServingStep))
        return [(step, self._cases[stage.name, step.name]) for step in own]
