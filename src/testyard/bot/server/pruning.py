"""Prunes the state from time to time, if the config says so."""

import logging
from collections.abc import Mapping

from testyard.bot.server.config import ServerConfig
from testyard.bot.server.loops import start_loop
from testyard.core.engine.pruning.pruner import Pruner
from testyard.core.engine.pruning.removal import Remover
from testyard.core.executors.base import Account
from testyard.core.report.pruning import pruned_summary
from testyard.core.store.database import Database

_log = logging.getLogger(__name__)


def start_pruning(config: ServerConfig, database: Database, env: Mapping[str, str]) -> None:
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
