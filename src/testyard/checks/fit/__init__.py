"""The rules for what GPUs can hold."""

from collections.abc import Iterator

from testyard.checks.fit import declarations, history, misfits
from testyard.checks.fit.subjects import Subjects
from testyard.checks.lists.listing import Listings
from testyard.checks.source.tree import SourceTree
from testyard.checks.subject import Subject
from testyard.core.config.catalog import Catalog
from testyard.core.model.diagnostic import Diagnostic
from testyard.features import features_of
from testyard.fit.measured import Measurements


def check_fit(subject: Subject, catalog: Catalog) -> Iterator[Diagnostic]:
    if not catalog.has_config:
        return
    listings = Listings(catalog, subject.today)
    subjects = Subjects(listings, SourceTree(subject.root, subject.top), subject.history_of)
    measurements = Measurements(features_of(catalog).requirements, subject.history_of)
    yield from declarations.unreadable_or_unknown(catalog)
    yield from declarations.undecided(subjects)
    yield from declarations.stale(subjects)
    yield from misfits.unfit(subjects)
    yield from misfits.needless_waivers(subjects)
    yield from history.shortages(subjects, measurements)
    yield from history.drifts(subjects, measurements, subject.history_of)
