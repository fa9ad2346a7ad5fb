"""Keeps a repository's slowdowns up to date with its runs.

The steps of every series are worked out anew each time, and then matched with the stored ones, so
that a slowdown keeps its number and its state while more runs move its step. Steps that share a
range of commits are grouped into one slowdown.
"""

import bisect
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.model.errors import UsageError
from testyard.core.store.database import Database
from testyard.core.workspace.git import Lineage
from testyard.slowdowns import store
from testyard.slowdowns.differences import differences, image_changes
from testyard.slowdowns.model import Scan, SeriesChange, Slowdown, SlowdownState, Subject, levels_of
from testyard.slowdowns.queries import stage_runs
from testyard.slowdowns.series import (
    RUNS_KEPT,
    DetectedChange,
    Series,
    along,
    detected_change,
    has_recovered,
    series_of,
    worsenings,
)
from testyard.slowdowns.statistics.steps import ChangePoint, find_all_steps

_Positions = Mapping[str, int]  # of commits


def refresh(database: Database, repository: str, lineage: Lineage, branch: str) -> Scan:
    """Slowdowns on commits of other branches are left alone."""
    with database.read() as connection:
        found = stage_runs(connection, repository)
        known = _on(lineage, store.find_slowdowns(connection, repository=repository))
    matcher = _Matcher(database, repository, lineage, known)
    groups = along(lineage, found)
    for runs in groups.values():
        with database.read() as connection:
            series = list(series_of(connection, repository, runs[-RUNS_KEPT:]))
        matcher.read(series)
    blank = Slowdown(repository=repository, branch=branch, good="", bad="", suspects=0, changes=())
    with database.write() as connection:
        # Read again, since one may have been accepted or found meanwhile.
        stored = _on(lineage, store.find_slowdowns(connection, repository=repository))
        slowdowns = matcher.merge(connection, stored, structs.replace(blank, found=time.time()))
    ranges = {one.id: (one.good, one.bad) for one in stored}
    for at, one in enumerate(slowdowns):
        if one.state is SlowdownState.OPEN and ranges.get(one.id) != (one.good, one.bad):
            lines = image_changes(lineage.folder, one.good, one.bad) if one.suspects else ()
            slowdowns[at] = _amend(database, one.id, image_changes=lines)
    read = {one.run for runs in groups.values() for one in runs}
    elsewhere = len({one.run for one in found} - read)
    return Scan(slowdowns, len(read), elsewhere, matcher.series, matcher.longest)


def set_accepted(
    connection: Connection, number: int, is_accepted: bool, note: str = ""
) -> Slowdown:
    slowdown = store.get_slowdown(connection, number)
    if slowdown.state not in (SlowdownState.OPEN, SlowdownState.ACCEPTED):
        raise UsageError(f"slowdown {number} is closed already: it is {slowdown.state}")
    state = SlowdownState.ACCEPTED if is_accepted else SlowdownState.OPEN
    return store.save_slowdown(connection, structs.replace(slowdown, state=state, note=note))


def _amend(database: Database, number: int, **fields: object) -> Slowdown:
    with database.write() as connection:
        amended = structs.replace(store.get_slowdown(connection, number), **fields)
        return store.save_slowdown(connection, amended)


def _on(lineage: Lineage, slowdowns: Sequence[Slowdown]) -> list[Slowdown]:
    return [one for one in slowdowns if one.is_on(lineage.positions)]


class _Matcher:
    """Holds what the series say now against the changes that are stored."""

    def __init__(
        self, database: Database, repository: str, lineage: Lineage, known: Sequence[Slowdown]
    ) -> None:
        self._database = database
        self._repository = repository
        self._positions = lineage.positions
        self._known: dict[Subject, list[SeriesChange]] = defaultdict(list)
        for change in (change for one in known for change in one.changes):
            self._known[change.subject].append(change)
        self._successors: dict[SeriesChange, SeriesChange] = {}
        self._new: list[SeriesChange] = []
        self._detected: dict[SeriesChange, DetectedChange] = {}
        self.series = self.longest = 0

    def read(self, series: Sequence[Series]) -> None:
        for one, steps in zip(series, find_all_steps([s.values for s in series]), strict=True):
            self.series += bool(one.values)
            self.longest = max(self.longest, len(one.values))
            fresh = dict(self._changes(one, steps))
            for old in self._known.get(one.subject, ()):
                self._successors[old] = self._follow(old, one, fresh)
            self._new += fresh.values()

    def _changes(
        self, series: Series, steps: Sequence[ChangePoint]
    ) -> Iterator[tuple[int, SeriesChange]]:
        for step, is_certain in worsenings(series, steps):
            with self._database.read() as connection:
                seen = detected_change(connection, self._repository, series, step, is_certain)
            levels = [later.after for later in steps if later.index > step.index]
            is_over = has_recovered(seen.change, series.values[step.index :], levels)
            change = structs.replace(seen.change, has_recovered=is_over)
            self._detected[change] = seen
            yield step.index, change

    def _follow(
        self, old: SeriesChange, series: Series, fresh: dict[int, SeriesChange]
    ) -> SeriesChange:
        """Takes the step that `old` has become out of `fresh`. More runs can move a step."""
        if old.has_recovered and not old.is_certain:  # dismissed, though its points stay
            for at, new in list(fresh.items()):
                if new.bad == old.bad and not new.is_certain:
                    del fresh[at]
            return old
        places = [self._positions[one.commit] for one in series.runs]
        first = bisect.bisect_left(places, self._positions[old.bad])
        for at in sorted(fresh, key=lambda at: abs(at - first)):
            if _is_same(old, fresh[at], is_near=abs(at - first) <= 2):
                new = fresh.pop(at)
                kept = structs.replace(
                    new,
                    is_certain=old.is_certain or new.is_certain,
                    has_recovered=old.has_recovered or new.has_recovered,
                )
                self._detected[kept] = self._detected[new]
                return kept
        is_over = old.has_recovered or has_recovered(old, series.values[first:])
        if not old.is_certain and (latest := series.values[-1:]):
            is_over = abs(latest[0] - old.before) < abs(latest[0] - old.after)
        return structs.replace(old, has_recovered=is_over)

    def merge(
        self, connection: Connection, stored: Sequence[Slowdown], blank: Slowdown
    ) -> list[Slowdown]:
        followed = []
        for one in stored:
            changes = (self._successors.get(old, old) for old in one.changes)
            followed.append(structs.replace(one, changes=tuple(changes)))
        taken = {(c.subject, c.good, c.bad, c.has_recovered) for f in followed for c in f.changes}
        new = [c for c in self._new if (c.subject, c.good, c.bad, c.has_recovered) not in taken]
        slowdowns, unchanged = [], set(stored)
        for one in _regroup(followed, new, blank, self._positions):
            seen = self._detected.get(one.changes[0])
            if seen and one.state is SlowdownState.OPEN:
                sides = ([run.run for run in side] for side in (seen.before, seen.after))
                found = differences(connection, seen.change.subject.stage, *sides)
                one = structs.replace(one, differences=found)
            slowdowns.append(one if one in unchanged else store.save_slowdown(connection, one))
        return slowdowns


