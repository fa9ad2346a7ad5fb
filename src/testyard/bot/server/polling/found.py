"""Stores what a round has found."""

from collections.abc import Sequence

import msgspec

from testyard.bot.served import Served
from testyard.bot.store import inbox, sightings
from testyard.bot.store.sightings import Cursor
from testyard.forge.values import Event

OVERLAP = 120  # seconds; a forge may list a change only after a later one


def deliver(served: Served, found: Sequence[Event], **cursors: Cursor) -> None:
    """A cursor moves in the same transaction, so that a crash skips nothing."""
    if found or cursors:
        with served.database.write() as connection:
            # Each round finds a change again until its event has been handled.
            waiting = {letter.event for letter in inbox.waiting(connection, served.key)}
            encoded = map(msgspec.json.encode, found)
            inbox.add(connection, [(served.key, one) for one in encoded if one not in waiting])
            for name, cursor in cursors.items():
                sightings.save(connection, served.key, name, cursor)
    if found:
        served.has_events.set()
