"""The server without a config: a dashboard of one project's history."""

from collections.abc import Mapping
from pathlib import Path

from testyard.catalog.catalog import Catalog
from testyard.model.errors import UsageError
from testyard.model.stage import Pool
from testyard.server import listening
from testyard.server.config import Dashboard
from testyard.server.dashboard.access import decide
from testyard.server.dashboard.board import Board
from testyard.server.intake import health_route
from testyard.store.database import Database
from testyard.workspace.project import Project


def local_board(database: Database, project: Project, site: Path | None = None) -> Board:
    def pools() -> Mapping[str, Pool]:
        try:
            catalog = Catalog(project.root, site)
        except UsageError:  # it is being edited, and the history does not need it
            return {}
        return {stage.pool: catalog.pool(stage) for stage in catalog.stages}

    return Board(database, project=project, pools=pools)


def serve_history(board: Board, listen: str, is_public: bool) -> None:
    with listening.bind(listen) as listener:
        access = decide(listener.getsockname()[0], Dashboard(public=is_public))
        listening.listen(listener, board, access, [health_route(board.database)])