def _is_same(old: SeriesChange, new: SeriesChange, is_near: bool) -> bool:
    step = old.after - old.before
    if step * (new.after - new.before) <= 0:
        return False
    if old.bad != new.bad and (new.after - old.after) / step > 0.5:  # a further step, soon after
        return False
    if old.has_recovered and not new.has_recovered:  # or else it has become slow once more
        return old.good != old.bad and (old.good, old.bad) == (new.good, new.bad)
    if (old.good, old.bad) == (new.good, new.bad) or not old.is_certain:
        return old.bad == new.bad or (is_near and new.is_certain)
    is_alike = max(abs(new.before - old.before), abs(new.after - old.after)) < abs(step) / 2
    return is_near or (is_alike and not old.has_recovered)


def _regroup(
    slowdowns: Sequence[Slowdown],
    new: Iterable[SeriesChange],
    blank: Slowdown,
    positions: _Positions,
) -> list[Slowdown]:
    """Each new change joins a slowdown, or starts one from `blank`."""
    slowdowns = [_summed_up(one, positions) for one in slowdowns]
    tests_first = sorted(new, key=lambda one: one.subject.kind == "stage")  # which follows them
    for change in sorted(tests_first, key=lambda one: positions[one.bad] - positions[one.good]):
        at = next((n for n, one in enumerate(slowdowns) if _belongs(change, one, positions)), None)
        if at is None:
            slowdowns.append(_summed_up(structs.replace(blank, changes=(change,)), positions))
        else:
            grown = structs.replace(slowdowns[at], changes=(*slowdowns[at].changes, change))
            slowdowns[at] = _summed_up(grown, positions)
    return slowdowns


def _span(one: SeriesChange | Slowdown, positions: _Positions) -> tuple[int, int]:
    """Twice a commit's position is the commit, and one more is the time until the next."""
    first = 2 * positions[one.good] + 1
    return first, max(first, 2 * positions[one.bad])


def _belongs(change: SeriesChange, slowdown: Slowdown, positions: _Positions) -> bool:
    """A nightly stage's wide range holds many steps, so overlapping alone proves nothing."""
    if slowdown.state is SlowdownState.DISMISSED:
        return False
    subject = change.subject
    others = [one for one in slowdown.changes if one.subject != subject]
    (start, end), (its_start, its_end) = _span(change, positions), _span(slowdown, positions)
    if len(others) < len(slowdown.changes) or max(start, its_start) > min(end, its_end):
        return False
    return any(
        (one.good, one.bad) == (change.good, change.bad)
        or one.subject.stage == subject.stage
        or one.subject.name == subject.name != ""
        for one in others
    )


def _summed_up(slowdown: Slowdown, positions: _Positions) -> Slowdown:
    lasting = [one for one in slowdown.changes if one.is_certain or not one.has_recovered]
    levels = levels_of(lasting)
    if not (changes := sorted(lasting, key=lambda one: _rank(one, levels[one]))):
        return structs.replace(slowdown, state=SlowdownState.DISMISSED)
    good = max((one.good for one in changes), key=positions.__getitem__)
    bad = min((one.bad for one in changes), key=positions.__getitem__)
    if positions[good] > positions[bad]:  # later runs have moved them apart
        good, bad = changes[0].good, changes[0].bad
    state = slowdown.state
    # An imported stage's series ends with the imports, so it might never show the recovery.
    followed = [one for one in changes if not one.subject.is_imported] or changes
    if all(one.has_recovered for one in followed):
        state = SlowdownState.RECOVERED
    elif state is SlowdownState.RECOVERED or (
        state is SlowdownState.DISMISSED and any(one.is_certain for one in changes)
    ):
        state = SlowdownState.OPEN
    suspects = positions[bad] - positions[good]
    return structs.replace(
        slowdown, changes=tuple(changes), good=good, bad=bad, suspects=suspects, state=state
    )


def _rank(change: SeriesChange, level: int) -> tuple[object, ...]:
    """Scripts and stages come last, since their tests are what can be mended."""
    size = abs(change.after - change.before) / max(abs(change.after), abs(change.before))
    return change.has_recovered, min(level, 2), -change.hours_a_week, -size, change.subject
