"""A test may be unfit on one stage only if another can take it."""

from collections.abc import Iterable

from msgspec import Struct

from testyard.core.model.results import Remark, Severity
from testyard.core.model.stage import as_id, in_project
from testyard.worker.ids import covers, is_within, may_cover_part


class Refuge(Struct, frozen=True):
    """What some stage lists under one root, less the patterns that are unfit there."""

    root: str
    scopes: tuple[str, ...]
    unfit: tuple[str, ...]

    def takes(self, path: str) -> bool:
        """`path` is a test's id, relative to the project."""
        test = as_id(path, self.root)
        is_listed = any(is_within(path, in_project(scope, self.root)) for scope in self.scopes)
        return is_listed and not any(covers(pattern, test) for pattern in self.unfit)

    def takes_some(self, path: str) -> bool:
        inner = (is_within(in_project(scope, self.root), path) for scope in self.scopes)
        return self.takes(path) or any(inner)

    def takes_all(self, path: str) -> bool:
        """Whatever tests the scope turns out to hold."""
        scope = as_id(path, self.root)
        return self.takes(path) and not any(may_cover_part(one, scope) for one in self.unfit)


def fits_somewhere(test: str, root: str, refuges: Iterable[Refuge]) -> bool:
    return any(refuge.takes(in_project(test, root)) for refuge in refuges)


def unfit_everywhere(test: str, stage: str) -> Remark:
    detail = "List it on a stage that holds it, or waive it. `testyard check` names what would fit."
    return Remark(
        Severity.INCOMPLETE, f"{test} is unfit on every stage that lists it", stage, detail
    )
