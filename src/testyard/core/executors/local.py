"""Runs attempts on this machine, each in a session of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from testyard.core.executors.base import (
    OWN_ACCOUNT,
    Account,
    Executor,
    JobStatus,
    Launch,
    Obstacle,
    Refused,
    Waiting,
)
from testyard.core.executors.devices import Devices
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import StagePlan
from testyard.core.model.run import Attempt
from testyard.core.model.units import count
from testyard.worker import processes
from testyard.worker.folder import MARKER_VARIABLE, AttemptFolder

_CANCEL_PATIENCE = 60  # the supervisor needs a few seconds, unless it is stopped or stuck


def start_supervisor(
    folder: AttemptFolder,
    env: Mapping[str, str] | None = None,
    locks: Sequence[int] = (),
    account: Account = OWN_ACCOUNT,
    detached: bool = True,
) -> subprocess.Popen[bytes]:
    with folder.supervisor_log.open("ab") as log:
        account.hand_over(folder.path)
        return subprocess.Popen(
            [*account.prefix, sys.executable, "-I", folder.worker, "supervise", folder.path],
            cwd=folder.path,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=locks,
            start_new_session=True,
            preexec_fn=None if detached else lambda: processes.die_with_parent(signal.SIGTERM),
        )


def run_supervisor(folder: AttemptFolder) -> None:
    """For a job that belongs to no stored run, and so must not outlive this process."""
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    supervisor = start_supervisor(folder, detached=False)
    try:
        supervisor.wait()
    finally:
        supervisor.terminate()
        supervisor.wait()
        signal.signal(signal.SIGTERM, handler)


class LocalExecutor(Executor):
    is_local = True

    def __init__(self, env: Mapping[str, str], account: Account = OWN_ACCOUNT) -> None:
        super().__init__(env, account)
        self._devices = Devices(env)
        self._children: list[subprocess.Popen[bytes]] = []

    @staticmethod
    def obstacles(stage: StagePlan) -> Iterator[Obstacle]:
        config, pool = stage.config, stage.pool
        fix = f'Set executor = "slurm" under [pool.{pool.name}], here or in the site file.'
        if config.nodes > 1:
            yield f"it takes {config.nodes} nodes, and its pool is this one machine", fix
        if stage.uses_pyxis or config.launcher == "srun":
            yield f"{'pyxis' if stage.uses_pyxis else 'srun'} works only in a Slurm job", fix

    def launch(self, launch: Launch) -> str | Waiting | Refused:
        lease = self._devices.lease(launch)
        if lease is None:
            return Waiting(f"for {count(launch.stage.devices or 1, 'free GPU')}")
        with contextlib.closing(lease):  # the supervisor holds it from here on
            locks = [one.fileno() for one in lease.sockets]
            folder = AttemptFolder(launch.attempt.folder)
            env = {**self._env, **launch.secrets, **lease.env}
            child = start_supervisor(folder, env, locks, self._account)
        self._children.append(child)
        process = processes.look_up(child.pid)
        return f"{socket.gethostname()} {child.pid} {process.born if process else 0}"

    def find(self, attempt: Attempt) -> str | Waiting | None:
        # One that has not claimed its folder yet can safely be launched again.
        claim = AttemptFolder(attempt.folder).claimant()
        return f"{claim['host']} {claim['pid']} {claim['born']}" if claim else None

    def poll(self, attempts: Sequence[Attempt]) -> list[JobStatus]:
        self._children = [child for child in self._children if child.poll() is None]
        return [self._status(attempt) for attempt in attempts]

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            asked = AttemptFolder(attempt.folder).cancel.stat().st_mtime
            if time.time() - asked > _CANCEL_PATIENCE and (pid := self._supervisor(attempt)):
                processes.send(pid, signal.SIGKILL)

    def _status(self, attempt: Attempt) -> JobStatus:
        if self._supervisor(attempt):
            return JobStatus("running")
        # Only a supervisor that was killed leaves anything.
        processes.end(lambda: processes.carrying(MARKER_VARIABLE, os.fspath(attempt.folder)))
        return JobStatus("gone", "its supervisor ended unexpectedly")

    def _supervisor(self, attempt: Attempt) -> int | None:
        return self._living(attempt, attempt.handle) or self._living(attempt, self.find(attempt))

    def _living(self, attempt: Attempt, handle: object) -> int | None:
        if not isinstance(handle, str) or not handle:
            return None
        host, pid, born = handle.split()
        if host != socket.gethostname():
            message = f"{attempt.shard} of run {attempt.run} was started on {host}"
            raise UsageError(message, "Resume or cancel the run there.")
        return int(pid) if processes.is_alive(int(pid), int(born)) else None
