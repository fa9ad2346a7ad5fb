"""Finds changed pull requests, at a cost that does not grow with the number of open ones.

A round reads those whose time of change has moved. Some changes leave that time as it was, such
as renaming a label or a base branch, so a sweep also goes through the open ones, a page a round.
"""

from collections.abc import Iterable
from datetime import datetime

from testyard.bot.pulls import is_as_seen
from testyard.bot.served import Served
from testyard.bot.server.polling.found import OVERLAP, deliver
from testyard.bot.store import sightings
from testyard.bot.store.sightings import Cursor, SeenPull
from testyard.forge.errors import NotFound
from testyard.forge.transport import Reserve
from testyard.forge.values import (
    PullChange,
    PullRequest,
    PullRequestChanged,
    PullRequestGone,
    PullState,
)


class PullPoller:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._page = 1  # the next of the sweep
        self._swept: set[int] = set()
        self._has_swept_all = False
        self._asked: dict[int, datetime] = {}  # after these, at that time of change

    def look(self) -> None:
        self._read_latest()
        # The first sweep is made at once, for what happened while the server was down.
        while not self._served.forge.is_down_to(Reserve.COMMANDS):
            self._sweep()
            if self._has_swept_all:
                return

    def _read_latest(self) -> None:
        served, now = self._served, self._served.forge.now()
        with served.database.read() as connection:
            reached = sightings.load(connection, served.key, Cursor, "pulls").reached
        # Without a cursor, the first sweep finds what is older.
        listed = served.forge.pull_requests_since((reached or now) - OVERLAP)
        self._doubt(listed)
        found = _changes(served, listed)
        if found or abs(now - reached) > OVERLAP / 2:  # or each quiet round would be a write
            deliver(served, found, pulls=Cursor(reached=now))

    def _sweep(self) -> None:
        served = self._served
        pulls, has_more = served.forge.page_of_open_pull_requests(self._page, len(self._swept))
        deliver(served, _changes(served, pulls))
        if self._has_swept_all:  # the first must be quick
            self._doubt(pulls)
        self._swept |= {pull.number for pull in pulls}
        if has_more:
            self._page += 1
            return
        missing = seen_open(served).keys() - self._swept
        self._page, self._swept, self._has_swept_all = 1, set(), True
        ask_after(served, missing)  # closed, or passed over as the pages shifted

    def _doubt(self, pulls: list[PullRequest]) -> None:
        """After a push between closing and reopening, Gitea's lists keep the old head for good."""
        forge = self._served.forge
        found = [
            one
            for one in (pulls if forge.address.kind == "gitea" else ())
            if one.state is PullState.OPEN and self._asked.get(one.number) != one.updated
        ]
        settled = forge.now() - 2  # another change in the same second would leave the time alone
        name = forge.address.name
        deliver(self._served, [PullRequestChanged(name, PullChange.OPENED, p, "") for p in found])
        self._asked |= {p.number: p.updated for p in found if p.updated.timestamp() < settled}


def seen_open(served: Served) -> dict[int, SeenPull]:
    with served.database.read() as connection:
        known = sightings.load_all(connection, served.key, SeenPull)
    return {int(number): seen for number, seen in known.items() if seen.is_open}


def ask_after(served: Served, numbers: Iterable[int]) -> None:
    """One by one, while the quota allows. The next sweep finds the rest."""
    for number in sorted(numbers):
        if served.forge.is_down_to(Reserve.COMMANDS):
            return
        try:
            deliver(served, _changes(served, [served.forge.pull_request(number)]))
        except NotFound:
            deliver(served, [PullRequestGone(served.forge.address.name, number)])


def _changes(served: Served, pulls: list[PullRequest]) -> list[PullRequestChanged]:
    with served.database.read() as connection:
        known = sightings.load_some(connection, served.key, SeenPull, [p.number for p in pulls])
    return [
        PullRequestChanged(served.forge.address.name, PullChange.PUSHED, pull, "")
        for pull in pulls
        if _is_news(pull, known.get(str(pull.number), SeenPull()))
    ]


def _is_news(pull: PullRequest, seen: SeenPull) -> bool:
    return (seen.is_open or pull.state is PullState.OPEN) and not is_as_seen(pull, seen)
