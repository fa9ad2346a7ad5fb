"""Puts the server together and runs it."""

import logging
import os
from collections import defaultdict

from starlette.routing import Route

from testyard.bot.served import Policy, Served, Site
from testyard.bot.server import startup
from testyard.bot.server.config import ServerConfig
from testyard.bot.server.dispatch import Dispatcher
from testyard.bot.server.environment import Vault, job_environment
from testyard.bot.server.intake import Intake
from testyard.bot.server.loops import start_loop
from testyard.bot.server.polling.rounds import polling_steps
from testyard.bot.server.preparing import Preparer
from testyard.bot.server.pruning import start_pruning
from testyard.bot.server.running import Runner
from testyard.bot.server.sending import Pace, Sender
from testyard.bot.server.watching import Watcher
from testyard.core.executors import make_executors
from testyard.core.executors.base import Account
from testyard.core.executors.devices import found_gpus
from testyard.core.model.stage import FoundGpus
from testyard.core.store.database import Database
from testyard.core.workspace.project import default_python, require_python
from testyard.forge.client import Forge
from testyard.forge.values import Address
from testyard.worker.gpus import ProbeError
from testyard.worker.masking import Mask

_log = logging.getLogger(__name__)


def start_bot(config: ServerConfig, vault: Vault) -> tuple[Database, dict[str, Address], Route]:
    """Starts the loops. Returns the database, the forges by repository, and the webhooks' route."""
    env = job_environment(config.jobs)
    if config.jobs.run_as:
        startup.check_job_account(config, env)
    database = Database(config.state, config.database)
    repositories = _repositories(config, vault, database)
    startup.check_forges(repositories)
    startup.sweep_snapshots(database)
    for served in repositories:
        startup.refresh_gates(served)
    runner = Runner(database, repositories, make_executors(env, Account(config.jobs.run_as)))
    _start_loops(config, repositories, runner)
    start_pruning(config, database, env)
    secrets = [
        (served, vault.values[one.webhook_secret_env])
        for served, one in zip(repositories, config.repositories, strict=True)
        if one.webhook_secret_env
    ]
    forges = {served.key: served.forge.address for served in repositories}
    return database, forges, Intake(database, secrets).route()


def _repositories(config: ServerConfig, vault: Vault, database: Database) -> list[Served]:
    named = config.jobs.python
    python = require_python(named, config.state) if named else default_python()
    hooks = {one.webhook_secret_env for one in config.repositories}  # no job comes near these
    secrets = (value for name, value in vault.values.items() if name not in hooks)
    dashboard = config.dashboard.url if config.dashboard else None
    # A secret that is an address shares pieces with the links that comments must keep.
    links = [f"{one.url}/{one.name}/" for one in config.repositories]
    links += [f"{dashboard}/runs/"] if dashboard else []
    site = Site(config.pools, python, _gpus(), Mask(secrets, " ".join(links)), dashboard)
    return [
        Served(
            Forge(one.address, vault.credentials(one)),
            Policy(
                one.overriders,
                {name: vault.values[name] for name in one.secrets},
                one.bisect_budget,
            ),
            site,
            database,
        )
        for one in config.repositories
    ]


def _gpus() -> FoundGpus | None:
    try:
        return found_gpus(os.environ)
    except ProbeError as error:
        _log.warning("planning as if this machine had no GPU: %s", error)
        return None


def _start_loops(config: ServerConfig, repositories: list[Served], runner: Runner) -> None:
    paces: dict[str, Pace] = defaultdict(Pace)
    start_loop("runs", runner.step, runner.has_runs)
    for served, one in zip(repositories, config.repositories, strict=True):
        key, sender = served.key, Sender(served, paces[one.address.api_url])
        for what, step in polling_steps(served, one.poll).items():
            start_loop(f"{key}: polling for {what}", step)
        start_loop(f"{key}: inbox", Dispatcher(served).step, served.has_events)
        start_loop(f"{key}: preparing", Preparer(served, runner.has_runs).step, served.has_orders)
        start_loop(f"{key}: outbox", sender.step, served.has_writes)
        start_loop(f"{key}: slowdowns", Watcher(served, runner.has_runs).step, served.has_results)
        how = "webhooks and polling" if one.webhook_secret_env else "polling alone"
        _log.info("serving %s on %s by %s", one.name, one.url, how)
