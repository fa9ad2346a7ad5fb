"""What each piece of a stage is expected to cost."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from testyard.core.model.history import History, Timing, collection_key, job_key, startup_key
from testyard.core.model.stage import Stage
from testyard.core.planning.steps import Draft
from testyard.worker.ids import EVERYTHING, file_of, narrowest_of, scopes_of
from testyard.worker.job import Suite

_UNKNOWN = Timing()
_JOB = "job"


class Unit(Struct, frozen=True):
    """The least that a shard can be given: a known test, or an entry of unknown content."""

    step: int
    scope: str
    entry: str  # the scope of the entry that it belongs to
    seconds: float
    shared: tuple[str, ...]  # costs that a shard pays once
    is_open: bool = False  # it stands for any number of tests

    @property
    def file(self) -> tuple[int, str]:
        return self.step, file_of(self.scope)


class Costs:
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
        self.knows_start = job is not None
        self.prices = {_JOB: job or 0}
        pieces = [
            [(*piece, self._estimate(draft, piece[0])) for piece in self._pieces(draft)]
            for draft in drafts
        ]
        known = [seconds for some in pieces for *_, seconds in some if seconds is not None]
        self.measured = bool(known)
        self._guess = sum(known) / len(known) if known else 1.0
        self.has_estimates = self.measured or self._goes_by_timeouts
        self.units: list[Unit] = []
        for at, draft in enumerate(drafts):
            startup = history.startups.get(startup_key(stage.name, draft.step.name), _UNKNOWN)
            shared_by = self._sharing(at, draft.suite, startup.seconds or 0)
            guess = draft.step.timeout if self._goes_by_timeouts else self._guess
            for scope, entry, is_open, seconds in pieces[at]:
                seconds = guess if seconds is None else seconds
                self.units.append(Unit(at, scope, entry, seconds, shared_by(scope), is_open))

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
            members = members or self._members_by_durations(draft, entry)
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
                yield entry, entry, not members and "::" not in entry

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
        if scope not in draft.entries:
            return None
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
                prices[f"{at} {process}"] = startup
                self.prices |= prices
                known[key] = (_JOB, *prices)
            return known[key]

        return shared_by

    def _fixture_price(self, key: str) -> float:
        timing = self._history.fixtures.get(key, _UNKNOWN)
        # A surveyed fixture's hint counts in tests, since nothing has been timed.
        return timing.seconds or (timing.hint or 0) * self._guess


def _process_of(suite: Suite, isolated: list[str], scope: str) -> str:
    """Tests that are isolated share no start-up and no fixture."""
    if suite.isolate:
        return scope if suite.isolate == "test" else file_of(scope)
    scopes = set(scopes_of(scope))
    return next((one for one in isolated if one in scopes), "")
