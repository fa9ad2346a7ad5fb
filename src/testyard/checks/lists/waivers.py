"""Waivers that no longer hold, or that never could."""

from collections import defaultdict
from collections.abc import Iterator

from testyard.checks.lists.listing import Listings
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.entry import Entry
from testyard.core.model.errors import did_you_mean
from testyard.core.model.stage import Stage, platform_names
from testyard.core.model.units import count


def expired(listings: Listings) -> Iterator[Diagnostic]:
    """Never an error: the calendar made it so, and no change is to blame."""
    waivers = (line for lines in listings.waiver_files.values() for line in lines)
    for line in (*waivers, *listings.entries()):
        if line.has_expired(listings.today):
            message = f"the waiver of {line.id} ended on {line.until}; remove it or give a new date"
            yield Diagnostic("expired-waiver", Level.WARNING, line.source, message)


def unscopable(listings: Listings) -> Iterator[Diagnostic]:
    """Never an error: another pipeline, or another site's pools, may use the same file."""
    catalog = listings.catalog
    scoped: dict[tuple[str, str], dict[Entry, None]] = defaultdict(dict)
    readers: dict[str, dict[str, Stage]] = defaultdict(dict)
    for listing in listings.stages:
        entries = (entry for block in listing.blocks for entry in block.entries)
        for line in (*listing.waiver_lines, *entries):
            if line.platform:
                scoped[line.source.path, line.platform][line] = None
                readers[line.source.path][listing.stage.name] = listing.stage
    for (path, platform), (first, *others) in scoped.items():
        stages = readers[path].values()
        if not any(catalog.applies(first, stage) for stage in stages):
            names = {name for one in stages for name in platform_names(one, catalog.pool(one))}
            alike = [name for name in names if platform.lower() in name.lower()]
            lines = (
                f"this line and {count(len(others), 'other')} do" if others else "this line does"
            )
            message = f"full:{platform}/ matches no stage, alias or SM, so {lines} nothing"
            message += did_you_mean(platform, alike or names, 0 if alike else 0.85)
            yield Diagnostic("unscopable-waiver", Level.WARNING, first.source, message)
