"""The rules for serving configs."""

from collections.abc import Iterator

from testyard.checks.lists.listing import Listings
from testyard.checks.lists.reading import unreadable
from testyard.checks.perf import settings
from testyard.checks.perf.uses import Uses
from testyard.checks.subject import Subject
from testyard.core.config.catalog import Catalog
from testyard.core.model.diagnostic import Diagnostic
from testyard.core.model.errors import UsageError
from testyard.features import features_of


def check_perf(subject: Subject, catalog: Catalog) -> Iterator[Diagnostic]:
    shelf = features_of(catalog).serving
    if not (shelf.all_files() or shelf.perf.limit or any(s.benchmarks for s in catalog.stages)):
        return
    uses = Uses(Listings(catalog, subject.today))
    yield from map(unreadable, uses.faults)
    for file in dict.fromkeys([*shelf.all_files(), *uses.files]):
        try:
            cases = shelf.cases(file)
        except UsageError as error:
            yield unreadable(error)
        else:
            yield from settings.missing_from_one_server(shelf.documents[file])
            yield from settings.unread(shelf.documents[file], cases)
            yield from settings.idle_gpus(cases)
            yield from uses.misplaced(cases)
            yield from uses.unused(file)
        if document := shelf.documents.get(file):
            yield from settings.repeated_keys(document)
            yield from settings.in_two_places(document)
            yield from settings.unfilled(document)
    yield from uses.idle_limits()
