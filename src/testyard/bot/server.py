"""Starts the bot: it takes the secrets, checks what it needs, and starts the loops.

`dashboard.server` calls this, and then serves the webhooks' route beside the dashboard. Each check
says what is missing and how to put it right.
"""

import fcntl
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from msgspec import structs
from starlette.routing import Route

from testyard.bot.actions import refresh_gate
from testyard.bot.config import RepositoryConfig, ServerConfig, job_environment, require_variables
from testyard.bot.context import CHECKOUTS, Policy, RepoContext, ServerContext
from testyard.bot.dispatch import InboxDispatcher
from testyard.bot.incidents.watcher import IncidentWatcher
from testyard.bot.loops import Signal, start_loop
from testyard.bot.notices.notice import queue_of
from testyard.bot.notices.outlet import Outlet, open_outlets
from testyard.bot.notices.pools import PoolWatcher
from testyard.bot.notices.sending import NoticeSender
from testyard.bot.polling import has_initial_state, note_initial_state, polling_steps
from testyard.bot.prepare import Preparer
from testyard.bot.repairs.keeper import RepairKeeper
from testyard.bot.running import RunTicker
from testyard.bot.sending import Pace, Sender
from testyard.bot.slowdowns import SlowdownWatcher
from testyard.bot.store import last_seen, outbox, pipelines
from testyard.bot.waivers.trials import WaiverTrials
from testyard.bot.webhooks import WebhookReceiver
from testyard.core.config.files import read_text
from testyard.core.engine.pruning import Pruner, Remover, pruned_summary
from testyard.core.executors import Executors, executor_of
from testyard.core.executors.base import Account
from testyard.core.executors.devices import found_gpus
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import FoundGpus
from testyard.core.store.database import Database
from testyard.core.store.runs import Runs
from testyard.core.workspace.checkout import NotFetched
from testyard.core.workspace.project import default_python, require_python
from testyard.forge.api import App, Token
from testyard.forge.client import Forge
from testyard.forge.errors import ForgeError, ForgeUnavailable
from testyard.slowdowns.store import samples_under_way
from testyard.worker.gpus import ProbeError
from testyard.worker.masking import Mask

_Values = Mapping[str, str]  # of variables, by their names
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


def take_secrets(config: ServerConfig) -> dict[str, str]:
    """Takes them out of the environment, so that no process started later inherits one."""
    names = dict.fromkeys(
        name
        for one in config.repositories
        for name in (one.token_env, one.webhook_secret_env, *one.secrets)
        if name
    )
    names |= dict.fromkeys(config.notice_variables)
    require_variables(names)
    os.environ.pop("TESTYARD_DATABASE", None)
    return {name: os.environ.pop(name) for name in names}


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


def start_bot(config: ServerConfig, secrets: _Values) -> tuple[Database, list[RepoContext], Route]:
    """Starts the loops. Returns the database, the repositories, and the webhooks' route."""
    outlets = open_outlets(config.notice_variables, secrets)
    env = job_environment(config.jobs)
    if config.jobs.run_as:
        _check_job_account(config, env)
    database = Database(config.state, config.database)
    executors = Executors(env, Account(config.jobs.run_as), config.folder)
    _try_pools(config, executors)
    repositories = _repositories(config, secrets, database)
    if problems := [problem for repo in repositories for problem in _forge_problems(repo)]:
        raise UsageError("\n".join(problems))
    _sweep_snapshots(database)
    for repo in repositories:
        _refresh_gates(repo)
    ticker = RunTicker(database, repositories, executors)
    _start_notices(config, repositories, outlets, executors)
    _start_loops(config, repositories, ticker)
    _start_pruning(config, database, env)
    hooks = [
        (repo, secrets[one.webhook_secret_env])
        for repo, one in zip(repositories, config.repositories, strict=True)
        if one.webhook_secret_env
    ]
    return database, repositories, WebhookReceiver(database, hooks).route()


def _repositories(config: ServerConfig, secrets: _Values, database: Database) -> list[RepoContext]:
    named = config.jobs.python
    python = require_python(named, config.state) if named else default_python()
    hooks = {one.webhook_secret_env for one in config.repositories}  # no job comes near these
    hooks.update(config.notice_variables)
    masked = (value for name, value in secrets.items() if name not in hooks)
    dashboard = config.dashboard.url if config.dashboard else None
    # A secret that is an address shares pieces with the links that comments must keep.
    links = [f"{one.url}/{one.name}/" for one in config.repositories]
    links += [f"{dashboard}/runs/", f"{dashboard}/incidents/"] if dashboard else []
    server = ServerContext(config.pools, python, _gpus(), Mask(masked, " ".join(links)), dashboard)
    repositories = []
    for one in config.repositories:
        policy = Policy(one.overriders, {n: secrets[n] for n in one.secrets}, one.bisect_budget)
        policy = structs.replace(policy, runners=one.runners)
        policy = structs.replace(policy, repairs=one.repairs, repairs_per_day=one.repairs_per_day)
        policy = structs.replace(policy, notices=(*config.notices.urls_env, *one.notices_env))
        forge = Forge(one.address, _credentials(one, secrets))
        repositories.append(RepoContext(forge, policy, server, database))
    return repositories


def _credentials(repository: RepositoryConfig, secrets: _Values) -> Token | App:
    if file := repository.app_key_file:
        return App(str(repository.app_id), read_text(Path(file), file))
    return Token(secrets[repository.token_env or ""])


