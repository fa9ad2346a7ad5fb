"""Keeps a repository's findings of slowdowns up to date with its runs."""

import bisect
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs
from sqlalchemy import Connection

from testyard.core.model.errors import UsageError
from testyard.core.store.database import Database
from testyard.core.workspace.git import Lineage
from testyard.slowdowns import store
from testyard.slowdowns.changes import Sighting, has_recovered, sighting, worsenings
from testyard.slowdowns.differences import differences, image_changes
from testyard.slowdowns.grouping import regroup
from testyard.slowdowns.model import Change, Slowdown, State, Subject
from testyard.slowdowns.queries import stage_runs
from testyard.slowdowns.series import RUNS_KEPT, Series, along, series_of
from testyard.slowdowns.statistics.steps import Step, find_all_steps


class Survey(Struct, frozen=True):
    findings: list[Slowdown]
    runs: int  # that were read
    elsewhere: int  # runs of commits that are not on the branch
    series: int
    longest: int  # of the series


def refresh(database: Database, repository: str, lineage: Lineage, branch: str) -> Survey:
    """Findings on commits of other branches are left alone."""
    with database.read() as connection:
        found = stage_runs(connection, repository)
        known = _on(lineage, store.find(connection, repository=repository))
    reader = _Reader(database, repository, lineage, known)
    groups = along(lineage, found)
    for runs in groups.values():
        with database.read() as connection:
            series = list(series_of(connection, repository, runs[-RUNS_KEPT:]))
        reader.read(series)
    blank = Slowdown(repository=repository, branch=branch, good="", bad="", suspects=0, changes=())
    with database.write() as connection:
        # Read again, since one may have been accepted or found meanwhile.
        stored = _on(lineage, store.find(connection, repository=repository))
        findings = reader.merge(connection, stored, structs.replace(blank, found=time.time()))
    ranges = {one.id: (one.good, one.bad) for one in stored}
    for at, one in enumerate(findings):
        if one.state is State.OPEN and ranges.get(one.id) != (one.good, one.bad):
            lines = image_changes(lineage.folder, one.good, one.bad) if one.suspects else ()
            findings[at] = amend(database, one.id, image_changes=lines)
    read = {one.run for runs in groups.values() for one in runs}
    elsewhere = len({one.run for one in found} - read)
    return Survey(findings, len(read), elsewhere, reader.series, reader.longest)


def judge(database: Database, number: int, is_accepted: bool, note: str = "") -> Slowdown:
    with database.read() as connection:
        state = finding(connection, number).state
    if state not in (State.OPEN, State.ACCEPTED):
        raise UsageError(f"slowdown {number} is closed already: it is {state}")
    return amend(database, number, state=State.ACCEPTED if is_accepted else State.OPEN, note=note)


def amend(database: Database, number: int, **fields: object) -> Slowdown:
    with database.write() as connection:
        return store.save(connection, structs.replace(finding(connection, number), **fields))


def finding(connection: Connection, number: int) -> Slowdown:
    if not (found := store.find(connection, id=number)):
        raise UsageError(f"there is no slowdown {number}", "List them with: testyard slowdowns")
    return found[0]


def _on(lineage: Lineage, findings: Sequence[Slowdown]) -> list[Slowdown]:
    def ends(finding: Slowdown) -> set[str]:
        return {finding.good, finding.bad}.union(*((c.good, c.bad) for c in finding.changes))

    return [one for one in findings if ends(one) <= lineage.positions.keys()]


class _Reader:
    """Holds what the series say now against the changes that are stored."""

    def __init__(
        self, database: Database, repository: str, lineage: Lineage, known: Sequence[Slowdown]
    ) -> None:
        self._database = database
        self._repository = repository
        self._positions = lineage.positions
        self._known: dict[Subject, list[Change]] = defaultdict(list)
        for change in (change for one in known for change in one.changes):
            self._known[change.subject].append(change)
        self._successors: dict[Change, Change] = {}
        self._new: list[Change] = []
        self._sightings: dict[Change, Sighting] = {}
        self.series = self.longest = 0

    def read(self, series: Sequence[Series]) -> None:
        for one, steps in zip(series, find_all_steps([s.values for s in series]), strict=True):
            self.series += bool(one.values)
            self.longest = max(self.longest, len(one.values))
            fresh = dict(self._changes(one, steps))
            for old in self._known.get(one.subject, ()):
                self._successors[old] = self._follow(old, one, fresh)
            self._new += fresh.values()

    def _changes(self, series: Series, steps: Sequence[Step]) -> Iterator[tuple[int, Change]]:
        for step, is_certain in worsenings(series, steps):
            with self._database.read() as connection:
                seen = sighting(connection, self._repository, series, step, is_certain)
            levels = [later.after for later in steps if later.index > step.index]
            is_over = has_recovered(seen.change, series.values[step.index :], levels)
            change = structs.replace(seen.change, has_recovered=is_over)
            self._sightings[change] = seen
            yield step.index, change

    def _follow(self, old: Change, series: Series, fresh: dict[int, Change]) -> Change:
        """Takes the step that `old` has become out of `fresh`. More runs can move a step."""
        if old.has_recovered and not old.is_certain:  # dismissed, though its points stay
            for at in [
                at for at, new in fresh.items() if (new.bad, new.is_certain) == (old.bad, False)
            ]:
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
                self._sightings[kept] = self._sightings[new]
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
        findings, unchanged = [], set(stored)
        for one in regroup(followed, new, blank, self._positions):
            seen = self._sightings.get(one.changes[0])
            if seen and one.state is State.OPEN:
                sides = ([run.run for run in side] for side in (seen.before, seen.after))
                found = differences(connection, seen.change.subject.stage, *sides)
                one = structs.replace(one, differences=found)
            findings.append(one if one in unchanged else store.save(connection, one))
        return findings


def _is_same(old: Change, new: Change, is_near: bool) -> bool:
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
