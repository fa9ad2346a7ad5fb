"""Asks the forge for what webhooks missed, and puts it into the inbox as they would have."""

import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from testyard.bot.obey import command_in
from testyard.bot.pulls import is_as_seen, take_in
from testyard.bot.served import Served
from testyard.bot.triggers import Triggers
from testyard.forge import events
from testyard.forge.errors import NotFound
from testyard.forge.events import Event, PullChange
from testyard.store import inbox, sightings
from testyard.store.sightings import Cursor, SeenBranch, SeenPull

_OVERLAP = 120  # seconds; a forge may list a comment only after a later one
_QUEUED = re.compile(r"gh-readonly-queue/(.+)/pr-\d+-[0-9a-f]{40,64}")


def has_baseline(served: Served) -> bool:
    with served.database.read() as connection:
        return bool(sightings.load(connection, served.key, Cursor, "comments").began)


def take_baseline(served: Served) -> None:
    """What was there before the first start triggers nothing, and its comments are history."""
    now = time.time()
    pulls, branches = served.forge.open_pull_requests(), served.forge.branches()
    with served.database.write() as connection:
        for pull in pulls:
            take_in(seen := SeenPull(), pull, time.time())
            sightings.save(connection, served.key, pull.number, seen)
        for branch in branches:
            sightings.save(connection, served.key, branch.name, SeenBranch(branch.sha))
        sightings.save(connection, served.key, "comments", Cursor(int(now), int(now)))


class Poller:
    def __init__(self, served: Served, interval: float) -> None:
        self._served = served
        self._name = served.forge.address.name
        self._interval = interval
        self._triggers = Triggers(served)
        self._comments: set[int] = set()  # these two: what the last round saw
        self._groups: dict[str, events.MergeGroupChanged] = {}

    def step(self) -> float:
        served = self._served
        with served.database.read() as connection:
            cursor = sightings.load(connection, served.key, Cursor, "comments")
        comments = served.forge.comments_since(
            datetime.fromtimestamp(max(cursor.began, cursor.reached - _OVERLAP), UTC)
        )
        tips = {branch.name: branch.sha for branch in served.forge.branches()}
        groups = dict(self._queued(tips))
        found = [*self._pulls(), *self._branches(tips), *self._group_changes(groups)]
        found += (
            events.CommentCreated(self._name, one)
            for one in comments
            if one.id not in self._comments and one.created.timestamp() >= cursor.began
            if not one.is_edited and command_in(one)
        )
        reached = max([cursor.reached, *(one.updated.timestamp() for one in comments)])
        if found or reached > cursor.reached:
            with served.database.write() as connection:
                inbox.add(connection, [(served.key, msgspec.json.encode(one)) for one in found])
                sightings.save(connection, served.key, "comments", Cursor(cursor.began, reached))
            served.has_events.set()
        self._comments, self._groups = {one.id for one in comments}, groups
        self._triggers.keep_schedules()
        return self._interval

    def _pulls(self) -> Iterator[Event]:
        forge = self._served.forge
        pulls = {str(pull.number): pull for pull in forge.open_pull_requests()}
        with self._served.database.read() as connection:
            known = sightings.load_all(connection, self._served.key, SeenPull)
        for number in [n for n, seen in known.items() if seen.is_open and n not in pulls]:
            try:
                pulls[number] = forge.pull_request(int(number))
            except NotFound:
                continue
        for number, pull in pulls.items():
            if not is_as_seen(pull, known.get(number, SeenPull())):
                yield events.PullRequestChanged(self._name, PullChange.PUSHED, pull, "")

    def _branches(self, tips: dict[str, str]) -> Iterator[Event]:
        with self._served.database.read() as connection:
            known = sightings.load_all(connection, self._served.key, SeenBranch)
        for name, sha in tips.items():
            if known.get(name, SeenBranch()).sha != sha and not _QUEUED.fullmatch(name):
                yield events.BranchPushed(self._name, name, sha, "")

    def _queued(self, tips: dict[str, str]) -> Iterator[tuple[str, events.MergeGroupChanged]]:
        for name, sha in tips.items() if self._served.forge.address.kind == "github" else ():
            if found := _QUEUED.fullmatch(name):
                yield (
                    sha,
                    events.MergeGroupChanged(
                        repository=self._name,
                        is_waiting=True,
                        head_sha=sha,
                        git_ref=f"refs/heads/{name}",
                        base_ref=found[1],
                    ),
                )

    def _group_changes(self, groups: dict[str, events.MergeGroupChanged]) -> Iterator[Event]:
        yield from (groups[sha] for sha in groups.keys() - self._groups.keys())
        for sha in self._groups.keys() - groups.keys():
            yield msgspec.structs.replace(self._groups[sha], is_waiting=False)
