"""Takes over the files that pytest would write for one process: coverage and `--junitxml`.

`session` registers it. It imports `covering` or `junitxml` only if the project asks for that, and
gives them an `Outputs`. The engine joins what they keep, once the run is through.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..events import Writer
from ..places import portable
from ..task import Task
from . import Wrapper
from .naming import ItemNamer
from .selector import Selector
from .sources import top_of

if TYPE_CHECKING:
    from .covering import CoverageKeeper


class Outputs:
    def __init__(self, task: Task, namer: ItemNamer, selector: Selector, events: Writer) -> None:
        self.task, self.namer, self.selector, self.events = task, namer, selector, events
        self.name = f"{task.path.name}-{task.rank}"  # of this process, within its attempt
        job = task.job
        # The job itself may read the files, so each process must still write them.
        self.are_read_in_job = bool(job.verify or job.artifacts or job.output_dir)
        self._top = str(task.attempt.copy) if job.snapshot else top_of(job.tree)
        self._coverage: CoverageKeeper | None = None

    def portable(self, path: str) -> str:
        return portable(path, self.task.job.tree, self._top)

    def destination(self, path: str) -> str:
        """Empty for a file in the job's output folder, which is that job's alone."""
        path, own = os.path.abspath(path), self.task.job.output_dir
        return "" if own and Path(path).is_relative_to(own) else self.portable(path)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True, specname="pytest_load_initial_conftests")
    def pytest_before_pytest_cov(self, early_config: pytest.Config) -> Wrapper:
        options = early_config.known_args_namespace
        if getattr(options, "xmlpath", None):  # now, since a conftest may end the process
            from .junitxml import announce

            announce(self, early_config, options)
        if getattr(options, "cov_source", None) and not options.no_cov:
            from .covering import CoverageKeeper

            self._coverage = CoverageKeeper(self, options)
        yield

    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        """pytest-cov has started by now, and no conftest is loaded yet."""
        if self._coverage:
            self._coverage.attach(early_config)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if getattr(session.config.option, "xmlpath", None):
            from .junitxml import keep_records

            keep_records(self, session.config)
