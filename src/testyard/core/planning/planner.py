"""Makes the plan: a pure function of the config, the request, the changed paths and history.

`selection.py` chooses the stages, `steps.py` turns each one's entries into steps, and `shards.py`
cuts those into shards. The engine stores the plan and carries it out.
"""

import os
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial

from msgspec import structs

from testyard.core.config.hooks import Baselines, HistoryOf
from testyard.core.config.project import ProjectConfig
from testyard.core.config.reuse import missing_paths
from testyard.core.config.stages import stages_before
from testyard.core.executors import executor_of, with_resources
from testyard.core.model.errors import UsageError
from testyard.core.model.metrics import Thresholds
from testyard.core.model.plan import (
    FittingTests,
    Plan,
    Shard,
    StagePlan,
    fits_somewhere,
    unfit_everywhere,
)
from testyard.core.model.request import Request, Selection
from testyard.core.model.results import Outcome, Remark, Severity, partial_because
from testyard.core.model.stage import Pool, Stage, as_id, hardware_of, in_project
from testyard.core.model.units import count, format_duration
from testyard.core.planning import ctest
from testyard.core.planning.conditions import unmatched_entries
from testyard.core.planning.fallback import with_fallbacks
from testyard.core.planning.selection import Choice, StageSelector
from testyard.core.planning.shards import StageCosts, cut_into_shards
from testyard.core.planning.steps import Draft, FitIndex, StepBuilder
from testyard.core.planning.units import cut_into_units
from testyard.core.planning.waivers import WaiverCache
from testyard.worker.gpus import VISIBLE, names_in
from testyard.worker.ids import EVERYTHING
from testyard.worker.job import ServingStep, Step

_OVERRIDES = {
    "python": "--python",
    "timeout": "--timeout",
    "retries": "--retries",
    "install": "--install-mode",
}


