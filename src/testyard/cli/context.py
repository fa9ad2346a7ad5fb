"""What commands start from: the project, its config, its history and a plan.

It turns the user's folder and flags into the values that the core takes. `runs.py` follows the run
that is started here.
"""

import contextlib
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import structs

from testyard.cli.pytest_options import PytestOptions
from testyard.core.config.project import ProjectConfig
from testyard.core.engine.start import Starter
from testyard.core.model.errors import UsageError
from testyard.core.model.history import History
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request, Selection
from testyard.core.model.results import Remark, Severity
from testyard.core.model.run import Run
from testyard.core.model.stage import FoundGpus
from testyard.core.planning.planner import Planner
from testyard.core.store import DATABASE_FILE
from testyard.core.workspace import git
from testyard.core.workspace.project import Project, default_python, require_python
from testyard.features import features_of, read_config
from testyard.worker.job import narrowing_variables
from testyard.worker.masking import is_distinct, lines_of

if TYPE_CHECKING:
    from testyard.core.store.database import Database


def find_gpus() -> FoundGpus | None:
    from testyard.core.executors.devices import found_gpus
    from testyard.worker.gpus import ProbeError

    try:
        return found_gpus(os.environ)
    except ProbeError as error:
        click.echo(f"warning: planning as if this machine had no GPU: {error}", err=True)
        return None


