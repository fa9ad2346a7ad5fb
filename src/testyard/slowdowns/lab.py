"""Runs one test at any commit, from a private checkout, through the engine."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct, structs

from testyard.core.config.catalog import Catalog
from testyard.core.engine.start import Origin, Starter
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.request import Request, Selection
from testyard.core.model.run import BISECTION_PREFIX, Purpose
from testyard.core.model.stage import Stage, hardware_of, in_project
from testyard.core.store.database import StoreError
from testyard.core.store.runs import Alongside
from testyard.core.workspace.checkout import revert
from testyard.core.workspace.project import Project
from testyard.slowdowns.bisection import Bisection, Question, Sample
from testyard.worker.ids import is_within, without_variant
from testyard.worker.job import VERIFY


class Unmeasurable(UsageError):
    """The commit is at fault, so trying again would not help."""


class Lab(Struct, frozen=True, kw_only=True):
    starter: Starter
    admit: Callable[[Plan], Plan] = lambda plan: plan
    # Today's config and lists, for the commits from before a stage was configured.
    lent: tuple[str, ...] = ()

    @contextlib.contextmanager
    def checkout(
        self, commit: str, stage: str | None = None, without: str | None = None
    ) -> Iterator[tuple[Project, Catalog]]:
        starter = self.starter
        with starter.private_checkout(commit) as top:
            root = top / starter.home.root.relative_to(starter.folder)
            with _blaming_the_commit(top):
                if without:
                    revert(top, without)
                root.mkdir(parents=True, exist_ok=True)
                catalog = starter.read_config(root)
                if not catalog.has_config or (stage and not _stage_of(catalog, stage)):
                    self._lend(root)
                    catalog = starter.read_config(root)
                starter.complete(top, catalog.checkout)
                catalog = starter.read_config(root)
            yield Project(root), catalog

    def _lend(self, root: Path) -> None:
        for name in self.lent:
            if (root / name).resolve().is_relative_to(root.resolve()):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.starter.home.root / name, root / name)

    def launch(self, bisection: Bisection, sample: Sample, alongside: Alongside) -> None:
        question = bisection.question
        without = sample.suspect if sample.is_reverted else None
        with self.checkout(sample.commit, question.stage, without) as (source, catalog):
            with _blaming_the_commit(source.top or source.root):
                plan = self.admit(self._plan_of(catalog, question))
            # Untrusted, so that an old commit teaches no estimate and lends no pass.
            change = f"{BISECTION_PREFIX}{bisection.id}"
            origin = Origin(Purpose.BISECTION, trusted=False, change=change)
            self.starter.start(plan, source, catalog.checkout, None, origin, alongside)

    def _plan_of(self, catalog: Catalog, question: Question) -> Plan:
        if not (stage := _stage_of(catalog, question.stage)):
            raise UsageError(f"it has no stage {question.stage}")
        if (hardware := hardware_of(stage, catalog.pool(stage))) != question.hardware:
            raise UsageError(f"its {stage.name} runs on {hardware}, not on {question.hardware}")
        return self.plan(catalog, stage, question.test, question.request)

    def plan(self, catalog: Catalog, stage: Stage, test: str, request: Request) -> Plan:
        """Of that test alone, even if it is waived: people waive what has become slow."""
        name = without_variant(test)
        is_whole = stage.is_command or test == VERIFY
        targets = () if is_whole else (in_project(name, stage.root_of_test(name)),)
        # The engine lets a bisection reuse only its own builds.
        flags = Selection(stage_list=(stage.name,), reuse_test=bool(stage.needs))
        request = structs.replace(request, targets=targets, retries=0)
        for waived in (False, True):
            request = structs.replace(request, selection=structs.replace(flags, waived=waived))
            planner = self.starter.planner(catalog, request)
            planned = planner.plan_stage(stage)
            if planned.shards and not _is_waived(planned, name):
                return planner.plan()
        raise UsageError(f"{stage.name} does not run {test}")


def _is_waived(stage: StagePlan, test: str) -> bool:
    suites = stage.suites
    return any(m.waived is not None and is_within(test, m.scope) for s in suites for m in s.marks)


def _stage_of(catalog: Catalog, name: str) -> Stage | None:
    return next((stage for stage in catalog.stages if stage.name == name), None)


@contextlib.contextmanager
def _blaming_the_commit(top: Path) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except UsageError as error:
        raise Unmeasurable(str(error).replace(f"{top}/", "").split("\n")[0]) from None
