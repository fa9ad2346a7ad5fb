"""The command that runs one test again, as the run did."""

import os
import shlex
from pathlib import Path

from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Result
from testyard.worker.ids import without_variant
from testyard.worker.job import VERIFY


def reproduce(plan: Plan, stage: StagePlan, result: Result, root: Path) -> str:
    """For the current folder. `root` is the project's."""
    request, keys = plan.request, stage.config
    if (flags := request.submission.words) is not None:
        cases = [result.id] if keys.benchmarks else plan.stages[-1].config.benchmarks
        return shlex.join(
            ["testyard", "perf", "submit", *(os.path.relpath(root / c) for c in cases), *flags]
        )
    words = ["testyard", "run"]
    if stage.name != "tests" or len(plan.stages) > 1 or request.selection.stage_list:
        words += ["--stage-list", stage.name]
    timeout = request.timeout and f"{request.timeout:g}s"
    options = {"--site": request.site, "--python": request.python, "--timeout": timeout}
    options |= {"--install-mode": request.install_mode, "--commit": request.commit}
    words += [word for flag, value in options.items() if value for word in (flag, value)]
    if request.selection.waived:
        words.append("--waived")
    file, separator, rest = without_variant(result.id).partition("::")
    if not keys.is_command and result.id != VERIFY and os.path.basename(file) != "conftest.py":
        path = os.path.relpath(root / ("." if keys.lists_files else keys.root_of(file)) / file)
        words.append(
            f"./{path}{separator}{rest}" if path.startswith("-") else path + separator + rest
        )
    if request.inherited:
        words = ["env", *map("=".join, request.inherited.items()), *words]
    if request.pytest_args:
        words += ["--", *request.pytest_args]
    return shlex.join(words)
