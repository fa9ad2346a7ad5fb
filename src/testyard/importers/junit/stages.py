"""Says which stage and hardware a report is filed under. Under any other, no run would find it."""

import re
from collections.abc import Collection

from msgspec import structs

from testyard.core.config.catalog import Catalog
from testyard.core.model.errors import UsageError, suggest
from testyard.core.model.plan import StagePlan
from testyard.core.model.run import Purpose
from testyard.core.model.stage import FoundGpus, Pool, Stage, hardware_of


class Stages:
    def __init__(self, catalog: Catalog, stored_hardware: Collection[str]) -> None:
        self._catalog = catalog
        self._by_name = {name: one for one in catalog.stages for name in one.shard_names}
        self._by_name |= {one.name: one for one in catalog.stages}
        kinds = {*stored_hardware, *map(self._hardware, catalog.stages)}
        self._kinds = {kind.casefold(): kind for kind in kinds}
        self.notes: dict[str, None] = {}

    def place(self, name: str | None, hardware: str | None, suite: str) -> StagePlan:
        """A stage of a plan, without shards. `suite` is the name that the report gives itself."""
        stage = self._named(name, hardware) if name else self._only(hardware, suite)
        pool = self._catalog.pool(stage)
        if hardware and not self._runs_on(stage, hardware):
            return self._elsewhere(stage, self._kinds.get(hardware.casefold(), hardware))
        devices = (stage.gpus or 0) // stage.nodes
        if stage.gpus is None and pool.found and not stage.is_command:
            devices = pool.found.count
        return StagePlan(config=stage, pool=pool, reason=Purpose.IMPORTED, devices=devices)

    def _hardware(self, stage: Stage) -> str:
        return hardware_of(stage, self._catalog.pool(stage))

    def _runs_on(self, stage: Stage, hardware: str) -> bool:
        pool = self._catalog.pool(stage)
        names = (self._hardware(stage), pool.name, pool.gpu or "", *pool.aliases)
        return hardware.casefold() in map(str.casefold, names)

    def _find(self, name: str) -> Stage | None:
        return self._by_name.get(name) or self._by_name.get(re.sub(r"-\d+$", "", name))

    def _named(self, name: str, hardware: str | None) -> Stage:
        if stage := self._find(name):
            return stage
        if not hardware:
            fix = f"{suggest(name, self._by_name)} Or keep the name, and give --hardware."
            raise UsageError(f"there is no stage or shard {name!r}", fix)
        self.notes[f"there is no stage {name!r}, so no run will continue its history"] = None
        return Stage(name=name)

    def _only(self, hardware: str | None, suite: str) -> Stage:
        if suite in self._by_name:  # as `--junit` writes it
            return self._by_name[suite]
        stages = [one for one in self._catalog.stages if one.kind != "build"]
        stages = [one for one in stages if hardware and self._runs_on(one, hardware)] or stages
        if len(stages) == 1:
            return stages[0]
        fix = "Give --stage, or {stage} in the path. " + suggest("", (one.name for one in stages))
        raise UsageError("it is unclear which stage the reports are of", fix)

    def _elsewhere(self, stage: Stage, hardware: str) -> StagePlan:
        if stage.name in self._by_name:
            own = self._hardware(stage)
            note = f"{stage.name} runs on {own!r} here, and takes no estimates from {hardware!r}"
            self.notes[note] = None
        counted = re.match(r"(?:simulated )?(\d{1,5})x ", hardware)
        is_cpu = hardware.casefold().partition(" ")[0] == "cpu"
        gpus = int(counted[1]) if counted else 0 if is_cpu else stage.gpus or 1
        # `hardware_of` names such a stage after what its pool turned out to have.
        stage = structs.replace(stage, gpus=None, nodes=1, command=None, dockerfile=None)
        pool = Pool(name=hardware, found=FoundGpus(hardware, gpus))
        return StagePlan(config=stage, pool=pool, reason=Purpose.IMPORTED, devices=gpus)