class CommandContext:
    def __init__(self, site: str | None = None, start: Path | None = None) -> None:
        self.project = Project(start or Path.cwd())
        self.source = self.project  # whose files are tested
        self.today = datetime.now(UTC).date()
        self.histories: dict[str, History] = {}
        self._site = site

    @cached_property
    def config(self) -> ProjectConfig:
        source = self.source
        return self.read_config(source.root, str(source.start.relative_to(source.root)))

    def read_config(self, root: Path, start: str = ".") -> ProjectConfig:
        site = Path(self._site).absolute() if self._site else None
        return read_config(root, site, start, find_gpus)

    @contextlib.contextmanager
    def at_commit(self, revision: str | None) -> Iterator[None]:
        """Plan from a private checkout of the commit, if one is given."""
        if revision is None:
            yield
            return
        starter = self.starter
        commit = git.require_commit(starter.folder, "--commit", revision)
        with starter.private_checkout(commit) as top:
            start = top / self.project.start.relative_to(starter.folder)
            start.mkdir(parents=True, exist_ok=True)
            self.source = Project(start)
            starter.complete(top, self.config.checkout)
            del self.config
            yield

    @cached_property
    def starter(self) -> Starter:
        project = self.project
        return Starter(
            home=project,
            repository=project.repository,
            python=default_python(project.start, project.root, project.top or project.root),
            read_config=self.read_config,
            open_database=lambda: self.database,
            has_history=lambda: self.has_state,
        )

    @cached_property
    def database(self) -> "Database":
        from testyard.core.store.database import Database

        self.project.create_home()
        return Database(self.project.home, os.environ.get("TESTYARD_DATABASE"))

    @property
    def has_state(self) -> bool:
        is_remote = bool(os.environ.get("TESTYARD_DATABASE"))
        return is_remote or (self.project.home / DATABASE_FILE).exists()

    def history(self, hardware: str) -> History:
        """Reading creates no state."""
        if hardware not in self.histories and self.has_state:
            self.histories[hardware] = self.starter.history(hardware)
        return self.histories.setdefault(hardware, History())

    def request(self, options: dict[str, Any]) -> Request:
        """From the options of `options.request`."""
        features, python = features_of(self.config), options["python"]
        flags = {name: options[name] for name in Selection.__struct_fields__}
        flags["reuse_test"] |= options["affected"]
        return Request(
            selection=Selection(**flags),
            affected=options["affected"],
            targets=tuple(features.target(text, self.source) for text in options["targets"]),
            pytest_args=options["pytest_args"],
            inherited={name: os.environ[name] for name in narrowing_variables(os.environ)},
            slots=options["slots"],
            seed=options["seed"],
            hash_seed=os.environ.get("PYTHONHASHSEED", ""),
            timeout=options["timeout"],
            retries=options["retries"],
            python=python and require_python(python, self.project.start),
            site=self._site,
            install_mode=options["install_mode"],
            commit=git.commit_of(self.source.root) if self.source is not self.project else None,
        )

    def merge_base(self, revision: str | None) -> str | None:
        if revision is None:
            return None
        # A private checkout has the commits, but not the names of the user's branches.
        commit = git.commit_of(self.project.root, revision)
        return git.merge_base(self.source.root, commit or revision)

    def planner(self, request: Request, base: str | None = None) -> Planner:
        """What is measured against a base is not merged yet, whichever tiers it runs."""
        baselines = self.starter.baselines(merged=request.selection.post_merge and not base)
        return self.starter.planner(self.config, request, baselines, self.history)

    def plan(self, request: Request, base: str | None, only_to_show: bool = False) -> Plan:
        changed = git.changed_paths(self.source.root, base) if base else None
        plan = self.planner(request, base).plan(changed, only_to_show)
        _refuse_typed_secrets(plan)
        return plan

    def plan_as_pytest(
        self, options: PytestOptions, base: str | None, only_to_show: bool = False
    ) -> Plan:
        """With what pytest's options ask of the whole run."""
        request = options.request()
        if options.wants_last_failed:
            request = structs.replace(request, last_failed={})
        plan = self.plan(request, base, only_to_show)
        if options.wants_last_failed:
            failed = options.seeks_failures and self._of_last_failed(plan, base, only_to_show)
            if not (failed or options.runs_all_without_failures):
                raise UsageError("no test failed last time, and --lfnf=none runs no other")
            note = Remark(Severity.NOTE, "none of these tests failed last time, so --lf runs all")
            plan = failed or structs.replace(plan, remarks=(*plan.remarks, note))
        return options.settled(plan)

    def _of_last_failed(self, whole: Plan, base: str | None, only_to_show: bool) -> Plan | None:
        from testyard.core.engine.last_failed import last_failed
        from testyard.core.engine.saved_plan import unstored_run

        run = unstored_run(whole, self.source)
        origin = structs.replace(run.provenance, repository=self.project.repository)
        run = structs.replace(run, provenance=origin)
        if failed := self.has_state and last_failed(self.database, run):
            # The whole could be planned, so this fails only if none of them is left to select.
            with contextlib.suppress(UsageError):
                request = structs.replace(whole.request, last_failed=failed)
                plan = self.plan(request, base, only_to_show)
                if any(stage.shards for stage in plan.stages):
                    return plan
        return None

    def start(self, plan: Plan, base: str | None = None, in_place: bool = False) -> Run:
        checkout = self.config.checkout
        return self.starter.start(plan, self.source, checkout, base=base, in_place=in_place)

    def recent_runs(self, limit: int, by_time: bool = False) -> list[int]:
        from testyard.core.store.runs import Runs

        repository, root = self.project.repository, self.project.root
        found = self.has_state and Runs(self.database).latest(repository, root, limit, by_time)
        if not found:
            raise UsageError("there is no run yet", "Start one with: testyard run")
        return found

    def stored_run(self, run_id: int | None) -> Run:
        from testyard.core.store.runs import Runs

        if run_id is None or not self.has_state:
            (run_id,) = self.recent_runs(1)
        return Runs(self.database).get(run_id)


def _refuse_typed_secrets(plan: Plan) -> None:
    """Plans, jobs and reports repeat the command line, so it must hold no secret."""
    request = plan.request
    words = (*request.targets, *request.pytest_args, *request.inherited.values())
    typed = "\n".join((*words, *(request.submission.words or ())))
    names = {name for one in plan.stages for name in (*one.config.secrets, *one.masked)}
    for name in sorted(names):
        if any(is_distinct(line) and line in typed for line in lines_of(os.environ.get(name, ""))):
            raise UsageError(
                f"the arguments hold the value of {name}, and would be stored with it",
                f"Let the tests read it from the environment. In a test's id, write <{name}>.",
            )
