"""The server without a config: a dashboard of one project's history."""

from collections.abc import Callable, Mapping
from pathlib import Path

from testyard.catalog.catalog import Catalog
from testyard.checks.stack import folder_to_read
from testyard.investigate.findings import refresh
from testyard.model.errors import UsageError
from testyard.model.stage import Pool
from testyard.server import listening
from testyard.server.config import Dashboard
from testyard.server.dashboard.access import decide
from testyard.server.dashboard.board import Board
from testyard.server.intake import health_route
from testyard.server.loops import start_loop
from testyard.store.database import Database
from testyard.store.series import runs_ended
from testyard.workspace import git
from testyard.workspace.lineage import Lineage
from testyard.workspace.project import Project

_LOOK_EVERY = 5  # seconds


def local_board(database: Database, project: Project, site: Path | None = None) -> Board:
    def pools() -> Mapping[str, Pool]:
        try:
            catalog = Catalog(project.root, site)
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
