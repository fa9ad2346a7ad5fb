"""Cuts a stage into shards, and writes down which of them owns which tests.

The planner hands it the drafts from `steps.py`. It estimates from history what each test costs, and
`balance.py` shares the tests out.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import structs

from testyard.core.model.history import History, Timing, collection_key, job_key, startup_key
from testyard.core.model.plan import Shard, Share
from testyard.core.model.stage import Stage
from testyard.core.planning.balance import Load, Unit, balance, common_setup
from testyard.core.planning.steps import Draft
from testyard.worker.ids import EVERYTHING, file_of, narrowest_of, scopes_of
from testyard.worker.job import ServingStep, Step, Suite, SuiteStep, unit_of

_UNKNOWN = Timing()
_JOB = "job"

_MAX_SHARDS = 1000
_START_AND_WORK = 1.25
_CHEAP_SETUP = 1.0
_LONGEST_START = 10.0  # What is known may be the time to collect all the files.


class StageCosts:
    """Prefers measured passes, then the durations file, then failures and skips, then the mean."""

    def __init__(
        self, stage: Stage, drafts: list[Draft], history: History, durations: Mapping[str, float]
    ) -> None:
        self._shards = stage.fixed_shards or 1
        # A script that has never passed may take all its time, and its shard must allow for that.
        self._goes_by_timeouts = bool(stage.scripts and stage.budget)
        self._history = history
        self._durations = durations
        self._inside: dict[str, list[str]] | None = None
        self._emptied: set[tuple[str, str]] = set()  # by step: entries known to hold only misfits
        job = history.startups.get(job_key(stage.name), _UNKNOWN).seconds
        self.prices = {_JOB: job or 0}
        pieces = [
            [(*piece, self._estimate(draft, piece[0])) for piece in self._pieces(draft)]
            for draft in drafts
        ]
        known = [seconds for some in pieces for *_, seconds in some if seconds is not None]
        self.measured = bool(known)
        self._guess = sum(known) / len(known) if known else 1.0
        self.has_estimates = self.measured or self._goes_by_timeouts
        self.longest_setup = 0.0  # of the shared fixtures
        self.units: list[Unit] = []
        for at, (draft, startup) in enumerate(
            zip(drafts, _startups(stage, drafts, history), strict=True)
        ):
            shared_by = self._sharing(at, draft.suite, startup)
            guess = draft.step.timeout if self._goes_by_timeouts else self._guess
            is_rest = bool(draft.suite and draft.suite.others)  # which seldom has a test
            guess = 0 if is_rest else guess
            own = [
                Unit(at, scope, entry, guess if known is None else known, shared_by(scope), is_open)
                for scope, entry, is_open, known in pieces[at]
            ]
            if is_rest and self.units and not any(unit.seconds for unit in own):
                own = [*self.units.pop().parts, *own] if self.units[-1].parts else own
            self.units += [_as_one(own)] if unit_of(draft.step) else own

    def with_untimed_open(self) -> list[Unit]:
        """A class or a function that has never run may hold any number of tests."""
        untimed = (u.scope for u in self.units if u.scope == u.entry and "::" in u.scope)
        nodes = {one for one in untimed if one not in self._history.tests and one[-1] != "]"}
        return [
            structs.replace(one, is_open=True) if one.scope in nodes and not one.parts else one
            for one in self.units
        ]

    def _pieces(self, draft: Draft) -> Iterator[tuple[str, str, bool]]:
        """Scope, entry and openness. A test that two entries hold goes with the narrower."""
        suite = draft.suite
        if suite is None:
            yield draft.step.name, draft.step.name, False
            return
        waived: set[str] = set()
        for entry in draft.entries:
            if entry.endswith("]") and "::" in entry:  # one case, as most lines of a list are
                yield entry, entry, False
                continue
            members: Sequence[str] = self._history.members.get(collection_key(suite, entry), ())
            members = members or (() if suite.others else self._members_by_durations(draft, entry))
            found = False
            if members and not waived:
                waived = {mark.scope for mark in suite.marks if mark.waived is not None}
            has_rivals = len(draft.entries) > 1
            for test in members:
                if not (
                    (has_rivals and narrowest_of(test, draft.entries) != entry)
                    or (waived and narrowest_of(test, waived))
                    or (suite.unfit and suite.unfit_reason(test))
                ):
                    found = True
                    yield test, entry, False
            if not found and any(map(suite.unfit_reason, members)):
                self._emptied.add((draft.step.name, entry))
            if not found:
                yield entry, entry, bool(suite.others) or (not members and "::" not in entry)

    def _members_by_durations(self, draft: Draft, entry: str) -> list[str]:
        """The file may know only part of an entry, so it must not cost the stage a shard."""
        text = draft.entries[entry]
        if "::" in entry or text in self._durations or (entry == EVERYTHING and text != entry):
            return []
        inside = self._known_inside(entry) if self._durations else []
        tests = [test for test in inside if test in self._durations]
        return tests if len(tests) >= self._shards else []

    def _estimate(self, draft: Draft, scope: str) -> float | None:
        suite = draft.suite
        is_unfit = suite and suite.unfit and suite.unfit_reason(scope)
        if is_unfit or (draft.step.name, scope) in self._emptied:
            return 0
        timing = self._history.tests.get(scope, _UNKNOWN)
        if timing.samples:
            return timing.seconds
        text = draft.entries.get(scope, scope)
        for seconds in (self._durations.get(text), None if self._goes_by_timeouts else timing.hint):
            if seconds is not None:
                return seconds
        if scope == EVERYTHING and text != scope:
            return None  # a command line, whose options choose the tests
        if scope not in draft.entries or not suite or suite.others:
            return None  # A script takes longer than its tests, and other units have a folder's.
        inside = [self._estimate(draft, test) or 0 for test in self._known_inside(scope)]
        return sum(inside) if inside else None

    def _known_inside(self, scope: str) -> list[str]:
        if self._inside is None:
            self._inside = defaultdict(list)
            for test in {*self._history.tests, *self._durations}:
                for outer in scopes_of(test)[1:]:
                    self._inside[outer].append(test)
        return sorted(self._inside.get(scope, ()))

    def _sharing(
        self, at: int, suite: Suite | None, startup: float
    ) -> Callable[[str], tuple[str, ...]]:
        """Tells the keys of what one of the step's tests shares, and notes their prices."""
        if suite is None:
            return lambda _: (_JOB,)
        isolated = [mark.scope for mark in suite.marks if mark.isolate]
        tests = self._history.tests
        known: dict[tuple[str, tuple[str, ...]], tuple[str, ...]] = {}

        def shared_by(scope: str) -> tuple[str, ...]:
            process = _process_of(suite, isolated, scope) if suite.isolate or isolated else ""
            key = process, tests.get(scope, _UNKNOWN).fixtures
            if key not in known:
                prices = {f"{at} {process} {one}": self._fixture_price(one) for one in key[1]}
                self.longest_setup = max([self.longest_setup, *prices.values()])
                prices[f"{at} {process}"] = startup
                self.prices |= prices
                known[key] = (_JOB, *prices)
            return known[key]

        return shared_by

    def _fixture_price(self, key: str) -> float:
        return self._history.fixtures.get(key, _UNKNOWN).seconds or 0


