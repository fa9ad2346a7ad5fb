"""The server without a config: a dashboard of one project's history."""

from collections.abc import Callable, Mapping
from pathlib import Path

from testyard.bot.server import listening
from testyard.bot.server.config import Dashboard
from testyard.bot.server.intake import health_route
from testyard.bot.server.loops import start_loop
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import Pool
from testyard.core.store.database import Database
from testyard.core.workspace import git
from testyard.core.workspace.lineage import Lineage
from testyard.core.workspace.project import Project
from testyard.dashboard.access import decide
from testyard.dashboard.board import Board
from testyard.features import read_config
from testyard.slowdowns.findings import refresh
from testyard.slowdowns.queries import runs_ended
from testyard.stack.files import folder_to_read

_LOOK_EVERY = 5  # seconds


def local_board(database: Database, project: Project, site: Path | None = None) -> Board:
    def pools() -> Mapping[str, Pool]:
        try:
            catalog = read_config(project.root, site)
        except UsageError:  # it is being edited, and the history does not need it
            return {}
        return {stage.pool: catalog.pool(stage) for stage in catalog.stages}

    return Board(database, project=project, pools=pools)


def _watch(database: Database, project: Project) -> Callable[[], float]:
    """Keeps the findings of slowdowns up to date, which on the bot's server the bot does."""
    seen: object = None

    def step() -> float:
        nonlocal seen
        if project.top and (head := git.commit_of(project.top)):
            with database.read() as connection:
                now = head, runs_ended(connection, project.repository)
            if now != seen:
                branch = git.branch_of(project.top) or "HEAD"
                refresh(
                    database, project.repository, Lineage(folder_to_read(project), head), branch
                )
                seen = now
        return _LOOK_EVERY

    return step


def serve_history(board: Board, listen: str, is_public: bool) -> None:
    with listening.bind(listen) as listener:
        access = decide(listener.getsockname()[0], Dashboard(public=is_public))
        if board.project:
            start_loop("slowdowns", _watch(board.database, board.project))
        listening.listen(listener, board, access, [health_route(board.database)])
