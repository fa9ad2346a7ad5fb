"""Empties one repository's outbox, one write at a time."""

import logging
import threading
import time

import msgspec

from testyard.bot.holding import hold_back
from testyard.bot.posts import MARKER
from testyard.bot.served import Served
from testyard.bot.server.loops import Backoff
from testyard.bot.store import outbox
from testyard.bot.store.outbox import Write
from testyard.forge.errors import ForgeRefused, NotFound
from testyard.forge.transport import Reserve
from testyard.forge.values import CommitStatus, StatusState

_SETTLING = 2  # seconds in which a write that got no answer may still land
_HOPELESS = (404, 410, 422)  # unlike 401 and 403, which a new token or permission ends
_log = logging.getLogger(__name__)


class Pace:
    """The time between writes. A forge counts them for the account, not for each repository."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = 0.0

    def wait(self, interval: float) -> None:
        with self._lock:
            time.sleep(max(0, self._next - time.monotonic()))
            self._next = time.monotonic() + interval


class Sender:
    def __init__(self, served: Served, pace: Pace) -> None:
        self._served = served
        self._pace = pace
        self._backoff = Backoff(f"{served.key}: a write")

    def step(self) -> float:
        if self._next() is None:
            return self._backoff.pause()
        self._pace.wait(self._served.forge.write_interval)
        if write := self._next():  # asked again, for the latest wording
            try:
                self._send(write)
            except Exception as error:  # one bad write must not hold up the others
                is_hopeless = isinstance(error, ForgeRefused) and error.status in _HOPELESS
                if not (is_hopeless and self._served.is_reachable()):
                    self._backoff.failed(write.id, error)
                    return 0
                _log.warning("%s: a write is given up: %s", self._served.key, error)
            self._backoff.forget(write.id)
            with self._served.database.write() as connection:
                outbox.settle(connection, write)
        return 0

    def _next(self) -> Write | None:
        is_short = self._served.forge.is_down_to(Reserve.COMMANDS)
        with self._served.database.read() as connection:
            waiting = outbox.due(connection, self._served.key, only_urgent=is_short)
            due = filter(self._backoff.is_due, waiting)
            holding = outbox.holds_due(connection, self._served.key)
            writes = (outbox.get(connection, one) for one in due)
            return next(
                (one for one in writes if not (one.sha in holding and _is_green(one))), None
            )

    def _send(self, write: Write) -> None:
        forge = self._served.forge
        if write.sha and write.pull:
            hold_back(self._served, write.pull, write.sha)
            return
        if write.sha:
            forge.set_status(write.sha, msgspec.json.decode(write.body, type=CommitStatus))
            return
        assert write.pull
        marker = f"{MARKER}{write.marker} -->"
        body = f"{marker}\n{write.body}"
        if comment := write.comment or self._find(write, write.pull, marker):
            try:
                forge.edit_comment(comment, body)
            except NotFound:
                pass  # someone has deleted it
            else:
                return
        self._note(write, None)
        self._note(write, forge.create_comment(write.pull, body).id)

    def _find(self, write: Write, pull: int, marker: str) -> int | None:
        if write.tried is None:
            return None
        time.sleep(min(max(0, write.tried + _SETTLING - time.time()), _SETTLING))
        for one in self._served.forge.comments(pull):
            if one.body.startswith(marker) and one.author == self._served.login:
                self._note(write, one.id)
                return one.id
        return None

    def _note(self, write: Write, comment: int | None) -> None:
        with self._served.database.write() as connection:
            outbox.note_comment(connection, write.id, comment, time.time())


def _is_green(write: Write) -> bool:
    """Such a status waits until those that must not merge on it are held back."""
    status = None if write.pull else msgspec.json.decode(write.body, type=CommitStatus)
    return status is not None and status.state is StatusState.SUCCESS
