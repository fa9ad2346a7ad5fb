"""The plan: stages, shards and left-out entries. It is stored with its run and can be saved.

The planner makes it, the engine carries it out, and the verdict holds the events against it.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct, field

from testyard.core.model.errors import Source
from testyard.core.model.metrics import Thresholds
from testyard.core.model.request import Request
from testyard.core.model.results import Outcome, Remark, Report, Severity
from testyard.core.model.stage import Pool, Stage, as_id, hardware_of, in_project
from testyard.worker.ids import covers, is_within, may_cover_part
from testyard.worker.job import STEP_KINDS, Launcher, ServingStep, Step, Suite, SuiteStep, inner_of
from testyard.worker.serving.spec import Serving


class Share(Struct, frozen=True, array_like=True, gc=False):
    """An entry that a shard runs, or one test of an entry that several shards share."""

    id: str
    seconds: float
    step: int


class Resources(Struct, frozen=True, omit_defaults=True):
    """What a shard's job asks of its executor."""

    nodes: int = 0  # 0 until the executors have sized the shard
    devices: int = 0  # GPUs on each node
    gpus: int | None = None  # in all, if that number was asked for rather than found
    launcher: Launcher | None = None

    @property
    def all_devices(self) -> int:
        return self.devices * self.nodes

    @property
    def tasks_per_node(self) -> int:
        return max(1, self.launcher.ranks // self.nodes) if self.launcher else 1

    @property
    def uses_srun(self) -> bool:
        return self.launcher is not None and self.launcher.name == "srun"


class Shard(Struct, frozen=True, dict=True):
    name: str
    index: int
    seconds: float
    tests: int  # as far as is known before collecting
    entries: tuple[Share, ...]
    resources: Resources = Resources()

    @cached_property
    def steps(self) -> Collection[int]:
        return dict.fromkeys(sorted({share.step for share in self.entries})).keys()


class LeftOut(Struct, frozen=True, omit_defaults=True):
    id: str
    outcome: Outcome
    reason: str
    waiver: tuple[str, Source] | None = None  # its own reason, and its line


class Unmatched(Struct, frozen=True):
    """Entries that a condition keeps off a selected stage, and that no other one has."""

    stage: str
    source: Source
    reason: str
    ids: tuple[str, ...]


class StagePlan(Struct, frozen=True, kw_only=True):
    config: Stage = field(name="stage")  # its keys, with what the flags override
    pool: Pool
    fallbacks: tuple[Pool, ...] = ()  # those of the pool's that can run it
    reason: str  # why it was selected
    steps: tuple[Step, ...] = ()
    shards: tuple[Shard, ...] = ()
    whole: bool = True  # False if only some of its shards were selected
    queued: bool = False  # Its shards pull from one queue, so their entries are only a forecast.
    measured: bool = False  # False if the estimates are guesses
    devices: int = 0  # GPUs on each node, for the shards that hold no benchmark
    left_out: tuple[LeftOut, ...] = ()
    needs: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()  # the lines for `{list_file}`
    planned_from: tuple[str, ...] = ()  # with units: patterns of the config, lists and waivers
    thresholds: dict[str, Thresholds] = field(default_factory=dict, name="gates")  # by test
    masked: tuple[str, ...] = ()  # other stages' secrets, which it may inherit from the shell

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def pools(self) -> tuple[Pool, ...]:
        """Where its jobs may run, from the first choice on."""
        return self.fallbacks if self.pool.paused else (self.pool, *self.fallbacks)

    def pool_named(self, name: str) -> Pool:
        """An attempt that names none is on the stage's own."""
        return next((pool for pool in self.fallbacks if pool.name == name), self.pool)

    @property
    def suites(self) -> list[Suite]:
        return [step.suite for step in self.steps if isinstance(step, SuiteStep)]

    @property
    def whole_suites(self) -> dict[str, tuple[Suite, list[str]]]:
        """By name: each suite as it was before it was cut into units, with its steps' names."""
        parts: dict[str, list[SuiteStep]] = {}
        for step in (one for one in self.steps if isinstance(one, SuiteStep)):
            parts.setdefault(step.suite.whole or step.name, []).append(step)
        found = {}
        for name, steps in parts.items():
            suites = [step.suite for step in steps]
            whole = replace(
                suites[0],
                scopes=tuple(scope for one in suites for scope in one.scopes),
                marks=tuple(mark for one in suites for mark in one.marks),
                unfit={pattern: why for one in suites for pattern, why in one.unfit.items()},
            )
            found[name] = whole, [step.name for step in steps]
        return found

    @property
    def inner_suites(self) -> dict[str, Suite]:
        """By each script or command whose tests are reported."""
        return {step.name: suite for step in self.steps if (suite := inner_of(step))}

    @property
    def unfit_inside(self) -> dict[str, str]:
        """The patterns that its shards leave out of broad entries, each with its reason."""
        return {k: why for suite in self.suites for k, why in suite.unfit.items()}

    @property
    def hardware(self) -> str:
        return hardware_of(self.config, self.pool)

    @property
    def uses_pyxis(self) -> bool:
        return bool(self.config.image) and self.pool.runtime == "pyxis"

    @property
    def benchmarks(self) -> set[str]:
        return {step.name for step in self.steps if isinstance(step, ServingStep)}

    def steps_of(self, shard: Shard) -> Collection[int]:
        """Those of which it may run a part."""
        return range(len(self.steps)) if self.queued else shard.steps

    def cases_of(self, shard: Shard) -> list[Serving]:
        """The shard's benchmarks."""
        steps = (self.steps[at] for at in shard.steps) if self.benchmarks else ()
        return [step.serving for step in steps if isinstance(step, ServingStep)]


class FittingTests(Struct, frozen=True):
    """What some stage lists under one root, less the patterns that are unfit there."""

    root: str
    scopes: tuple[str, ...]
    unfit: tuple[str, ...]

    def holds(self, path: str) -> bool:
        """`path` is a test's id, relative to the project."""
        test = as_id(path, self.root)
        is_listed = any(is_within(path, in_project(scope, self.root)) for scope in self.scopes)
        return is_listed and not any(covers(pattern, test) for pattern in self.unfit)

    def holds_some(self, path: str) -> bool:
        inner = (is_within(in_project(scope, self.root), path) for scope in self.scopes)
        return self.holds(path) or any(inner)

    def holds_all(self, path: str) -> bool:
        """Whatever tests the scope turns out to hold."""
        scope = as_id(path, self.root)
        return self.holds(path) and not any(may_cover_part(one, scope) for one in self.unfit)


def fits_somewhere(test: str, root: str, fitting: Iterable[FittingTests]) -> bool:
    """A test may be left out of one stage as unfit only if another can run it."""
    return any(one.holds(in_project(test, root)) for one in fitting)


def unfit_everywhere(test: str, stage: str) -> Remark:
    detail = "List it on a stage that holds it, or waive it. `testyard check` names what would fit."
    return Remark(
        Severity.INCOMPLETE, f"{test} is unfit on every stage that lists it", stage, detail
    )


class Plan(Struct, frozen=True, kw_only=True):
    request: Request
    stages: tuple[StagePlan, ...]
    remarks: tuple[Remark, ...] = ()
    targets: dict[str, tuple[str, ...]] = {}  # each target as an id under each root
    # Where else the tests that are unfit on these stages can run.
    fitting: tuple[FittingTests, ...] = field(default=(), name="refuges")
    # The other stages, each with the reason. None if they are not known, as to an import.
    unselected: dict[str, str] | None = None
    unmatched: tuple[Unmatched, ...] = ()

    @property
    def partial(self) -> bool:
        return self.request.is_partial or any(remark.partial for remark in self.remarks)

    def is_needed(self, stage: StagePlan) -> bool:
        return any(stage.name in other.needs for other in self.stages)

    def was_partial(self, report: Report) -> bool:
        """A job can meet what the plan knew nothing of."""
        return self.partial or any(remark.partial for remark in report.remarks)

    @property
    def simulated(self) -> bool:
        return any(stage.pool.simulated for stage in self.stages)

    @property
    def pools(self) -> list[Pool]:
        """All on which a job may run."""
        return list({pool.name: pool for stage in self.stages for pool in stage.pools}.values())

    @property
    def artifact_patterns(self) -> list[str]:
        return [pattern for stage in self.stages for pattern in stage.config.artifacts]

    def needed_by(self, stage: StagePlan) -> list[StagePlan]:
        """Directly or through others, in the plan's order."""
        stages = {one.name: one for one in self.stages}
        names = list(stage.needs)
        for name in names:
            names += [need for need in stages[name].needs if need not in names]
        return [one for one in self.stages if one.name in names]

    def suppliers_of(self, stage: StagePlan) -> list[str]:
        """The stages whose artifacts it gets. Of two files at one path, the later one stays."""
        needed = [one.name for one in self.needed_by(stage)]
        others = [name for name in dict.fromkeys(stage.after) if name not in needed]
        # CTest is to test the build that its stage needs.
        return [*others, *needed] if stage.config.ctest else [*needed, *others]

    @property
    def fail_fast(self) -> bool:
        return not (self.request.selection.disable_fail_fast or self.request.selection.waived)


def decode_step(_: type, fields: Any) -> Step:
    """The `dec_hook` that msgspec needs for anything that holds a plan, of any format."""
    fields = msgspec.convert(fields, dict[str, Any])
    fields = fields if "kind" in fields else _with_tag(fields)
    if not (kind := STEP_KINDS.get(fields["kind"])):
        raise ValueError(f"unknown kind of step {fields['kind']!r}")
    return msgspec.convert(fields, kind)


def _with_tag(step: dict[str, Any]) -> dict[str, Any]:
    """In the formats 0001 and 0002 a step had the fields of all kinds, and filled only its own."""
    if step.get("suite"):
        return step | {"kind": "pytest"}
    if step.get("serving"):
        return step | {"kind": "serving"}
    builds_image = ["{worker_python}", "-I", "{worker}", "build-image", "{task}"]
    return step | {"kind": "image" if step.get("command") == builds_image else "command"}
