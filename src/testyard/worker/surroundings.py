"""What keeps concurrent jobs on one machine apart: a temporary folder and a port each."""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import socket
import tempfile
from collections.abc import Iterator

from .job import Job

_PORTS = range(10_000, 20_000)  # below those that the kernel hands out, and torch's default


@contextlib.contextmanager
def surroundings(job: Job) -> Iterator[dict[str, str]]:
    """Yields the tests' environment."""
    # Not in the attempt's folder: the path of a Unix socket must be short, and its disk local.
    scratch = tempfile.mkdtemp(prefix="testyard-")
    try:
        with _reserved_port() as port:
            own = {"TMPDIR": scratch, "TESTYARD_PORT": str(port), "MASTER_PORT": str(port)}
            env = {"PYTHONHASHSEED": str(job.seed), **os.environ, **own, **job.env}
            env.pop("PYTEST_CURRENT_TEST", None)
            _put_on_path(job.python, env)
            yield env
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _put_on_path(python: str, env: dict[str, str]) -> None:
    """Commands that say `python` mean the tests' interpreter."""
    folder, path = os.path.dirname(python), env.get("PATH", os.defpath)
    in_virtual_environment = os.path.exists(os.path.join(folder, "..", "pyvenv.cfg"))
    if folder and (in_virtual_environment or folder not in path.split(os.pathsep)):
        env["PATH"] = folder + os.pathsep + path


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """A free port. Other jobs pass it over while we hold an abstract socket of its name."""
    for port in random.sample(_PORTS, 200):
        with socket.socket(socket.AF_UNIX) as reservation:
            try:
                reservation.bind(f"\0testyard-port-{port}")
                with socket.socket() as trial:
                    trial.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield port
            return
    raise OSError(f"found no free port from {_PORTS.start} to {_PORTS.stop}")
