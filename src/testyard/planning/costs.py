"""What each piece of a stage is expected to cost."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from msgspec import Struct

from testyard.model.history import History, Timing, collection_key, startup_key
from testyard.model.stage import Stage
from testyard.planning.steps import Draft
from testyard.worker.ids import EVERYTHING, file_of, scopes_of
from testyard.worker.job import Suite

_UNKNOWN = Timing()


class Unit(Struct, frozen=True, gc=False):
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
        self._history = history
        self._durations = durations
        self._inside: dict[str, list[str]] | None = None
        self._emptied: set[tuple[str, str]] = set()  # by step: entries known to hold only misfits
        self.prices: dict[str, float] = {}
        pieces = [(at, *piece) for at, draft in enumerate(drafts) for piece in self._pieces(draft)]
        estimates = [self._estimate(drafts[at], scope) for at, scope, _, _ in pieces]
        known = [seconds for seconds in estimates if seconds is not None]
        self.measured = bool(known)
        guess = fmean(known) if known else 1.0
        self.units = []
        for (at, scope, entry, is_open), seconds in zip(pieces, estimates, strict=True):
            step = drafts[at].step
            startup = (
                history.startups.get(startup_key(stage.name, step.name), _UNKNOWN).seconds or 0
            )
            shared = self._shared(at, step.suite, scope, startup, guess)
            seconds = guess if seconds is None else seconds
            self.units.append(Unit(at, scope, entry, seconds, shared, is_open))

    def _pieces(self, draft: Draft) -> Iterator[tuple[str, str, bool]]:
        """Scope, entry and openness. A test that two entries hold goes with the narrower."""
        suite = draft.step.suite
        if suite is None:
            yield draft.step.name, draft.step.name, False
            return
        waived = {mark.scope for mark in suite.marks if mark.waived is not None}
        for entry in draft.entries:
            members: Sequence[str] = self._history.members.get(collection_key(suite, entry), ())
            members = members or self._members_by_durations(draft, entry)
            found = False
            for test in members:
                scopes = list(scopes_of(test))
                narrowest = next(scope for scope in scopes if scope in draft.entries)
                if (
                    narrowest == entry
                    and waived.isdisjoint(scopes)
                    and not suite.unfit_reason(test)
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
        tests = [test for test in self._known_inside(entry) if test in self._durations]
        return tests if len(tests) >= self._shards else []

    def _estimate(self, draft: Draft, scope: str) -> float | None:
        suite = draft.step.suite
        if (draft.step.name, scope) in self._emptied or (suite and suite.unfit_reason(scope)):
            return 0
        text = draft.entries.get(scope, scope)
        timing = self._history.tests.get(scope, _UNKNOWN)
        for seconds in (timing.seconds, self._durations.get(text), timing.hint):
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
                for outer in list(scopes_of(test))[1:]:
                    self._inside[outer].append(test)
        return sorted(self._inside.get(scope, ()))

    def _shared(
        self, at: int, suite: Suite | None, scope: str, startup: float, guess: float
    ) -> tuple[str, ...]:
        if suite is None:
            return ()
        process = _process_of(suite, scope)
        shared = {f"{at} {process}": startup}
        for key in self._history.tests.get(scope, _UNKNOWN).fixtures:
            timing = self._history.fixtures.get(key, _UNKNOWN)
            # A surveyed fixture's hint counts in tests, since nothing has been timed.
            price = timing.seconds if timing.samples else (timing.hint or 0) * guess
            shared[f"{at} {process} {key}"] = price or 0
        self.prices |= shared
        return tuple(shared)


def _process_of(suite: Suite, scope: str) -> str:
    """Tests that are isolated share no start-up and no fixture."""
    if suite.isolate:
        return scope if suite.isolate == "test" else file_of(scope)
    if not suite.marks:
        return ""
    scopes = set(scopes_of(scope))
    return next((mark.scope for mark in suite.marks if mark.isolate and mark.scope in scopes), "")
