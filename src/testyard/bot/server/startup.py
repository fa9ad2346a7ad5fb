"""The checks before the server listens. Each says what is missing and how to put it right."""

import fcntl
import json
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from testyard.bot.posts import refresh_gate
from testyard.bot.served import CHECKOUTS, Served
from testyard.bot.server.config import ServerConfig
from testyard.bot.server.polling.baseline import has_baseline, take_baseline
from testyard.bot.store import pipelines, sightings
from testyard.core.model.errors import UsageError
from testyard.core.store.database import Database
from testyard.core.store.runs import Runs
from testyard.core.workspace.checkout import NotFetched
from testyard.forge.errors import ForgeError, ForgeUnavailable
from testyard.slowdowns import bisection_store

_PROBE = """
import json, os, sys
shown, hidden = json.loads(sys.argv[1])
if not os.access(sys.executable, os.X_OK):
    sys.exit("Install testyard with a Python that the jobs' account may run.")
print(json.dumps([
    os.getuid(),
    "TESTYARD_PROBE" in os.environ,
    [path for path in shown if not os.access(path, os.R_OK | os.W_OK | os.X_OK)],
    [path for path in hidden if os.access(path, os.R_OK)],
]))
"""
_log = logging.getLogger(__name__)


def claim_state(state: Path) -> IO[str]:
    """The folder is this server's for as long as the returned file is open."""
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (state / "server.lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"another server uses {state}", "Stop it first.") from None
    except OSError as error:
        raise UsageError(f"cannot keep state in {state}: {error.strerror}") from None
    shutil.rmtree(state / CHECKOUTS, ignore_errors=True)
    (state / CHECKOUTS).mkdir(exist_ok=True)
    return lock


def sweep_snapshots(database: Database) -> None:
    """Remove those that a crash left without a run."""
    with database.read() as connection:
        running = [pipelines.get(connection, one).run for one in pipelines.running(connection)]
        running += bisection_store.samples_under_way(connection)
    snapshots = (Runs(database).get(run).snapshot for run in running if run)
    needed = {Path(snapshot.archive) for snapshot in snapshots if snapshot}
    for archive in set(database.home.glob("snapshots/*.tar")) - needed:
        archive.unlink()


def refresh_gates(served: Served) -> None:
    """An older release may have set a status that the facts do not give."""
    with served.database.write() as connection:
        for head in sightings.tested_heads(connection, served.key):
            refresh_gate(connection, served, head)


def check_forges(repositories: list[Served]) -> None:
    problems = [problem for served in repositories for problem in _forge_problems(served)]
    if problems:
        raise UsageError("\n".join(problems))


def _forge_problems(served: Served) -> Iterator[str]:
    """An outage stops only a first start: runs in flight must be seen to their end."""
    is_known = has_baseline(served)
    try:
        problems = served.forge.problems()
        yield from map(str, problems)
        if not (problems or is_known):
            take_baseline(served)
    except (ForgeError, NotFetched) as error:
        if is_known and isinstance(error, ForgeUnavailable):
            _log.warning("%s cannot be reached, so its token is unchecked: %s", served.key, error)
        else:
            yield f"cannot reach {served.forge.address.url}: {error}"


def check_job_account(config: ServerConfig, env: Mapping[str, str]) -> None:
    """Tries `run_as` out, rather than take it on trust."""
    os.umask(0o027)  # jobs read through the group, and write only where they are let
    shared = [_share(Path(pool.workdir or "")) for pool in config.pools.values()]
    keys = [one.app_key_file for one in config.repositories if one.app_key_file]
    paths = json.dumps([shared, [str(config.state), *keys]])
    command = [*config.jobs.run_as, sys.executable, "-I", "-c", _PROBE, paths]
    try:
        given = {**env, "TESTYARD_PROBE": "1"}
        done = subprocess.run(command, env=given, cwd="/", capture_output=True, timeout=60)
        said = done.stderr.decode(errors="replace").strip()
        uid, keeps_environment, closed, exposed = json.loads(done.stdout or "[]")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"run_as does not work: {error}") from None
    except ValueError:
        raise UsageError(f"run_as cannot run {sys.executable}", said) from None
    if uid in (0, os.getuid()):
        raise UsageError("run_as leads to root or to the server's account", "Name another one.")
    if not keeps_environment:
        raise UsageError("run_as drops the jobs' environment", "With sudo, add -E.")
    if closed:
        fix = "Give the workdir a group that holds both accounts, and the mode 2750."
        raise UsageError(f"jobs cannot use {closed[0]}", fix)
    if exposed:
        raise UsageError(f"jobs can read {exposed[0]}", f"Run: chmod go= {exposed[0]}")


def _share(workdir: Path) -> str:
    """Jobs store the images that they build here, beside the runs."""
    try:
        (workdir / "images").mkdir(exist_ok=True)
        (workdir / "images").chmod(0o2770)
    except OSError as error:
        raise UsageError(f"cannot use the workdir {workdir}: {error.strerror}") from None
    return str(workdir / "images")
