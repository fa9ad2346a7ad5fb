"""Turns a stage's entries into steps: pytest command lines, commands and benchmarks.

The planner calls `StepBuilder` for each stage, and hands the drafts to `shards.py`. Targets,
waivers and the fit rule decide what is left out. Benchmarks' steps come from a hook.
"""

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from msgspec import Struct

from testyard.core.config.hooks import FitRule
from testyard.core.config.project import ProjectConfig
from testyard.core.model.errors import UsageError
from testyard.core.model.history import History
from testyard.core.model.plan import FittingTests, LeftOut
from testyard.core.model.request import Request, without_selection
from testyard.core.model.results import Outcome
from testyard.core.model.stage import Entry, Stage, as_id, in_project
from testyard.core.planning import ctest
from testyard.core.planning.failed import FailedTests
from testyard.core.planning.inner import InnerWaivers
from testyard.core.planning.waivers import NO_REASON, WaiverCache, reason_of
from testyard.worker.ids import EVERYTHING, file_of, is_within, scopes_of
from testyard.worker.job import (
    SHELL,
    CommandStep,
    CTestStep,
    ImageStep,
    Mark,
    PytestStep,
    Step,
    Suite,
    SuiteStep,
)

_Lister = tuple[FitRule, str]  # a stage's rules, and one of its roots

_MIN_IMPORT_TIMEOUT = 30


class Draft(Struct):
    """A step whose tests have no owners yet."""

    step: Step
    entries: dict[str, str]  # each scope to share out, and the text that stands for it

    @property
    def suite(self) -> Suite | None:
        return self.step.suite if isinstance(self.step, SuiteStep) else None


class FitIndex:
    """Finds where else a test that is unfit on one stage could run, on stages selected or not.

    Scopes are relative to the project here. No list is read until a test is unfit.
    """

    def __init__(self, config: ProjectConfig) -> None:
        self._config = config

    @cached_property
    def _listed(self) -> dict[str, list[tuple[_Lister, str]]]:
        listed = defaultdict(list)
        for stage in self._config.stages:
            rules = self._config.hooks.fit_rule(stage)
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
        if not (stage.is_command or stage.has_entries):
            yield stage.root, EVERYTHING
        for entry in self._config.entries(stage):
            if entry.gpus is None or not rules.misfit(entry):
                yield from ((stage.root_of_test(entry.scopes[0]), scope) for scope in entry.scopes)

    def near(self, scopes: Iterable[str]) -> tuple[FittingTests, ...]:
        """What fits on the stages that list something around or within these scopes."""
        paths = {path for one in scopes for path in (*scopes_of(one), *self._inside.get(one, ()))}
        held: dict[_Lister, set[str]] = defaultdict(set)
        for path in sorted(paths):
            for (rules, root), scope in self._listed.get(path, ()):
                if not rules.misfit_of(scope):
                    held[rules, root].add(scope)
        found = (
            FittingTests(root, tuple(sorted(own)), tuple(rules.inside(own)))
            for (rules, root), own in held.items()
        )
        return tuple(dict.fromkeys(found))

    def fits_only_in_part(self, scope: str) -> bool:
        """Then only collecting it can tell whether one of its tests fits nowhere."""
        near = self.near([scope])
        holds_some = any(one.holds_some(scope) for one in near)
        return holds_some and not any(one.holds_all(scope) for one in near)


