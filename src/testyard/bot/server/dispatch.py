"""Works through one repository's inbox. An event may be handled twice, and acts once."""

import logging
import time
from collections import deque

import msgspec

from testyard.bot.approval import note_head
from testyard.bot.obey import command_in, obey
from testyard.bot.pulls import catch_up, is_as_seen, let_go
from testyard.bot.served import Served
from testyard.bot.server.loops import Backoff
from testyard.bot.store import inbox, pipelines, sightings
from testyard.bot.store.sightings import SeenPull
from testyard.bot.triggers import Triggers
from testyard.forge import values
from testyard.forge.errors import NotFound
from testyard.forge.transport import Reserve
from testyard.forge.values import Event

_AT_ONCE = 1000
_GATHERING = 0.02  # seconds, so that a flood is taken in batches
_TRIES_IF_GONE = 8  # a forge can announce a pull request before it serves it
_decode = msgspec.json.Decoder(Event).decode
_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._triggers = Triggers(served)
        self._backoff = Backoff(f"{served.key}: an event")
        # A forge counts whole seconds, so its lists hide an edit made in a comment's first one.
        self._prose: deque[int] = deque(maxlen=10_000)

    def step(self) -> float:
        served, done = self._served, []
        held: set[object] = set()  # subjects whose later events must wait their turn
        with served.database.read() as connection:
            letters = inbox.waiting(connection, served.key)
        urgent: set[object] | None = None  # known once the quota runs short
        for letter in letters:
            event = _decode(letter.event)
            subject = _subject(event)
            if served.forge.is_down_to(Reserve.COMMANDS):
                urgent = self._urgent(letters) if urgent is None else urgent
                if _can_wait(event, urgent):
                    continue
            if subject in held or not self._try(subject, event, letter.received):
                held.add(subject)
                continue
            done.append(letter.id)
            if len(done) == _AT_ONCE:
                break
        if done:
            with served.database.write() as connection:
                inbox.remove(connection, done)
            time.sleep(_GATHERING)
        # What was done may have made another event urgent.
        return 0 if len(done) == _AT_ONCE or (done and urgent) else self._backoff.pause()

    def _urgent(self, letters: list[inbox.Letter]) -> set[object]:
        """The pull requests and heads that have a pipeline, or a command that may start one."""
        found = (_decode(letter.event) for letter in letters)
        comments = (one.comment for one in found if isinstance(one, values.CommentCreated))
        with self._served.database.read() as connection:
            pulls, heads = pipelines.pulls_and_heads(connection, self._served.key)
        return {*pulls, *heads, *(one.pull_request for one in comments if command_in(one))}

    def _try(self, subject: object, event: Event, received: float) -> bool:
        if not self._backoff.is_due(subject):
            return False
        try:
            self._handle(event, received)
        except Exception as error:
            failures = self._backoff.failed(subject, error)
            if not isinstance(error, NotFound) or failures < _TRIES_IF_GONE:
                return False
            if not self._served.is_reachable():
                return False
            _log.warning("%s: an event is dropped, since %s is gone", self._served.key, subject)
        self._backoff.forget(subject)
        return True

    def _handle(self, event: Event, received: float) -> None:
        match event:
            case values.CommentCreated() if command_in(event.comment):
                obey(self._served, self._triggers, event, self._prose)
            case values.CommentCreated():
                self._prose.append(event.comment.id)
            case values.PullRequestChanged():
                self._pull_changed(event, received)
            case values.PullRequestGone():
                let_go(self._served, event.number)
            case values.BranchPushed():
                self._triggers.branch_moved(event.branch)
            case values.MergeGroupChanged():
                self._triggers.group_changed(event)

    def _pull_changed(self, event: values.PullRequestChanged, received: float) -> None:
        """The event proves that its head once was the head. What holds now, the forge says."""
        served, then = self._served, event.pull_request
        with served.database.read() as connection:
            seen = sightings.load(connection, served.key, SeenPull, then.number)
        known = seen.heads.get(then.head_sha)
        note_head(seen, then, received)
        may_be_stale = event.change is values.PullChange.OPENED
        if may_be_stale or not is_as_seen(then, seen) or seen.heads[then.head_sha] != known:
            now = served.forge.pull_request(then.number)
            catch_up(served, self._triggers, now, seen, time.time())


def _can_wait(event: Event, urgent: set[object]) -> bool:
    """For the next hour's quota. Nothing waits that could change a gate or stop a run."""
    if isinstance(event, values.PullRequestChanged):
        return urgent.isdisjoint((event.pull_request.number, event.pull_request.head_sha))
    return isinstance(event, values.BranchPushed)


def _subject(event: Event) -> object:
    match event:
        case values.CommentCreated():
            return event.comment.pull_request
        case values.PullRequestChanged():
            return event.pull_request.number
        case values.PullRequestGone():
            return event.number
        case values.BranchPushed():
            return event.branch
        case values.MergeGroupChanged():
            return event.head_sha
    return None
