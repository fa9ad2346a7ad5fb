"""One owner for each run."""

import os
import socket
import time

from testyard.core.store.runs import Runs
from testyard.worker import processes

_SECONDS = 30


class Lease:
    def __init__(self, runs: Runs, run_id: int) -> None:
        self._runs = runs
        self._run_id = run_id
        me = processes.look_up(os.getpid())
        assert me
        self._owner = f"{socket.gethostname()} {me.pid} {me.born}"
        self._renewed = 0.0
        self.holder = ""

    def hold(self) -> bool:
        """Take or keep the lease. If false, `holder` says who has it."""
        if time.time() - self._renewed < _SECONDS / 6:
            return True
        holder = self._runs.lease(self._run_id, self._owner, _SECONDS, _is_dead)
        if holder:
            host, pid, _ = holder.split()
            self.holder = f"process {pid} on {host}"
            return False
        self._renewed = time.time()
        return True

    def release(self) -> None:
        self._runs.release(self._run_id, self._owner)
        self._renewed = 0


def _is_dead(owner: str) -> bool:
    """On another host only time can tell."""
    host, pid, born = owner.split()
    return host == socket.gethostname() and not processes.is_alive(int(pid), int(born))
