"""Works through one repository's inbox, which `webhooks` and `polling` fill.

It hands a comment to `commands`, a changed pull request to `pulls`, and a push or a merge group to
`triggers`. An event may be handled twice, and still acts only once.
"""

import logging
import time
from collections import deque

import msgspec

from testyard.bot.commands import command_in, handle_comment
from testyard.bot.context import RepoContext
from testyard.bot.loops import Backoff
from testyard.bot.pulls import catch_up, handle_deletion, is_as_seen, note_head
from testyard.bot.store import inbox, last_seen, pipelines
from testyard.bot.store.last_seen import SeenPull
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


class InboxDispatcher:
    def __init__(self, repo: RepoContext) -> None:
        self._repo = repo
        self._triggers = Triggers(repo)
        self._backoff = Backoff(f"{repo.key}: an event")
        # Comments that were no commands. A forge's lists hide an edit made in the first second.
        self._prose: deque[int] = deque(maxlen=10_000)

    def step(self) -> float:
        repo, done = self._repo, []
        held: set[object] = set()  # subjects whose later events must wait their turn
        with repo.database.read() as connection:
            waiting = inbox.waiting(connection, repo.key)
        urgent: set[object] | None = None  # known once the quota runs short
        for stored in waiting:
            event = _decode(stored.event)
            subject = _subject(event)
            if repo.forge.is_down_to(Reserve.COMMANDS):
                urgent = self._urgent(waiting) if urgent is None else urgent
                if _can_wait(event, urgent):
                    continue
            if subject in held or not self._try(subject, event, stored.received):
                held.add(subject)
                continue
            done.append(stored.id)
            if len(done) == _AT_ONCE:
                break
        if done:
            with repo.database.write() as connection:
                inbox.remove(connection, done)
            time.sleep(_GATHERING)
        # What was done may have made another event urgent.
        return 0 if len(done) == _AT_ONCE or (done and urgent) else self._backoff.pause()

    def _urgent(self, waiting: list[inbox.StoredEvent]) -> set[object]:
        """The pull requests and heads that have a pipeline, or a command that may start one."""
        found = (_decode(stored.event) for stored in waiting)
        comments = (one.comment for one in found if isinstance(one, values.CommentCreated))
        with self._repo.database.read() as connection:
            pulls, heads = pipelines.pulls_and_heads(connection, self._repo.key)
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
            if not self._repo.is_reachable():
                return False
            _log.warning("%s: an event is dropped, since %s is gone", self._repo.key, subject)
        self._backoff.forget(subject)
        return True

    def _handle(self, event: Event, received: float) -> None:
        match event:
            case values.CommentCreated() if command_in(event.comment):
                handle_comment(self._repo, self._triggers, event, self._prose)
            case values.CommentCreated():
                self._prose.append(event.comment.id)
            case values.PullRequestChanged():
                self._pull_changed(event, received)
            case values.PullRequestGone():
                handle_deletion(self._repo, event.number)
            case values.BranchPushed():
                self._triggers.branch_moved(event.branch)
            case values.MergeGroupChanged():
                self._triggers.group_changed(event)

    def _pull_changed(self, event: values.PullRequestChanged, received: float) -> None:
        """The event only proves what the head once was, so the forge is asked what it is now."""
        repo, then = self._repo, event.pull_request
        with repo.database.read() as connection:
            seen = last_seen.load(connection, repo.key, SeenPull, then.number)
        known = seen.heads.get(then.head_sha)
        note_head(seen, then, received)
        may_be_stale = event.change is values.PullChange.OPENED
        if may_be_stale or not is_as_seen(then, seen) or seen.heads[then.head_sha] != known:
            now = repo.forge.pull_request(then.number)
            catch_up(repo, self._triggers, now, seen, time.time())


def _can_wait(event: Event, urgent: set[object]) -> bool:
    """Whether it can wait for more quota. Nothing waits that could change a gate or a run."""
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
