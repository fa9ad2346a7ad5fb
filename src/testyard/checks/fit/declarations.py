"""Requirements that cannot be read, decide nothing, or name no test."""

from collections import defaultdict
from collections.abc import Iterator

from testyard.checks.fit.subjects import Subjects
from testyard.checks.lists.reading import unreadable
from testyard.checks.lists.wording import some_of
from testyard.core.config.catalog import Catalog
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import UsageError
from testyard.features import features_of
from testyard.fit.assessment import Fit
from testyard.fit.requirements import Requirement
from testyard.fit.size import UnknownSize
from testyard.worker.ids import covers


def unreadable_or_unknown(catalog: Catalog) -> Iterator[Diagnostic]:
    """A damaged model is never an error: it may lie outside the repository, and the test runs."""
    for requirement in features_of(catalog).requirements.all:
        try:
            workers = features_of(catalog).requirements.demand(requirement).workers
        except UsageError as error:
            yield unreadable(error)
            continue
        for worker in workers:
            if isinstance(worker.size, UnknownSize) and (fault := worker.size.fault):
                message = f"{worker.doubt}. {fault.fix}".strip()
                yield Diagnostic("damaged-model", Level.WARNING, requirement.source, message)


def undecided(subjects: Subjects) -> Iterator[Diagnostic]:
    stages: dict[tuple[Requirement, str], list[str]] = defaultdict(list)
    for test in (one for places in subjects.tests.values() for one in places if not one.misfit):
        for requirement in subjects.requirements_of(test):
            found = test.listing.fit.assessment(requirement)
            if found.verdict is Fit.UNKNOWN and not test.is_waived:
                stages[requirement, found.reason].append(test.listing.stage.name)
    for (requirement, reason), names in stages.items():
        message = f"cannot tell if these tests fit on {some_of(names)}, so they run: {reason}"
        yield Diagnostic("cannot-tell", Level.NOTE, requirement.source, message)


def stale(subjects: Subjects) -> Iterator[Diagnostic]:
    """Never an error: the source does not show every test."""
    if not all(listing.is_whole for listing in subjects.listings.stages):
        return
    tests = {one.id for places in subjects.tests.values() for one in places}
    for requirement in features_of(subjects.catalog).requirements.all:
        for pattern in requirement.tests:
            if any(covers(pattern, test) for test in tests):
                continue
            if pattern in subjects.undecided:
                message = f"cannot tell which tests {pattern} names until pytest collects them"
                yield Diagnostic("cannot-tell", Level.NOTE, requirement.source, message)
            else:
                message = f"{pattern} matches no test that a stage lists; write it as lists do"
                yield Diagnostic("stale-requirement", Level.WARNING, requirement.source, message)
