"""What was there before the first start triggers nothing, and its comments are history."""

import time

from testyard.bot.pulls import take_in
from testyard.bot.served import Served
from testyard.bot.store import sightings
from testyard.bot.store.sightings import Cursor, SeenBranch, SeenPull


def has_baseline(served: Served) -> bool:
    with served.database.read() as connection:
        return bool(sightings.load(connection, served.key, Cursor, "comments").began)


def take_baseline(served: Served) -> None:
    now = time.time()
    pulls, tips = served.forge.open_pull_requests(), served.mirror.remote_tips()
    with served.database.write() as connection:
        for pull in pulls:
            take_in(seen := SeenPull(), pull, time.time())
            sightings.save(connection, served.key, pull.number, seen)
        for branch, tip in tips.items():
            sightings.save(connection, served.key, branch, SeenBranch(tip))
        sightings.save(connection, served.key, "comments", Cursor(int(now), int(now)))
