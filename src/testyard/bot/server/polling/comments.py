"""Finds new commands, in one list of the whole repository's latest comments."""

from datetime import UTC, datetime

from testyard.bot.obey import command_in
from testyard.bot.served import Served
from testyard.bot.server.polling.found import OVERLAP, deliver
from testyard.bot.store import sightings
from testyard.bot.store.sightings import Cursor
from testyard.forge.values import CommentCreated


class CommentPoller:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._listed: set[int] = set()  # in the last round

    def look(self) -> None:
        served = self._served
        with served.database.read() as connection:
            cursor = sightings.load(connection, served.key, Cursor, "comments")
        comments = served.forge.comments_since(
            datetime.fromtimestamp(max(cursor.began, cursor.reached - OVERLAP), UTC)
        )
        found = [
            CommentCreated(served.forge.address.name, one, is_edit=one.is_edited)
            for one in comments
            if one.id not in self._listed and one.created.timestamp() >= cursor.began
            if command_in(one)
        ]
        # It moves only with a comment, since the same question again is answered for free.
        reached = max([cursor.reached, *(one.updated.timestamp() for one in comments)])
        if found or reached > cursor.reached:
            deliver(served, found, comments=Cursor(cursor.began, reached))
        self._listed = {one.id for one in comments}
