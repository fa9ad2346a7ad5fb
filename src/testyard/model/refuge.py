"""A test may be unfit on one stage only if another can take it."""

import posixpath
from collections.abc import Iterable

from msgspec import Struct

from testyard.model.results import Remark, Severity
from testyard.worker.ids import covers, is_within


class Refuge(Struct, frozen=True):
    """What some stage lists under one root, less the patterns that are unfit there."""

    root: str
    scopes: tuple[str, ...]
    unfit: tuple[str, ...]

    def takes(self, path: str) -> bool:
        """Whether it takes the test, or part of the entry. `path` is relative to the project."""
        file, separator, rest = path.partition("::")
        test = posixpath.relpath(f"/{file}", posixpath.normpath(f"/{self.root}")) + separator + rest
        is_listed = any(
            is_within(path, listed) or is_within(listed, path)
            for listed in (in_project(scope, self.root) for scope in self.scopes)
        )
        return is_listed and not any(covers(pattern, test) for pattern in self.unfit)


def in_project(test: str, root: str) -> str:
    file, separator, rest = test.partition("::")
    return posixpath.normpath(posixpath.join(root, file)) + separator + rest


def fits_somewhere(test: str, root: str, refuges: Iterable[Refuge]) -> bool:
    return any(refuge.takes(in_project(test, root)) for refuge in refuges)


def unfit_everywhere(test: str, stage: str) -> Remark:
    detail = "List it on a stage that holds it, or waive it. `testyard check` names what would fit."
    return Remark(
        Severity.INCOMPLETE, f"{test} is unfit on every stage that lists it", stage, detail
    )