def _startups(stage: Stage, drafts: list[Draft], history: History) -> list[float]:
    """A unit that has never run is taken to start as the others do."""
    keys = (startup_key(stage.name, draft.step.name) for draft in drafts)
    found = [history.startups.get(key, _UNKNOWN).seconds for key in keys]
    known = sorted(filter(None, found)) if stage.has_units else []
    usual = min(known[len(known) // 2], _LONGEST_START) if known else 0
    return [seconds or usual for seconds in found]


def _as_one(parts: list[Unit]) -> Unit:
    shared = tuple(dict.fromkeys(key for part in parts for key in part.shared))
    seconds = sum(part.seconds for part in parts)
    return structs.replace(
        parts[0], seconds=seconds, shared=shared, is_open=False, parts=tuple(parts)
    )


def _process_of(suite: Suite, isolated: list[str], scope: str) -> str:
    """Tests that are isolated share no start-up and no fixture."""
    if suite.isolate:
        return scope if suite.isolate == "test" else file_of(scope)
    scopes = set(scopes_of(scope))
    return next((one for one in isolated if one in scopes), "")


def cut_into_shards(
    stage: Stage,
    drafts: list[Draft],
    costs_of: Callable[[list[Draft]], StageCosts],
    slots: int,
    queued: bool,
) -> tuple[tuple[Step, ...], tuple[Shard, ...], bool]:
    """Gives the steps, the shards, and whether the estimates rest on measurements.

    A benchmark gets a shard of its own, since it needs an allocation of its own size.
    """
    cases = [draft for draft in drafts if isinstance(draft.step, ServingStep)]
    others = [draft for draft in drafts if not isinstance(draft.step, ServingStep)]
    if not cases or (stage.fixed_shards and not others):
        costs = costs_of(drafts)
        return *_cut(stage, drafts, costs, slots, queued), costs.measured
    of_others, of_cases = costs_of(others), costs_of(cases)
    steps, shards = _cut(stage, others, of_others, slots, queued)
    unnamed = structs.replace(stage, shard_names=())
    names = unnamed.names_of_shards(len(shards) + len(cases))
    for unit in of_cases.units:
        share, index = Share(unit.scope, round(unit.seconds, 4), len(steps)), len(shards)
        name = f"{stage.name}-case-{unit.step + 1}" if stage.shard_names else names[index]
        steps += (cases[unit.step].step,)
        shards += (Shard(name, index, round(unit.seconds, 3), 1, (share,)),)
    return steps, shards, of_cases.measured and (of_others.measured or not others)


def _cut(
    stage: Stage, drafts: list[Draft], costs: StageCosts, slots: int, queued: bool
) -> tuple[tuple[Step, ...], tuple[Shard, ...]]:
    loads = _loads(stage, costs, slots, queued) if drafts else []
    given = [[part for unit in load.units for part in unit.parts or [unit]] for load in loads]
    placed: list[list[tuple[Unit, int]]] = [[] for _ in drafts]  # by step, with the shard
    for index, units in enumerate(given):
        for unit in units:
            placed[unit.step].append((unit, index))
    shares: list[list[Share]] = [[] for _ in loads]
    for at, draft in enumerate(drafts):
        for (id, index), seconds in _shares(draft, placed[at]).items():
            shares[index].append(Share(id, round(seconds, 4), at))
    shards = []
    for index, name in enumerate(stage.names_of_shards(len(loads))):
        tests = [unit.is_open for unit in given[index]].count(False)
        seconds = round(loads[index].seconds, 3)
        shards.append(Shard(name, index, seconds, tests, tuple(shares[index])))
    steps = tuple(_owned(draft.step, placed[at], loads) for at, draft in enumerate(drafts))
    return steps, tuple(shards)


def _shares(draft: Draft, placed: list[tuple[Unit, int]]) -> dict[tuple[str, int], float]:
    """By id and shard, in the list's order. An entry that one shard has whole stands as it is."""
    by_entry: dict[str, list[tuple[Unit, int]]] = {entry: [] for entry in draft.entries}
    for pair in placed:
        by_entry[pair[0].entry].append(pair)
    shares: dict[tuple[str, int], float] = defaultdict(float)
    for entry, text in draft.entries.items():
        pairs = by_entry[entry]
        is_whole = pairs[0][1] == pairs[-1][1] and text != EVERYTHING
        for unit, index in pairs:
            shares[text if is_whole or unit.scope == entry else unit.scope, index] += unit.seconds
    return shares


def _loads(stage: Stage, costs: StageCosts, slots: int, queued: bool) -> list[Load]:
    def divide(count: int, fill: bool) -> list[Load]:
        units = costs.with_untimed_open() if queued else costs.units
        return balance(_enough(units, count), costs.prices, count, fill)

    if stage.fixed_shards:
        return divide(stage.fixed_shards, fill=True)
    # For a queue this is a forecast, which may be wrong. Where setup is cheap, it gets every slot.
    loads = divide(slots, fill=queued and costs.longest_setup < _CHEAP_SETUP)
    if not stage.budget or not costs.has_estimates:
        return loads
    if all(load.seconds <= stage.budget for load in loads):
        return loads
    # No budget is worth shards that spend nearly all their time on starting.
    start = sum(common_setup([bundle for load in loads for bundle in load.bundles]).values())
    budget = max(stage.budget, _START_AND_WORK * start)
    work = sum(u.seconds if u.is_open else min(u.seconds, budget) for u in costs.units)
    count = max(slots, min(math.ceil(work / budget), _MAX_SHARDS) - 1)
    while not _fit(loads, budget) and count < _MAX_SHARDS:
        count += 1 + count // 20
        loads = divide(count, fill=True)
        if len(loads) < count:
            break
    return loads


def _fit(loads: list[Load], budget: float) -> bool:
    """More shards cannot help one whose setup and longest test overrun the budget alone."""

    def least(load: Load) -> float:
        divisible = sum(unit.seconds for unit in load.units)
        longest = max((unit.seconds for unit in load.units if not unit.is_open), default=0)
        return load.seconds - divisible + longest if len(load.bundles) == 1 else 0

    return all(load.seconds <= budget or least(load) > budget for load in loads)


def _enough(units: list[Unit], shards: int) -> list[Unit]:
    """With fewer units than shards, several shards share an entry of unknown content."""
    if len(units) >= shards:
        return units
    open_units = sorted((unit for unit in units if unit.is_open), key=lambda unit: -unit.seconds)
    extra = Counter(itertools.islice(itertools.cycle(open_units), shards - len(units)))
    return [
        structs.replace(unit, seconds=unit.seconds / parts) if parts > 1 else unit
        for unit in units
        for parts in [1 + extra[unit]]
        for _ in range(parts)
    ]


def _owned(step: Step, placed: list[tuple[Unit, int]], loads: list[Load]) -> Step:
    """Own by file where that says the same, so that a new test joins the tests beside it."""
    if not isinstance(step, SuiteStep):
        return step
    members = sorted({index for _, index in placed})
    owners: dict[str, tuple[int, ...]] = {
        EVERYTHING: (min(members, key=lambda index: loads[index].seconds),)
    }
    if len(members) > 1:
        wanted: dict[str, tuple[int, ...]] = {}
        votes: dict[str, dict[int, int]] = defaultdict(dict)
        for unit, index in placed:
            if index not in (before := wanted.get(unit.scope, ())):
                wanted[unit.scope] = (*before, index)
            count = votes[file_of(unit.scope)]
            count[index] = count.get(index, 0) + 1
        owners |= {file: (max(count, key=count.__getitem__),) for file, count in votes.items()}
        for scope in sorted(wanted, key=lambda scope: (scope != EVERYTHING, len(scope))):
            if owners[narrowest_of(scope, owners) or EVERYTHING] != wanted[scope]:
                owners[scope] = wanted[scope]
    return step.with_suite(owners=owners)
