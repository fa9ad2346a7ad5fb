"""What the command line means to a stage with `ctest`, whose tests have names and no paths.

`steps.py` makes the stage's step from it, and the planner asks which such stages to keep.
"""

import posixpath
from collections.abc import Iterable, Mapping

from testyard.core.model.errors import UsageError
from testyard.core.model.patterns import matches_path
from testyard.core.model.plan import Plan, StagePlan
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


def deselected(stages: Mapping[str, StagePlan], request: Request) -> dict[str, str]:
    """The stages that the options of the other program leave out, each with the reason."""
    own = [name for name, one in stages.items() if one.config.ctest and one.shards]
    pytests = [name for name, one in stages.items() if one.suites and not one.config.ctest]
    args = without_display(request.pytest_args)
    options = Options.of(args)
    if own and options.selecting and not options.others:
        return dict.fromkeys(pytests, "CTest's options select none of pytest's tests")
    if pytests:
        why = "pytest's options select none of CTest's tests"
        return dict.fromkeys(own, why) if without_selection(args) != args else {}
    if own and options.others:
        fix = f"Name the tests, or give ctest's options after a lone --. {FIX}"
        raise UsageError(f"{own[0]} runs ctest, to which {options.others[0]} means nothing", fix)
    return {}


def has_rival_builds(plan: Plan) -> bool:
    """Whether a folder to test is also made by a stage that its tests do not need."""
    for stage in (one for one in plan.stages if one.config.ctest and one.shards):
        file = posixpath.normpath(f"{stage.config.ctest}/CTestTestfile.cmake")
        makers = {
            one.name
            for one in plan.stages
            if not one.config.ctest
            if any(matches_path(pattern, file) for pattern in one.config.artifacts)
        }
        needed = makers.intersection(one.name for one in plan.needed_by(stage))
        if needed and needed != makers:
            return True
    return False
