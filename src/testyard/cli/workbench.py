"""What commands start from: the project, its catalog, its history and a plan."""

from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from testyard.catalog.catalog import Catalog
from testyard.model.errors import UsageError
from testyard.model.history import History
from testyard.model.plan import Plan
from testyard.model.request import Request, Selection
from testyard.model.run import Run
from testyard.planning.planner import Planner
from testyard.workspace import git
from testyard.workspace.interpreter import default_python, require_python
from testyard.workspace.project import Project

if TYPE_CHECKING:
    from testyard.store.database import Database


class Workbench:
    def __init__(self, site: str | None = None) -> None:
        self.project = Project(Path.cwd())
        self.today = datetime.now(UTC).date()
        self.histories: dict[str, History] = {}
        self._site = site

    @cached_property
    def catalog(self) -> Catalog:
        project = self.project
        site = Path(self._site).absolute() if self._site else None
        return Catalog(project.root, site, str(project.start.relative_to(project.root)))

    @cached_property
    def database(self) -> "Database":
        from testyard.store.database import Database

        self.project.create_home()
        return Database(self.project.home)

    @property
    def has_state(self) -> bool:
        return (self.project.home / "testyard.db").exists()

    def history(self, hardware: str) -> History:
        """Reading creates no state."""
        if hardware not in self.histories and self.has_state:
            from testyard.store.history import load_history

            with self.database.read() as connection:
                repository = self.project.repository
                self.histories[hardware] = load_history(connection, repository, hardware)
        return self.histories.setdefault(hardware, History())

    def request(self, options: dict[str, Any]) -> Request:
        """From the options of `options.request`."""
        stages = self.catalog.stages
        roots = dict.fromkeys(root for s in stages for root in (s.root, *s.roots.values()))
        python = options["python"]
        return Request(
            selection=Selection(**{name: options[name] for name in Selection.__struct_fields__}),
            targets=tuple(self.project.target(text, list(roots)) for text in options["targets"]),
            pytest_args=options["pytest_args"],
            slots=options["slots"],
            timeout=options["timeout"],
            retries=options["retries"],
            python=python and require_python(python, self.project.start),
            site=self._site,
        )

    def merge_base(self, revision: str | None) -> str | None:
        return None if revision is None else git.merge_base(self.project.root, revision)

    def planner(self, request: Request) -> Planner:
        return Planner(self.catalog, request, self.history, self.today)

    def plan(self, request: Request, base: str | None) -> Plan:
        changed = git.changed_paths(self.project.root, base) if base else None
        return self.planner(request).plan(changed)

    def default_python(self) -> str:
        project = self.project
        return default_python(project.start, project.root, project.top or project.root)

    def recent_runs(self, limit: int) -> list[int]:
        from testyard.store.runs import Runs

        project = self.project
        found = self.has_state and Runs(self.database).latest(
            project.repository, project.root, limit
        )
        if not found:
            raise UsageError("there is no run yet", "Start one with: testyard run")
        return found

    def stored_run(self, run_id: int | None) -> Run:
        from testyard.store.runs import Runs

        if run_id is None or not self.has_state:
            (run_id,) = self.recent_runs(1)
        return Runs(self.database).get(run_id)
