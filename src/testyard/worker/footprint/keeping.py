"""The keeper's part: it sets the recording up for a launch, and makes the event afterwards."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from .. import startup
from ..events import Footprint
from ..folder import repository_top
from ..job import CommandStep, CTestStep, PytestStep, SuiteStep
from ..masking import Mask
from ..node.state import Node, is_virtual
from ..task import Task
from .children import Starts
from .journal import STARTING, Journal
from .merging import Merger
from .paths import NOISE, TEMPORARY, Areas

WHEEL = "<wheel>"


def is_recorded(task: Task) -> bool:
    """The worker's own programs are command steps too."""
    is_users = isinstance(task.step, CommandStep) and task.command[0] != "{worker_python}"
    return is_users or isinstance(task.step, SuiteStep)


def journal_of(task: Task) -> Path:
    return Path(task.scratch, task.node, f"footprint-{task.path.name}-{task.rank}")


class Recording:
    def __init__(self, task: Task, node: Node) -> None:
        self._task, self._node = task, node
        self._since = task.file.stat().st_ctime_ns
        self._top = task.attempt.copy if task.job.snapshot else repository_top(Path(task.job.tree))
        self._journal = journal_of(task)
        self._journal.write_bytes(b"")
        self._began = self._journal.stat().st_ctime_ns

    def variables(self, command: list[str], cwd: str, env: dict[str, str]) -> dict[str, str]:
        """Notes the launch's first program, and returns what to add to its environment."""
        task, journal = self._task, Journal(str(self._journal))
        if isinstance(task.step, CTestStep):
            journal.add(STARTING, "ctest")
            return {}
        python = shutil.which(self._node.python, path=env.get("PATH")) or self._node.python
        commands = os.path.dirname(python)
        site, areas = str(startup.site_of(task)), {**self._areas(), **self._inputs()}
        if is_virtual(commands) and self._top in Path(commands).parent.parents:
            areas[commands] = NOISE  # as in `.venv`, whose packages are no part of the project
        variable = f"TESTYARD_RECORDER_{task.token}"
        settings = {
            "journal": journal.file,
            "areas": areas,
            "commands": commands,
            "is_unit": isinstance(task.step, PytestStep) and task.step.suite.is_unit,
            "variable": variable,
        }
        added = startup.install(task, env, settings)
        starts, env = Starts(journal, Areas(areas), site, variable), {**env, **added}
        if task.step.reports_tests and not task.wrapper:  # Our own pytest answers in another way.
            return starts.variables(env, "")
        words = command[: len(task.wrapper)] if task.wrapper else command
        return {**added, **starts.note(words, cwd, env, is_first=True)}

    def _areas(self) -> dict[str, str]:
        task, job = self._task, self._task.job
        kept = [one.folder for one in (job.caches, job.packages) if one]
        noise = ["/proc", "/sys", "/dev", *kept, job.queue, str(task.attempt.worker)]
        temporary = [task.scratch, task.shared_tmp, str(task.attempt.path)]
        areas = {str(self._top): "", **job.places}
        if job.install == "wheel":
            areas |= {str(one): WHEEL for one in self._node.folder.glob("env/lib/*/site-packages")}
        areas |= dict.fromkeys(filter(None, [*noise, str(startup.site_of(task))]), NOISE)
        return {**dict.fromkeys(temporary, TEMPORARY), **areas}

    def _inputs(self) -> dict[str, str]:
        """An artifact has the name of its place in the tree, wherever it is read."""
        task = self._task
        project = os.path.relpath(task.job.tree, self._top)
        name = "" if project == "." else project
        return {str(task.attempt.inputs / one.shard): name for one in task.job.inputs}

    def event(self) -> Footprint:
        """Once all of the launch's processes have ended."""
        task = self._task
        merger = Merger(Footprint(task.step.name, self._since), self._areas(), self._began)
        needs_main = isinstance(task.step, PytestStep) and task.rank < task.testing_ranks
        footprint = merger.merge(self._journal, needs_main, Mask.of_job())
        self._journal.unlink(missing_ok=True)
        return footprint
