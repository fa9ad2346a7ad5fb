"""Which stages run which cases, and whether their pools can."""

from collections import defaultdict
from collections.abc import Iterator

from testyard.checks.lists.listing import Listings
from testyard.checks.lists.wording import some_of
from testyard.core.executors import executor_of
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import CONFIG, Pool, Stage
from testyard.features import features_of
from testyard.serving.gates import rules_for
from testyard.serving.model import Case


class Uses:
    def __init__(self, listings: Listings) -> None:
        self._catalog = catalog = listings.catalog
        self._is_whole = not listings.unreadable and all(one.is_whole for one in listings.stages)
        self._stages: dict[str, list[Stage]] = defaultdict(list)  # by the case's id
        self._cases: list[Case] = []
        self.faults: list[UsageError] = []
        for listing in listings.stages:
            try:
                if listing.stage.benchmarks and not listing.is_whole:
                    catalog.blocks(listing.stage)  # for its error
                for entry in listing.entries:
                    if case := features_of(catalog).serving.case_of(entry, listing.stage):
                        self._stages[case.id].append(listing.stage)
                        self._cases.append(case)
            except UsageError as error:
                self.faults.append(error)
        for entry in (one for one in listings.entries() if "::test_e2e[" in one.id):
            try:
                self._cases += features_of(catalog).serving.named(entry.id, entry.source)
            except UsageError as error:
                self.faults.append(error)
        self.files = dict.fromkeys(case.source.path for case in self._cases)  # referred to

    def misplaced(self, cases: list[Case]) -> Iterator[Diagnostic]:
        """An error where a stage would run it so, and a warning where none could."""
        top = features_of(self._catalog).serving.documents[cases[0].source.path].top
        gpus, size = (
            top.source_of("metadata", "supported_gpus"),
            top.source_of("hardware", "gpus_per_node"),
        )
        wanted = " or ".join(cases[0].supported_gpus)
        pools: list[Pool] = []
        for case in cases:
            for stage in self._stages[case.id]:
                pools.append(pool := self._catalog.pool(stage))
                where = f"the pool {pool.name} of the stage {stage.name} has"
                if not case.runs_on(pool.gpu):
                    message = f"the config is for {wanted}, and {where} {pool.gpu}"
                    yield Diagnostic("missing-gpu", Level.ERROR, gpus, message, stage.name)
                needed = case.gpus_per_node if executor_of(pool).spans_nodes else case.gpus_used
                if pool.gpus_per_node is not None and needed > pool.gpus_per_node:
                    message = f"it takes {needed} GPUs a node, and {where} {pool.gpus_per_node}"
                    yield Diagnostic("missing-gpu", Level.ERROR, size, message, stage.name)
        known = sorted({pool.gpu for pool in self._catalog.pools.values() if pool.gpu})
        if known and not pools and not any(map(cases[0].runs_on, known)):
            message = f"the config is for {wanted}, and the pools have only {some_of(known)}"
            yield Diagnostic("missing-gpu", Level.WARNING, gpus, message)

    def unused(self, file: str) -> Iterator[Diagnostic]:
        if (
            self._catalog.has_config
            and self._is_whole
            and not self.faults
            and file not in self.files
        ):
            message = "no stage's benchmarks and no list's test id refer to this config"
            yield Diagnostic("unused-config", Level.WARNING, Source(file), message)

    def idle_limits(self) -> Iterator[Diagnostic]:
        shelf = features_of(self._catalog).serving
        names = (name for name in (*shelf.all_files(), *self.files) if shelf.is_read(name))
        cases = [case for name in names for case in shelf.cases(name)]
        for rule in shelf.perf.limit:
            if not any(rules_for(case, [rule]) for case in cases):
                message = f"the limit for cases = {rule.cases!r} matches no case"
                yield Diagnostic("unmatched-limit", Level.WARNING, Source(CONFIG), message)
