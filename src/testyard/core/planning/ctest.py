"""What the command line means to a stage with `ctest`, whose tests have names and no paths.

`steps.py` makes the stage's step from it, and the planner asks which such stages to keep.
"""

from collections.abc import Iterable, Mapping

from testyard.core.model.errors import UsageError
from testyard.core.model.plan import StagePlan
from testyard.core.model.request import Request, without_display, without_selection
from testyard.core.model.stage import Stage
from testyard.worker.ctest.options import FIX, Options
from testyard.worker.ids import EVERYTHING, file_of
from testyard.worker.job import Suite


def is_pytests(name: str) -> bool:
    """A target or a waiver of this shape is not meant for CTest."""
    return file_of(name).endswith(".py")


def names_in(stage: Stage, targets: Iterable[str]) -> list[str]:
    """The build folder stands for all its tests."""
    names = [one for one in targets if not is_pytests(one)]
    return [EVERYTHING] if {stage.ctest, EVERYTHING}.intersection(names) else names


def suite_of(stage: Stage, request: Request) -> Suite:
    """Of the words after `--`, it takes those that are ctest's."""
    args = Options.of((*stage.args, *request.pytest_args)).words
    return Suite(root=".", cwd=".", args=args, paths=(stage.ctest or "",))


def deselected(stages: Mapping[str, StagePlan], request: Request) -> list[str]:
    """The stages with `ctest` that pytest's `-k` or `-m` leaves out."""
    own = [name for name, one in stages.items() if one.config.ctest and one.shards]
    args = without_display(request.pytest_args)
    if any(one.suites and not one.config.ctest for one in stages.values()):
        return own if without_selection(args) != args else []
    if own and (others := Options.of(args).others):
        fix = f"Name the tests, or give ctest's options after a lone --. {FIX}"
        raise UsageError(f"{own[0]} runs ctest, to which {others[0]} means nothing", fix)
    return []