class Planner:
    def __init__(
        self,
        config: ProjectConfig,
        request: Request,
        history_of: HistoryOf,
        today: date,
        baselines: Baselines | None = None,
    ) -> None:
        """Without `baselines`, benchmarks are only measured: none has a limit or feeds one."""
        self._baselines = baselines
        self._config = config
        self._request = request
        self._history_of = history_of
        self._waivers = WaiverCache(config, today)
        self._stages = {stage.name: stage for stage in config.stages}
        self._given_names = {name for stage in config.stages for name in stage.shard_names}
        self._secrets = config.secrets
        self._planned: dict[str, StagePlan] = {}
        self._dropped_by_paths: list[str] = []
        self._unselected: dict[str, str] = {}
        self._unfit: dict[str, dict[str, list[str]]] = {}  # by stage, as its builder found
        self._fit_index = FitIndex(config)

    def selected(self, changed: Sequence[str] | None = None) -> dict[str, StagePlan]:
        """The stages that the flags and the path rules choose, without those that they need."""
        selector = StageSelector(self._config, self._request.selection, changed, self._shard_names)
        choices = selector.select()
        self._dropped_by_paths = [name for name in selector.dropped_by_paths if name not in choices]
        others = (stage for stage in self._config.stages if stage.name not in choices)
        self._unselected = {stage.name: selector.why_not(stage) for stage in others}
        return {
            name: self._narrowed(self.plan_stage(self._stages[name]), choice)
            for name, choice in choices.items()
        }

    def plan(self, changed: Sequence[str] | None = None, only_to_show: bool = False) -> Plan:
        """A plan that is only shown may hold stages with a `todo`."""
        self._config.check_pools()
        request = self._request
        chosen = self.selected(changed)
        if request.names_tests:
            chosen = {name: one for name, one in chosen.items() if one.shards or one.left_out}
        deselected = ctest.deselected(chosen, request)
        chosen = {name: one for name, one in chosen.items() if name not in deselected}
        if request.selection.debug and sum(len(one.shards) for one in chosen.values()) != 1:
            fix = "Name one stage with --stage-list, or one shard if it has several."
            raise UsageError("--debug keeps one allocation, so it takes exactly one shard", fix)
        pools = self._config.pools
        placed = [with_fallbacks(one, pools, self._stages) for one in self._with_needs(chosen)]
        stages = tuple(stage for stage, _ in placed)
        if not only_to_show:
            self._refuse_unfinished(stages)
        if request.install_mode and not any(one.config.install for one in stages):
            fix = f'Add install = "{request.install_mode}" to the stages that should install.'
            raise UsageError("--install-mode overrides install, which no selected stage sets", fix)
        if not any(stage.shards or stage.left_out for stage in stages):
            self._check_emptiness(stages)

        on_fit = self._config.hooks.fit_remarks(stages, self._history_of)
        remarks = [r for one in stages for r in (*self._remarks(one), on_fit.get(one.name)) if r]
        remarks += (note for _, notes in placed for note in notes)
        remarks += self._overrides(stages)
        for name in (name for name in deselected if name not in chosen):
            why = f"it is left out, since {deselected[name]}"
            remarks.append(Remark(Severity.NOTE, why, name))
        fitting = self._fitting_elsewhere(stages)
        remarks += (one for stage in stages for one in self._unfit_everywhere(stage, fitting))
        if dropped := [name for name in self._dropped_by_paths if name not in chosen]:
            what = count(len(dropped), "stage") if stages else "every stage, so nothing is to run"
            remarks.append(Remark(Severity.NOTE, f"path rules (skip_when_only) left out {what}"))

        roots = {".", *(r for one in stages for r in (one.config.root, *one.config.roots.values()))}
        targets = {t: tuple(sorted({as_id(t, root) for root in roots})) for t in request.targets}
        for stage in (one.config for one in stages if one.config.ctest):
            targets = {t: (*ids, *ctest.names_in(stage, [t])) for t, ids in targets.items()}
        return Plan(
            request=request,
            stages=stages,
            remarks=tuple(remarks),
            targets=targets,
            fitting=fitting,
            unselected={name: why for name, why in self._unselected.items() if name not in chosen},
            unmatched=unmatched_entries(self._config, [one.config for one in stages]),
        )

    def plan_stage(self, stage: Stage) -> StagePlan:
        if stage.name not in self._planned:
            self._planned[stage.name] = self._plan_stage(stage, self._request)
        return self._planned[stage.name]

    def _plan_stage(self, stage: Stage, request: Request) -> StagePlan:
        self._config.check_root(stage)
        for error in missing_paths(self._config.definition(stage).settings, self._config.root):
            raise error
        self._config.check_named_gpus(stage)
        pool = self._config.pool(stage)
        stage = _with_overrides(stage, request)
        history = self._history_of(hardware_of(stage, pool))
        builder = StepBuilder(self._config, stage, request, self._fit_index, self._waivers, history)
        self._unfit[stage.name] = builder.unfit
        durations = self._config.durations(stage)
        costs_of = partial(StageCosts, stage, history=history, durations=durations)
        slots, devices = _slots_and_devices(stage, pool, request)
        drafts, cut = (
            builder.drafts,
            partial(cut_into_units, self._config.root, stage.name, history),
        )
        drafts = [unit for one in drafts for unit in cut(one)] if stage.has_units else drafts
        queued = slots > 1 and not request.exact_shards and _may_pull(stage, drafts)
        steps, shards, measured = cut_into_shards(stage, drafts, costs_of, slots, queued)
        shards = self._with_free_names(stage, shards)
        wants_list = any("{list_file}" in arg for arg in stage.args)
        planned = StagePlan(
            config=stage,
            pool=pool,
            reason="",
            steps=steps,
            shards=shards,
            queued=queued and 1 < len(shards) <= slots,
            measured=measured,
            devices=devices,
            left_out=tuple(builder.left_out),
            needs=stage.needs,
            listed=tuple(entry.id for entry in builder.entries if wants_list),
            planned_from=self._config.own_files if stage.has_units else (),
            thresholds=self._thresholds(stage, steps),
            masked=tuple(sorted(self._secrets - {*stage.secrets, *stage.env})),
        )
        return with_resources(planned)

    def _with_free_names(self, stage: Stage, shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        """Numbers pass over the names that other stages have given their shards."""
        taken = self._given_names
        if stage.shard_names or taken.isdisjoint(shard.name for shard in shards):
            return shards
        names = (n for n in stage.names_of_shards(len(shards) + len(taken)) if n not in taken)
        return tuple(structs.replace(shard, name=next(names)) for shard in shards)

    def _overrides(self, stages: Sequence[StagePlan]) -> Iterator[Remark]:
        """What makes a run partial, apart from its selection and its arguments."""
        request, start = self._request, self._config.start
        yield from (partial_because(f"{name} is set") for name in request.inherited)
        if start not in (None, ".") and not request.targets:
            yield partial_because(f"it starts in {start}, and pytest collects only that folder")
        for planned in stages:
            own = self._stages[planned.name]
            for key, flag in _OVERRIDES.items():
                before, now = getattr(own, key), getattr(planned.config, key)
                is_same = before == now or (key == "python" and self._names_python(before, now))
                if key in self._config.definition(own).settings and not is_same:
                    yield partial_because(f"{flag} overrides the stage's {key}", own.name)

    def _names_python(self, name: str | None, path: str) -> bool:
        """As a path to it or to its environment."""
        named = os.path.normpath(self._config.root / os.path.expanduser(name or ""))
        return path in (named, f"{named}/bin/python")

    def _thresholds(self, stage: Stage, steps: Sequence[Step]) -> dict[str, Thresholds]:
        if not self._baselines or self._request.submission.profile or not _has_benchmarks(steps):
            return {}
        return self._config.hooks.step_source.thresholds(stage, steps, self._baselines)

    def _shard_names(self, stage: Stage) -> list[str]:
        return [shard.name for shard in self.plan_stage(stage).shards]

    def _narrowed(self, stage: StagePlan, choice: Choice) -> StagePlan:
        shards = tuple(s for s in stage.shards if choice.shards is None or s.name in choice.shards)
        whole = len(shards) == len(stage.shards)
        # What is left out belongs to no shard, so it is shown with the first.
        left_out = stage.left_out if whole or any(not shard.index for shard in shards) else ()
        return structs.replace(
            stage,
            reason=choice.reason,
            shards=shards,
            whole=whole,
            left_out=left_out,
            queued=stage.queued and whole,
        )

    def _with_needs(self, chosen: dict[str, StagePlan]) -> tuple[StagePlan, ...]:
        """A needed stage runs whole, whatever narrows the run."""
        whole = structs.replace(
            self._request,
            targets=(),
            pytest_args=(),
            inherited={},
            last_failed=None,
            selection=Selection(),
        )
        pending, needed = list(chosen.values()), set()
        for stage in pending:
            for name in stage.needs if stage.shards else ():
                if name not in needed:
                    needed.add(name)
                    reason = chosen[name].reason if name in chosen else f"{stage.name} needs it"
                    planned = self._plan_stage(self._stages[name], whole)
                    chosen[name] = structs.replace(planned, reason=reason)
                    pending.append(chosen[name])
        selected = [stage for stage in self._config.stages if stage.name in chosen]
        return tuple(
            structs.replace(
                chosen[stage.name],
                needs=stage.needs if chosen[stage.name].shards else (),
                after=stages_before(stage, selected),
            )
            for stage in selected
        )

    def _refuse_unfinished(self, stages: tuple[StagePlan, ...]) -> None:
        if not (unfinished := [one.config for one in stages if one.config.todo]):
            return
        text, source = next(iter(self._config.definition(unfinished[0]).todos.items()))
        fix = "Do that and remove the item from todo, or select other stages with --stage-list."
        if len(unfinished) > 1:
            fix += f" {len(unfinished)} selected stages have a todo; see them with: testyard check"
        message = f"the stage {unfinished[0].name} cannot run until this is done: {text}"
        raise UsageError(message, fix, source)

    def _check_emptiness(self, stages: tuple[StagePlan, ...]) -> None:
        request = self._request
        if stages:
            source = self._config.definition(stages[0].config).source
            fix = f"See why with: testyard which --stage {stages[0].name!r}"
            raise UsageError(f"the selected shards of {stages[0].name} hold no test", fix, source)
        if self._dropped_by_paths and not (request.targets or request.selection.waived):
            return
        if request.targets:
            fix = "See where a test runs with `testyard which`, and select that stage."
            raise UsageError(f"no selected stage lists {', '.join(request.targets)}", fix)
        if request.selection.waived:
            raise UsageError("no test of the selected stages is waived")
        fix = "Name stages with --stage-list, or add a tier with --tier or --post-merge."
        if request.selection.can_narrow:
            fix = "Together the flags leave none. Drop one, or name stages with --stage-list."
        raise UsageError("the selection holds no stage", fix)

    def _remarks(self, planned: StagePlan) -> Iterator[Remark]:
        stage = planned.config
        if planned.whole and not planned.shards and not planned.left_out:
            yield Remark(Severity.INCOMPLETE, "it lists no test that matches it", stage.name)
        for text, source in self._config.definition(stage).todos.items():
            message = f"it cannot run until this is done ({source}): {text}"
            yield Remark(Severity.MISUSE, message, stage.name)
        for pattern in self._config.unmatched_scripts(stage) if planned.shards else ():
            yield Remark(Severity.INCOMPLETE, f"no script matches {pattern}", stage.name)
        yield from self._waivers.miscased(stage)
        if _has_benchmarks(planned.steps):
            yield from self._config.hooks.step_source.remarks(planned)
        found, slots = planned.pool.found, self._request.slots or 1
        if found and stage.gpus is None and slots > found.count and planned.devices:
            message = (
                f"only {count(found.count, 'shard')} can run at once, one on each GPU; "
                'for tests that need none, set gpus = 0 or CUDA_VISIBLE_DEVICES=""'
            )
            yield Remark(Severity.NOTE, message, stage.name)
        for shard in planned.shards:
            if stage.budget and planned.measured and shard.seconds > stage.budget:
                longest = max(shard.entries, key=lambda share: share.seconds)
                message = (
                    f"{shard.name} should take {format_duration(shard.seconds)}, over its budget "
                    f"of {format_duration(stage.budget)}; {longest.id} takes "
                    f"{format_duration(longest.seconds)}"
                )
                yield Remark(Severity.NOTE, message, stage.name)

    def _fitting_elsewhere(self, stages: Sequence[StagePlan]) -> tuple[FittingTests, ...]:
        scopes = [s for one in stages for parts in self._unfit[one.name].values() for s in parts]
        for suite in (suite for one in stages for suite in one.suites):
            if suite.unfit:
                scopes += (in_project(s, suite.root) for s in suite.scopes or [EVERYTHING])
        return self._fit_index.near(scopes)

    def _unfit_everywhere(
        self, planned: StagePlan, fitting: Sequence[FittingTests]
    ) -> Iterator[Remark]:
        for one in (one for one in planned.left_out if one.outcome is Outcome.UNFIT):
            scopes = self._unfit[planned.name][one.id]
            if not all(fits_somewhere(scope, ".", fitting) for scope in scopes):
                yield unfit_everywhere(one.id, planned.name)


def _slots_and_devices(stage: Stage, pool: Pool, request: Request) -> tuple[int, int]:
    """How many shards run at once, and how many GPUs each gets on a node.

    A stage that does not say how many GPUs it needs shares out those that this machine has.
    """
    slots = (request.slots or 1) if executor_of(pool).is_local and not pool.paused else 1
    devices = (stage.gpus or 0) // stage.nodes
    if stage.gpus is None and pool.found and not stage.is_command:
        slots = min(slots, pool.found.count)
        devices = pool.found.count // slots
    elif stage.gpus is None and pool.found and not (stage.image or stage.dockerfile):
        devices = min(len(names_in(stage.env.get(VISIBLE, ""))), pool.found.count)
    return slots, devices


def _may_pull(stage: Stage, drafts: Sequence[Draft]) -> bool:
    """Named shards must hold what the plan says, ranks move in step, and `verify` needs tests.

    CTest is told all its tests when it starts.
    """
    has_benchmarks = _has_benchmarks([draft.step for draft in drafts])
    return not (
        stage.fixed_shards or stage.launcher or stage.verify or stage.ctest or has_benchmarks
    )


def _has_benchmarks(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, ServingStep) for step in steps)


def _with_overrides(stage: Stage, request: Request) -> Stage:
    """A time limit or retries meant for tests should not reach a build."""
    overrides: dict[str, object] = {"python": request.python}
    overrides["install"] = stage.install and request.install_mode
    overrides["reuse"] = "affected" if request.affected else None
    if stage.kind != "build":
        overrides |= {"timeout": request.timeout, "retries": request.retries}
    return structs.replace(stage, **{key: to for key, to in overrides.items() if to is not None})