class StepBuilder:
    def __init__(
        self,
        config: ProjectConfig,
        stage: Stage,
        request: Request,
        fit_index: FitIndex,
        waivers: WaiverCache,
        history: History,
    ) -> None:
        self._fit_index = fit_index
        self._config = config
        self._stage = stage
        self._request = request
        self.entries = config.entries(stage)
        self._waivers = waivers.of(stage, self.entries)
        self._inner = InnerWaivers(stage, self._waivers, history)
        self.left_out: list[LeftOut] = []
        self.unfit: dict[str, list[str]] = {}  # the scopes of each unfit id, in the project
        self._fit = config.hooks.fit_rule(stage)
        failed = request.last_failed
        self._failed = FailedTests(failed.get(stage.name, ())) if failed else None
        self.drafts = self._draft()
        if self._fit.faults:
            raise self._fit.faults[0]

    def _draft(self) -> list[Draft]:
        stage = self._stage
        if stage.is_command:
            return self._command()
        if stage.ctest:
            return self._whatever_ctest_lists()
        if not stage.has_entries:
            return self._whatever_pytest_collects()
        by_root: dict[str, list[tuple[Entry, list[str]]]] = defaultdict(list)
        drafts = []
        for entry in self.entries:
            root = stage.root_of_test(entry.scopes[0])
            if not (scopes := self._chosen_parts(entry, root)):
                continue
            if step := self._benchmark(entry):
                drafts.append(Draft(step, {entry.id: entry.id}))
            elif stage.scripts:
                drafts.append(self._script(entry, scopes))
            elif entry.args:
                drafts.append(self._command_line(entry, root, scopes))
            else:
                by_root[root].append((entry, scopes))
        return [self._plain_entries(root, chosen) for root, chosen in by_root.items()] + drafts

    def _command(self) -> list[Draft]:
        stage, lifted = self._stage, list[str]()
        if self._request.selection.waived:
            lifted = list(
                self._inner.waived_parts(stage.name, self._request.targets or [stage.name])
            )
            if not lifted:
                return []
        elif (targets := self._request.targets) and not any(map(stage.has_inside, targets)):
            return []
        if self._failed and not self._failed.within([stage.name]):
            return []
        only: Step = ImageStep(stage.name, stage.timeout)
        if stage.command:
            inner = self._inner.suite(stage.name, lifted)
            only = CommandStep(stage.name, stage.timeout, (*SHELL, stage.command), inner)
        return [Draft(only, {stage.name: stage.name})]

    def _chosen_parts(self, entry: Entry, root: str) -> list[str]:
        """What is left of an entry after targets, waivers and fit."""
        scopes = list(entry.scopes)
        if self._request.targets:
            targets = [as_id(target, root) for target in self._request.targets]
            scopes = [part for scope in scopes for part in _overlap(scope, targets)]
        scopes = self._failed.within(scopes) if self._failed else scopes
        if not scopes:
            return []
        lines = self._waivers.covering(entry)
        waiver = next((w for w in lines if w.skip is not None), None) if lines else None
        if self._request.selection.waived and self._stage.scripts and not waiver:
            scopes = list(self._inner.waived_parts(entry.id, scopes))
        elif self._request.selection.waived:
            scopes = scopes if waiver else self._waived_parts(scopes)
        elif waiver:
            said = waiver.skip or NO_REASON, waiver.source
            self.left_out.append(LeftOut(entry.id, Outcome.WAIVED, reason_of(waiver), said))
            return []
        return [] if scopes and self._leave_out_unfit(entry, root, scopes) else scopes

    def _leave_out_unfit(self, entry: Entry, root: str, scopes: list[str]) -> bool:
        if not self._fit.misfit(entry, scopes):
            return False
        paths = {scope: in_project(scope, root) for scope in scopes}
        in_part = self._fit_index.fits_only_in_part
        if not self._stage.lists_files and any(map(in_part, paths.values())):
            return False  # its shard reports each test as unfit
        is_whole = scopes == list(entry.scopes)
        for name, parts in ({entry.id: scopes} if is_whole else {s: [s] for s in scopes}).items():
            self.left_out.append(LeftOut(name, Outcome.UNFIT, str(self._fit.misfit(entry, parts))))
            self.unfit[name] = [paths[part] for part in parts]
        return True

    def _unfit_inside(self, scopes: Iterable[str]) -> dict[str, str]:
        return {pattern: str(misfit) for pattern, misfit in self._fit.inside(scopes).items()}

    def _waived_parts(self, scopes: list[str]) -> list[str]:
        parts = []
        for scope in scopes:
            if any(line.skip is not None for line in self._waivers.of_test(scope)):
                parts.append(scope)
            else:
                parts += [w.paths[0] for w in self._waivers.inside(scope) if w.skip is not None]
        return parts

    def _failed_parts(self, failed: FailedTests, targets: list[str]) -> list[str]:
        """Of the folder in which pytest would start, and of the files that are still there."""
        root = self._stage.root
        scopes = failed.within(targets or [as_id(self._config.start or root, root)])
        return [one for one in scopes if (self._config.root / root / file_of(one)).exists()]

    def _whatever_pytest_collects(self) -> list[Draft]:
        root = self._stage.root
        targets = [as_id(target, root) for target in self._request.targets]
        scopes = targets or [EVERYTHING]
        if self._failed and not (scopes := self._failed_parts(self._failed, targets)):
            return []
        is_narrowed = targets or (self._failed and EVERYTHING not in scopes)
        if self._request.selection.waived and not (scopes := self._waived_parts(scopes)):
            return []
        suite = Suite(
            root=root,
            cwd=self._config.start or root,
            args=self._args(),
            paths=_files(scopes) if is_narrowed else (),
            scopes=tuple(dict.fromkeys(scopes)),
            marks=self._marks(scopes, []),
            unfit=self._unfit_inside(scopes),
            isolate=self._stage.isolate,
        )
        return [Draft(self._step("pytest", suite), {scope: scope for scope in scopes})]

    def _whatever_ctest_lists(self) -> list[Draft]:
        request = self._request
        names = ctest.names_in(self._stage, request.targets or [EVERYTHING])
        names = self._failed.among(names) if self._failed else names
        names = self._waived_parts(names) if request.selection.waived else names
        if not names:
            return []
        # A named test brings its fixtures, for which the waivers must hold too.
        marks, unfit = self._marks([EVERYTHING], []), self._unfit_inside([EVERYTHING])
        suite = replace(
            ctest.suite_of(self._stage, request),
            scopes=tuple(dict.fromkeys(names)),
            marks=marks,
            unfit=unfit,
        )
        return [Draft(self._step("ctest", suite), {name: name for name in names})]

    def _plain_entries(self, root: str, chosen: list[tuple[Entry, list[str]]]) -> Draft:
        texts = {
            scope: entry.id if scope in entry.paths else scope
            for entry, scopes in chosen
            for scope in scopes
        }
        suite = Suite(
            root=root,
            cwd=root,
            args=self._args(),
            paths=_files(texts),
            scopes=tuple(texts),
            required=tuple(s for entry, scopes in chosen for s in scopes if s in entry.paths),
            narrowed=self._request.deselects,
            ordered=bool(self._stage.list),
            marks=self._marks(texts, [(entry.paths[0], entry) for entry, _ in chosen]),
            unfit=self._unfit_inside(texts),
            isolate=self._stage.isolate,
        )
        name = "pytest" if root == self._stage.root else f"pytest in {root}"
        return Draft(self._step(name, suite), texts)

    def _command_line(self, entry: Entry, root: str, scopes: list[str]) -> Draft:
        """Options such as `-k` hold for a whole pytest process, so the entry gets its own."""
        is_whole = scopes == list(entry.scopes)
        own = [entry, *self._waivers.covering(entry)]
        suite = Suite(
            root=root,
            cwd=root,
            args=(*entry.args, *self._args()),
            scopes=() if is_whole else tuple(scopes),
            required=(EVERYTHING,) if is_whole else (),
            variant=self._variant(entry),
            narrowed=self._request.deselects,
            marks=self._marks([EVERYTHING], [(EVERYTHING, line) for line in own]),
            unfit=self._unfit_inside(scopes),
            isolate=self._stage.isolate,
        )
        return Draft(self._step(entry.id, suite), {EVERYTHING: entry.id})

    def _variant(self, entry: Entry) -> str:
        """Entries that overlap run a test once, unless their options could change its outcome."""
        words = without_selection(entry.args)
        if not any(word.startswith("-") for word in words):
            return ""
        others = [scope for e in self.entries if e is not entry for scope in e.scopes]
        if not any(_overlap(scope, others) for scope in entry.scopes):
            return ""
        return " ".join(word for word in words if word not in entry.scopes)

    def _benchmark(self, entry: Entry) -> Step | None:
        if not (self._stage.benchmarks or entry.may_name_benchmark):
            return None
        source = self._config.hooks.step_source
        return source.step(entry, self._stage, self._timeout(entry), self._request)

    def _script(self, entry: Entry, scopes: list[str]) -> Draft:
        runner = {".sh": ["bash"], ".bash": ["bash"], ".py": ["{python}"]}
        command = (*runner.get(posixpath.splitext(entry.id)[1], []), f"./{entry.id}")
        inner = self._inner.suite(entry.id, scopes if self._request.selection.waived else ())
        step = CommandStep(entry.id, self._timeout(entry), command, inner)
        return Draft(step, {entry.id: entry.id})

    def _timeout(self, entry: Entry) -> float:
        lines = (*self._waivers.covering(entry), entry)
        return next((line.timeout for line in lines if line.timeout), self._stage.timeout)

    def _args(self) -> tuple[str, ...]:
        return (*self._stage.args, *self._request.pytest_args)

    def _step(self, name: str, suite: Suite) -> Step:
        stage = self._stage
        import_timeout = stage.import_timeout or max(stage.timeout, _MIN_IMPORT_TIMEOUT)
        return (CTestStep if stage.ctest else PytestStep)(
            name, stage.timeout, import_timeout, suite
        )

    def _marks(self, scopes: Iterable[str], own: list[tuple[str, Entry]]) -> tuple[Mark, ...]:
        return self._waivers.marks(scopes, own, self._request.selection.waived)


def _overlap(scope: str, others: list[str]) -> list[str]:
    """The parts of the scope that lie in any of the others."""
    if any(is_within(scope, other) for other in others):
        return [scope]
    return [other for other in others if is_within(other, scope) and not other.startswith("../")]


def _files(scopes: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(file_of, scopes)))
