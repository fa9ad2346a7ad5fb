"""The server's own loops in this process, a step at a time, so that a forge's clock can leap."""

import sys

import pytest

from testyard.bot.context import Policy, RepoContext, ServerContext
from testyard.bot.dispatch import InboxDispatcher
from testyard.bot.polling import has_initial_state, note_initial_state, polling_steps
from testyard.bot.sending import Sender
from testyard.bot.store import inbox, last_seen, outbox, pipelines
from testyard.core.store.database import Database
from testyard.worker.masking import Mask

INTERVAL = 30


class Unpaced:
    def wait(self, interval):
        """A leaping clock cannot shorten the real second between two writes."""


class Stepped:
    """It polls, handles events and writes to the forge. Its pipelines only wait."""

    def __init__(self, hosted, folder, **options):
        folder.mkdir(exist_ok=True)
        self.database = Database(folder)
        server = ServerContext({}, sys.executable, None, Mask([], ""))
        self.repo = RepoContext(hosted.client(**options), Policy(), server, self.database)
        if not has_initial_state(self.repo):
            note_initial_state(self.repo)
        self.polls = polling_steps(self.repo, INTERVAL)
        self._dispatcher, self._sender = InboxDispatcher(self.repo), Sender(self.repo, Unpaced())

    def poll(self):
        for step in self.polls.values():
            step()

    def act(self):
        for step in (self._dispatcher.step, self._sender.step):
            while step() == 0:
                pass

    def round(self):
        self.poll()
        self.act()

    def _read(self, query, *args, **more):
        with self.database.read() as connection:
            return query(connection, *args, **more)

    def seen(self, number):
        return self._read(last_seen.load, self.repo.key, last_seen.SeenPull, number)

    def pipelines(self, **which):
        return self._read(pipelines.find, **which)

    def inbox(self):
        return self._read(inbox.waiting, self.repo.key)

    def outbox(self):
        return self._read(outbox.due, self.repo.key)


@pytest.fixture
def start(tmp_path):
    """Each call is a start of the same server."""
    started = []

    def call(hosted):
        clock = {"clock": hosted.site.now} if hosted.kind == "github" else {}
        started.append(Stepped(hosted, tmp_path / "state", **clock))
        return started[-1]

    yield call
    for server in started:
        server.database.close()
