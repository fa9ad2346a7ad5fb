"""What commands start from: the project, its catalog, its history and a plan."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import structs

from testyard.cli.typed_secrets import refuse_typed_secrets
from testyard.core.config.catalog import Catalog
from testyard.core.config.hooks import Baselines
from testyard.core.model.errors import UsageError
from testyard.core.model.gate import PastValue
from testyard.core.model.history import History
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request, Selection
from testyard.core.model.run import Run
from testyard.core.model.stage import FoundGpus
from testyard.core.planning.planner import Planner
from testyard.core.store.quick_history import peek_history
from testyard.core.store.revision import FILE
from testyard.core.workspace import git
from testyard.core.workspace.checkout import borrow_submodules, check_out, complete
from testyard.core.workspace.interpreter import default_python, require_python
from testyard.core.workspace.project import Project
from testyard.features import features_of, read_config
from testyard.worker.narrowing import narrowing_variables

if TYPE_CHECKING:
    from testyard.core.store.database import Database


def _find_gpus() -> FoundGpus | None:
    from testyard.core.executors.devices import found_gpus
    from testyard.worker.gpus import ProbeError

    try:
        return found_gpus(os.environ)
    except ProbeError as error:
        click.echo(f"warning: planning as if this machine had no GPU: {error}", err=True)
        return None


class Workbench:
    def __init__(self, site: str | None = None, start: Path | None = None) -> None:
        self.project = Project(start or Path.cwd())
        self.source = self.project  # whose files are tested
        self.today = datetime.now(UTC).date()
        self.histories: dict[str, History] = {}
        self._site = site

    @cached_property
    def catalog(self) -> Catalog:
        source = self.source
        return self.read_catalog(source.root, str(source.start.relative_to(source.root)))

    def read_catalog(self, root: Path, start: str = ".") -> Catalog:
        return read_config(
            root, Path(self._site).absolute() if self._site else None, start, _find_gpus
        )

    @contextlib.contextmanager
    def at_commit(self, revision: str | None) -> Iterator[None]:
        """Plan from a private checkout of the commit, if one is given."""
        if revision is None:
            yield
            return
        top = self.project.top or self.project.root
        commit = git.require_commit(top, "--commit", revision)
        with tempfile.TemporaryDirectory(prefix="testyard-checkout-") as folder:
            check_out(top, commit, Path(folder))
            start = Path(folder, self.project.start.relative_to(top))
            start.mkdir(parents=True, exist_ok=True)
            self.source = Project(start)
            if self.catalog.checkout.submodules:
                borrow_submodules(top, Path(folder))
            complete(Path(folder), self.catalog.checkout)
            yield

    @cached_property
    def database(self) -> "Database":
        from testyard.core.store.database import Database

        self.project.create_home()
        return Database(self.project.home, os.environ.get("TESTYARD_DATABASE"))

    @property
    def has_state(self) -> bool:
        is_remote = bool(os.environ.get("TESTYARD_DATABASE"))
        return is_remote or (self.project.home / FILE).exists()

    def history(self, hardware: str) -> History:
        """Reading creates no state."""
        if hardware not in self.histories and self.has_state:
            self.histories[hardware] = self._load_history(hardware)
        return self.histories.setdefault(hardware, History())

    def _load_history(self, hardware: str) -> History:
        home, repository = self.project.home, self.project.repository
        is_local = not os.environ.get("TESTYARD_DATABASE")
        if is_local and (history := peek_history(home, repository, hardware)):
            return history
        from testyard.core.store.history import load_history

        with self.database.read() as connection:
            return load_history(connection, repository, hardware)

    def request(self, options: dict[str, Any]) -> Request:
        """From the options of `options.request`."""
        stages = self.catalog.stages
        roots = dict.fromkeys(root for s in stages for root in (s.root, *s.roots.values()))
        python = options["python"]
        return Request(
            selection=Selection(**{name: options[name] for name in Selection.__struct_fields__}),
            targets=tuple(self._target(text, list(roots)) for text in options["targets"]),
            pytest_args=options["pytest_args"],
            inherited={name: os.environ[name] for name in narrowing_variables(os.environ)},
            slots=options["slots"],
            timeout=options["timeout"],
            retries=options["retries"],
            python=python and require_python(python, self.project.start),
            site=self._site,
            install_mode=options["install_mode"],
            commit=git.commit_of(self.source.root) if self.source is not self.project else None,
        )

    def _target(self, text: str, roots: list[str]) -> str:
        """A benchmark's id or name need not start with a file."""
        return features_of(self.catalog).benchmark_target(text) or self.source.target(text, roots)

    def merge_base(self, revision: str | None) -> str | None:
        if revision is None:
            return None
        # A private checkout has the commits, but not the names of the user's branches.
        return git.merge_base(
            self.source.root, git.commit_of(self.project.root, revision) or revision
        )

    def _past_values(self, settings: str, metric: str) -> list[PastValue]:
        if not self.has_state:
            return []
        from testyard.core.store.past_values import load_past_values

        with self.database.read() as connection:
            return load_past_values(connection, self.project.repository, "", settings, metric)

    def planner(self, request: Request, base: str | None = None) -> Planner:
        """What is measured against a base is not merged yet, whichever tiers it runs."""
        baselines = Baselines(self._past_values, request.selection.post_merge and not base)
        return Planner(self.catalog, request, self.history, self.today, baselines)

    def plan(self, request: Request, base: str | None, only_to_show: bool = False) -> Plan:
        changed = git.changed_paths(self.source.root, base) if base else None
        plan = self.planner(request, base).plan(changed, only_to_show)
        refuse_typed_secrets(plan)
        return plan

    def submit(self, plan: Plan, base: str | None) -> Run:
        from testyard.core.engine.submit import submit

        database, project, source = self.database, self.project, self.source
        provenance = source.provenance(base, plan.artifact_patterns)
        provenance = structs.replace(provenance, repository=project.repository)
        home, python = project if source is not project else None, self.default_python()
        return submit(database, plan, provenance, source, self.catalog.checkout, python, home)

    def default_python(self) -> str:
        project = self.project
        return default_python(project.start, project.root, project.top or project.root)

    def recent_runs(self, limit: int) -> list[int]:
        from testyard.core.store.runs import Runs

        project = self.project
        found = self.has_state and Runs(self.database).latest(
            project.repository, project.root, limit
        )
        if not found:
            raise UsageError("there is no run yet", "Start one with: testyard run")
        return found

    def stored_run(self, run_id: int | None) -> Run:
        from testyard.core.store.runs import Runs

        if run_id is None or not self.has_state:
            (run_id,) = self.recent_runs(1)
        return Runs(self.database).get(run_id)
