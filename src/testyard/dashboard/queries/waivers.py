"""A branch's waivers, and what has become of their tests since each was written.

The stages that a waiver covers, and what counts as a pass there, are those of the bot's removals.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, structs

from testyard.bot.waivers.listing import Place, read_config, waivers_of
from testyard.bot.waivers.tallies import Round, results_in, round_of
from testyard.core.config.entries import parse_lines
from testyard.core.config.files import without_bom
from testyard.core.engine.start import Starter
from testyard.core.model.errors import UsageError
from testyard.core.model.results import Outcome, Result
from testyard.core.model.stage import Entry
from testyard.core.store.branches import Branch, BranchRun
from testyard.core.store.results import load_report
from testyard.core.workspace.tree import digest_of_sources
from testyard.dashboard.clone import LineChange
from testyard.dashboard.queries import runs
from testyard.dashboard.queries.points import runs_of_stage
from testyard.dashboard.sources import Sources
from testyard.worker.ids import file_of

_RUNS_FOR_FILES = 3
_WAIVED_RUNS_READ, _OTHER_RUNS_READ = 100, 10  # of each stage

State = Literal["passes_again", "fails", "skips", "passes_in_part", "not_tried", "runs_anyway"]


class Trial(Struct, frozen=True):
    """The latest run that tells of a waiver's tests on one stage."""

    round: Round
    run: BranchRun
    result: Result | None  # the one that says most


class WaiverStanding(Struct, frozen=True):
    line: Entry
    since: float | None  # when its line was last changed
    trials: dict[Place, Trial | None]  # on each stage that it covers

    @property
    def state(self) -> State:
        rounds = {one and one.round for one in self.trials.values()}
        if self.line.skip is None and self.line.xfail is None:
            return "runs_anyway"
        if Round.FAILED in rounds:
            return "fails"
        if Round.SKIPPED in rounds:
            outcomes = {one.result.outcome for one in self.trials.values() if one and one.result}
            return "fails" if Outcome.XFAILED in outcomes else "skips"
        if Round.PASSED in rounds:
            return "passes_in_part" if None in rounds else "passes_again"
        return "not_tried"

    @property
    def telling(self) -> Trial | None:
        """The worst."""
        order = (Round.FAILED, Round.SKIPPED, Round.PASSED)
        return min(
            filter(None, self.trials.values()), key=lambda t: order.index(t.round), default=None
        )


class Waivers(Struct, frozen=True):
    branch: str | None
    found: list[WaiverStanding]  # first those that pass again, and then the oldest
    problems: list[str]


class _Coverage:
    """What one version of the config says of its waivers, and what each run has made of them."""

    def __init__(self, sources: Sources, repository: str, commit: str | None) -> None:
        """Without a commit it is the working tree's."""
        self._sources, starter, home = sources, sources.starters[repository], sources.project
        with contextlib.ExitStack() as stack:
            root = starter.home.root
            if commit:
                top = stack.enter_context(starter.private_checkout(commit))
                root = top / root.relative_to(starter.folder) if home else top
            config = starter.read_config(root) if home else read_config(starter, root)
            self.waivers = waivers_of(starter, config, with_xfails=True)
        self.files = {one.waivers for one in config.stages if one.waivers}
        self.trials_in = functools.lru_cache(1024)(self._trials_in)

    def _trials_in(self, run: BranchRun, _ending: object) -> dict[Place, Trial]:
        if not (report := load_report(self._sources.database, run.id)):
            return {}
        plan, found = self._sources.run(run.id).plan, {}
        by_file: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for one in report.tests:
            by_file[one.stage][file_of(one.id)].append(one)
        for place in {place for waiver in self.waivers for place in waiver.places}:
            own = by_file[place.stage]
            files = {file_of(one) for one in (*place.scopes, place.entry)}
            near = files if files <= own.keys() else own
            its = structs.replace(report, tests=tuple(one for file in near for one in own[file]))
            if round := round_of(place, plan, its):
                told = results_in(place, its)
                worst = min(told, key=lambda one: one.outcome is Outcome.PASSED, default=None)
                found[place] = Trial(round, run, next(filter(_is_failure, told), worst))
        return found


def _is_waiver(line: Entry) -> bool:
    return any(reason is not None for reason in (line.skip, line.xfail, line.unstable))


def _is_failure(result: Result) -> bool:
    return result.outcome.is_failure


@functools.lru_cache(8)
def _coverage(sources: Sources, repository: str, commit: str | None, _version: object) -> _Coverage:
    return _Coverage(sources, repository, commit)


def _version(sources: Sources, starter: Starter) -> object:
    """Of the working tree's config. Each run may show that another script holds a waived test."""
    config = starter.read_config(starter.home.root)
    has_scripts = any(one.sees_inner_tests for one in config.stages)
    stamps = tuple((path, path.stat().st_ctime_ns) for path in config.expand(config.own_files))
    return stamps, has_scripts and sources.version()


