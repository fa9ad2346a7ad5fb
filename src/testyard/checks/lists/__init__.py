"""The rules for lists, waivers and stages."""

from collections.abc import Iterator

from testyard.checks.lists import duplicates, names, nowhere, reading, scripts, stages, waivers
from testyard.checks.lists.listing import Listings
from testyard.checks.source.tree import SourceTree
from testyard.checks.subject import Subject
from testyard.core.config.catalog import Catalog
from testyard.core.model.diagnostic import Diagnostic


def check_lists(subject: Subject, catalog: Catalog) -> Iterator[Diagnostic]:
    if not catalog.has_config:  # no list and no waiver, so all that pytest collects runs
        return
    listings = Listings(catalog, subject.today)
    tree = SourceTree(subject.root, subject.top)
    yield from reading.faults(listings)
    yield from stages.missing_lists(listings)
    yield from stages.unused_lists(listings)
    yield from stages.unmatched_blocks(listings)
    yield from stages.empty_stages(listings, tree)
    yield from stages.unfinished_stages(catalog)
    yield from stages.idle_afters(listings)
    yield from stages.misread_paths(catalog)
    yield from duplicates.of_lists(listings)
    yield from duplicates.of_entries(listings)
    yield from duplicates.of_waivers(listings)
    yield from waivers.expired(listings)
    yield from waivers.unscopable(listings)
    yield from names.NameCheck(listings, tree, subject.history_of).findings()
    yield from nowhere.Reach(listings, tree).findings()
    yield from scripts.unlisted(listings)
