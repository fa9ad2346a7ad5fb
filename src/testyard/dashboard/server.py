"""Puts `testyard serve` together: the socket, the dashboard and, with a config, the bot.

Without a config it shows one project's history, and itself keeps its slowdowns up to date.
"""

import logging
import re
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import uvicorn
from starlette.routing import Route

from testyard.bot.config import DashboardConfig, ServerConfig
from testyard.bot.context import key_of
from testyard.bot.loops import start_loop
from testyard.bot.server import claim_state, start_bot, take_secrets
from testyard.core.engine.start import Starter
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import Pool
from testyard.core.store.database import Database
from testyard.core.workspace import git
from testyard.core.workspace.git import Lineage
from testyard.core.workspace.project import Project
from testyard.dashboard.access import HOW_TO_OPEN, Access, decide
from testyard.dashboard.app import application
from testyard.dashboard.sources import Sources
from testyard.dashboard.warming import follow_large_runs, warm_up
from testyard.features import read_config
from testyard.slowdowns.detection import refresh
from testyard.slowdowns.queries import runs_ended
from testyard.stack.files import folder_to_read

_LOOK_EVERY = 5  # seconds
_CATCHING_UP = 30  # seconds after its start that are left to the bot
_READERS = {
    "local": "this machine alone",
    "token": "those who have the read token",
    "public": "anyone who can reach it",
}
_log = logging.getLogger(__name__)


def serve_with_bot(config: ServerConfig) -> None:
    """Returns after SIGTERM or SIGINT. Jobs run on, and the next start finds them again."""
    secrets = take_secrets(config)
    with claim_state(config.state), bind(config.listen) as listener:
        access = decide(listener.getsockname()[0], config.dashboard)
        database, repositories, webhook = start_bot(config, secrets)
        budgets = {key_of(one.address): one.bisect_budget for one in config.repositories}
        sources = Sources(
            database,
            forges={one.key: one.forge.address for one in repositories},
            pools=lambda: config.pools,
            budgets=budgets,
            starters=[one.starter for one in repositories],
        )
        if access.mode != "off":
            start_loop("dashboard", _keep_warm(sources, after=_CATCHING_UP))
        _listen(listener, sources, access, webhook)


def serve_history(sources: Sources, listen: str, is_public: bool) -> None:
    with bind(listen) as listener:
        access = decide(listener.getsockname()[0], DashboardConfig(public=is_public))
        if sources.project:
            start_loop("slowdowns", _watch(sources.database, sources.project))
        warm_up(sources)
        start_loop("dashboard", _keep_warm(sources))
        _listen(listener, sources, access)


def local_sources(starter: Starter, site: Path | None = None) -> Sources:
    project = starter.home

    def pools() -> Mapping[str, Pool]:
        try:
            config = read_config(project.root, site)
        except UsageError:  # it is being edited, and the history does not need it
            return {}
        return {stage.pool: config.pool(stage) for stage in config.stages}

    return Sources(starter.database, project=project, pools=pools, starters=[starter])


def _keep_warm(sources: Sources, after: float | None = None) -> Callable[[], float]:
    """With `after`, it also warms up when so many seconds have passed."""
    due = None if after is None else time.monotonic() + after

    def step() -> float:
        nonlocal due
        if due and time.monotonic() > due:
            due = None
            warm_up(sources)
        follow_large_runs(sources)
        return _LOOK_EVERY

    return step


def _watch(database: Database, project: Project) -> Callable[[], float]:
    """Keeps the project's slowdowns up to date, as the bot does for its repositories."""
    seen: object = None

    def step() -> float:
        nonlocal seen
        if project.top and (head := git.commit_of(project.top)):
            with database.read() as connection:
                now = head, runs_ended(connection, project.repository)
            if now != seen:
                branch = git.branch_of(project.top) or "HEAD"
                lineage = Lineage(folder_to_read(project), head)
                refresh(database, project.repository, lineage, branch)
                seen = now
        return _LOOK_EVERY

    return step


def bind(listen: str) -> socket.socket:
    found = re.fullmatch(r"\[?([^\[\]]+?)\]?:(\d{1,5})", listen)
    if not found or int(found[2]) > 65535:
        raise UsageError(f"cannot listen on {listen!r}", "Write it as in 127.0.0.1:8400.")
    host, port = found[1], int(found[2])
    # With the protocol named, asyncio sends small answers without delay.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        fix = "Choose another address with --listen."
        raise UsageError(f"cannot listen on {listen}: {error.strerror}", fix) from None
    return listener


def _listen(listener: socket.socket, sources: Sources, access: Access, *routes: Route) -> None:
    """Returns after SIGTERM or SIGINT."""
    app = application(sources, access, *routes)
    listener.listen(1024)
    host, port = listener.getsockname()[:2]
    _log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    if access.mode == "off":
        _log.warning("the dashboard is off, since this address is not loopback. %s", HOW_TO_OPEN)
    else:
        _log.info("the dashboard is open to %s", _READERS[access.mode])
    settings = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5)
    uvicorn.Server(settings).run([listener])