def _gpus() -> FoundGpus | None:
    try:
        return found_gpus(os.environ)
    except ProbeError as error:
        _log.warning("planning as if this machine had no GPU: %s", error)
        return None


def _start_loops(config: ServerConfig, repositories: list[RepoContext], ticker: RunTicker) -> None:
    paces: dict[str, Pace] = defaultdict(Pace)
    start_loop("runs", ticker.step, ticker.has_runs)
    for repo, one in zip(repositories, config.repositories, strict=True):
        key, sender = repo.key, Sender(repo, paces[one.address.api_url])
        for what, step in polling_steps(repo, one.poll).items():
            start_loop(f"{key}: polling for {what}", step)
        start_loop(f"{key}: inbox", InboxDispatcher(repo).step, repo.has_events)
        start_loop(f"{key}: preparing", Preparer(repo, ticker.has_runs).step, repo.has_pipelines)
        start_loop(f"{key}: outbox", sender.step, repo.has_writes)
        watcher = SlowdownWatcher(repo, ticker.has_runs)
        start_loop(f"{key}: slowdowns", watcher.step, repo.has_results.listen())
        keeper = RepairKeeper(repo, paces[one.address.api_url])
        start_loop(f"{key}: repairs", keeper.step, repo.has_results.listen())
        incidents = IncidentWatcher(repo, ticker.has_runs)
        start_loop(f"{key}: incidents", incidents.step, repo.has_results.listen())
        trials = WaiverTrials(repo, ticker.has_runs)
        start_loop(f"{key}: waived tests", trials.step, repo.has_results.listen())
        how = "webhooks and polling" if one.webhook_secret_env else "polling alone"
        _log.info("serving %s on %s by %s", one.name, one.url, how)


def _start_notices(
    config: ServerConfig,
    repositories: list[RepoContext],
    outlets: list[Outlet],
    executors: Executors,
) -> None:
    database, server, of_pools = repositories[0].database, repositories[0].server, Signal()
    with database.write() as connection:
        outbox.drop_notices(connection, but=[queue_of(one.variable) for one in outlets])
    for outlet in outlets:
        wake_up = of_pools.listen()
        for repo in repositories:
            repo.has_results.listen(wake_up)
        start_loop(f"notices for {outlet.variable}", NoticeSender(database, outlet).step, wake_up)
    for pool in config.pools.values() if config.notices.urls_env else ():
        watcher = PoolWatcher(database, server, config.notices, pool, executors.tries.ask, of_pools)
        start_loop(f"the pool {pool.name}", watcher.step)


def _start_pruning(config: ServerConfig, database: Database, env: Mapping[str, str]) -> None:
    """`env` is the jobs'."""
    if (retention := config.prune) is None:
        return

    def step() -> float:
        pruned = Pruner(database, retention, Remover(Account(config.jobs.run_as), env)).prune()
        if summary := pruned_summary(pruned):
            _log.info("pruned %s", summary)
        for problem in pruned.problems:
            _log.warning("pruning: %s", problem)
        return retention.every

    start_loop("pruning", step)


def _sweep_snapshots(database: Database) -> None:
    """Remove those that a crash left without a run."""
    with database.read() as connection:
        running = [pipelines.get(connection, one).run for one in pipelines.running(connection)]
        running += samples_under_way(connection)
    snapshots = (Runs(database).get(run).snapshot for run in running if run)
    needed = {Path(snapshot.archive) for snapshot in snapshots if snapshot}
    for archive in set(database.home.glob("snapshots/*.tar")) - needed:
        archive.unlink()


def _refresh_gates(repo: RepoContext) -> None:
    """An older release may have set a status that the facts do not give."""
    with repo.database.write() as connection:
        for head in last_seen.tested_heads(connection, repo.key):
            refresh_gate(connection, repo, head)


def _forge_problems(repo: RepoContext) -> Iterator[str]:
    """An outage stops only a first start: runs that are under way must be seen to their end."""
    is_known = has_initial_state(repo)
    try:
        problems = repo.forge.problems(pushes=bool(repo.policy.repairs))
        yield from map(str, problems)
        if not (problems or is_known):
            note_initial_state(repo)
    except (ForgeError, NotFetched) as error:
        if is_known and isinstance(error, ForgeUnavailable):
            _log.warning("%s cannot be reached, so its token is unchecked: %s", repo.key, error)
        else:
            yield f"cannot reach {repo.forge.address.url}: {error}"


def _try_pools(config: ServerConfig, executors: Executors) -> None:
    """An outage stops no start, since the other pools have work to do."""
    with tempfile.TemporaryDirectory(dir=config.state) as private:
        (mark := Path(private, "mark")).touch()
        pools, trusted = config.pools.values(), config.trusted
        found = executors.tries.faults(pools, lambda pool: None if pool.name in trusted else mark)
        for name, faults in found.items():
            for fault in faults:
                if fault.is_shared:
                    message = f"the jobs of {name} would share the server's account and files"
                    raise UsageError(message, "Log in as another account, or set trusted = true.")
                if not fault.may_pass:
                    raise UsageError(f"the pool {name}: {fault.message}", fault.fix)
                _log.warning("the pool %s: %s", name, fault.message)


def _check_job_account(config: ServerConfig, env: Mapping[str, str]) -> None:
    """Tries `run_as` out, rather than take it on trust."""
    os.umask(0o027)  # jobs read through the group, and write only where they are let
    here = (pool for pool in config.pools.values() if executor_of(pool).shares_disk)
    shared = [_share(Path(pool.workdir or "")) for pool in here]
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
