"""Ticks one repository's watch for slowdowns. Its checkouts hold up no command and no run."""

import threading

from testyard.bot.served import Served
from testyard.bot.server.loops import Backoff
from testyard.bot.slowdowns import Watch
from testyard.core.store.database import StoreError
from testyard.forge.errors import ForgeError

_REST = 600  # the budget frees up without a bell
_TRIES = 5


class Watcher:
    def __init__(self, served: Served, has_runs: threading.Event) -> None:
        self._watch = Watch(served)
        self._has_runs = has_runs
        self._backoff = Backoff(f"{served.key}: a bisection")

    def step(self) -> float:
        self._watch.look()
        try:
            can_go_on = self._watch.investigate()
        except (ForgeError, StoreError):  # an outage is waited out, however long
            raise
        except Exception as error:
            if self._backoff.failed(None, error) < _TRIES:
                return self._backoff.pause()
            self._watch.give_up("The server failed to launch a sample; its log says why.")
            can_go_on = True
        self._backoff.forget(None)
        self._has_runs.set()
        self._watch.tell()
        return 0 if can_go_on else _REST