def waivers_on(sources: Sources, repository: str, name: str | None) -> Waivers:
    """Those of the branch that is checked out are the working tree's."""
    clone, problems = sources.clone(repository), []
    with sources.database.read() as connection:
        recent = runs.find(connection, _RUNS_FOR_FILES, repository=repository)
    checked_out = None if clone.is_bare else clone.checked_out_branch()
    is_at_hand = not clone.is_bare and name in (None, checked_out)
    if is_at_hand:
        name, tip = checked_out, clone.head()
    else:
        # A bot may test nothing but pull requests, whose bases are then all that is known.
        name = name or next((one.provenance.branch for one in recent), None)
        bases = (one.provenance.base for one in recent if one.provenance.branch == name)
        if not (tip := sources.tip(repository, name) or next(bases, None)):
            return Waivers(name, [], [f"No commit of {name} is known here."] if name else [])
    coverage = None
    try:
        if starter := sources.starters.get(repository):
            key = (None, _version(sources, starter)) if is_at_hand else (tip, None)
            coverage = _coverage(sources, repository, *key)
    except UsageError as error:
        problems.append(f"No waiver's stages are known: {error}")
    planned = (stage.config.waivers for row in recent for stage in sources.run(row.id).plan.stages)
    files = coverage.files if coverage else set(filter(None, planned))
    covering = {one.line: one.places for one in coverage.waivers} if coverage else {}
    covered = {line.source for line in covering}
    changes: dict[str, dict[int, LineChange]] = {}
    for path in sorted(files | {source.path for source in covered}):
        try:
            read = clone.working_file if is_at_hand else clone.committed_file
            text, changes[path] = (dated := read(path, tip or "")) or ("", {})
            if not dated:
                raise UsageError(f"{path} cannot be read from here.")
            for line in parse_lines(without_bom(text), path) if path in files else ():
                if isinstance(line, UsageError):
                    problems.append(str(line))
                elif line.source not in covered and _is_waiver(line):
                    covering[line] = ()
        except UsageError as error:
            problems.append(str(error))
    branch = sources.branch_at(repository, name, tip)
    finder = coverage and _TrialFinder(sources, coverage, branch, is_at_hand)
    found = []
    for line, places in covering.items():
        change = changes.get(line.source.path, {}).get(line.source.line)
        trials = dict(finder.of(line, places, change)) if finder else {}
        found.append(WaiverStanding(line, change.time if change else None, trials))
    found.sort(key=lambda one: (one.state != "passes_again", one.since or math.inf))
    return Waivers(name, found, problems)


class _TrialFinder:
    def __init__(
        self, sources: Sources, coverage: _Coverage, branch: Branch, is_at_hand: bool
    ) -> None:
        self._project = sources.project if is_at_hand else None
        self._sources, self._coverage, self._branch = sources, coverage, branch
        self._today = datetime.now(UTC).date()
        self._runs = functools.cache(self._runs_of)

    def _runs_of(self, stage: str, is_skipped: bool) -> list[tuple[BranchRun, object]]:
        """Each with a mark of its ending, since a run that is resumed ends again."""
        span = [one for one in self._branch.runs if (one.scope == "waived") or not is_skipped]
        with self._sources.database.read() as connection:
            limit = _WAIVED_RUNS_READ if is_skipped else _OTHER_RUNS_READ
            found = runs_of_stage(connection, span, stage, limit)
            rows = runs.by_id(connection, [one.id for one in found])
        return [
            (one, (row.verdict, row.seconds))
            for one in found
            if not (row := rows[one.id]).provenance.edited or row.provenance.sources == self._tree
        ]

    @functools.cached_property
    def _tree(self) -> str:
        """A run with edits speaks only while the working tree is as it was then."""
        return digest_of_sources(self._project.sources(())) if self._project else ""

    def of(
        self, line: Entry, places: Sequence[Place], change: LineChange | None
    ) -> Iterator[tuple[Place, Trial | None]]:
        """Without the stages that have turned out to hold none of its tests."""
        is_skipped = line.skip is not None and not line.has_expired(self._today)
        for place in places:
            since = self._since(self._runs(place.stage, is_skipped), change)
            tried = filter(None, (self._coverage.trials_in(*one).get(place) for one in since))
            # A run with `--waived` does not look for the tests that run anyway.
            trial = next(
                (one for one in tried if is_skipped or one.round is not Round.ABSENT), None
            )
            if not (trial and trial.round is Round.ABSENT):
                yield place, trial

    def _since(
        self, among: list[tuple[BranchRun, object]], change: LineChange | None
    ) -> Iterable[tuple[BranchRun, object]]:
        """A pass from before the waiver says nothing of what it was written for."""
        if not change:
            return ()
        if not change.commit:
            return (one for one in among if one[0].created > change.time)
        positions = self._branch.positions
        first = positions.get(change.commit, 0)
        return (one for one in among if positions.get(one[0].commit or "", -1) >= first)
