"""What is said twice."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date

from testyard.checks.lists.listing import Listings
from testyard.checks.lists.wording import some_of
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.entry import Entry
from testyard.core.planning.waivers import key_of
from testyard.worker.ids import nodes_of


def of_lists(listings: Listings) -> Iterator[Diagnostic]:
    used = {stage.list for stage in listings.catalog.stages}
    for name, (first, *others) in listings.catalog.lists.items():
        for other in others:
            message = f"the list {name} is defined at {first.source} too; rename one of them"
            severity = Level.ERROR if name in used else Level.WARNING
            yield Diagnostic("duplicate-list", severity, other.source, message, name)


def of_entries(listings: Listings) -> Iterator[Diagnostic]:
    stages: dict[tuple[Entry, Entry], list[str]] = defaultdict(list)
    for listing in listings.stages:
        if len(listings.catalog.lists.get(listing.stage.list or "", ())) > 1:
            continue
        firsts: dict[str, Entry] = {}
        for entry in listing.entries:
            # A scoped line beside a plain one gives one platform another marker.
            if (first := firsts.get(key_of(entry))) is None:
                firsts[key_of(entry)] = entry
            elif first.platform == entry.platform or _markers(first) == _markers(entry):
                stages[entry, first].append(listing.stage.name)
        for key, entry in firsts.items():
            wider = (firsts.get(node) for node in nodes_of(key) if node != key and not entry.args)
            if not _markers(entry) and (first := next(filter(None, wider), None)):
                stages[entry, first].append(listing.stage.name)
    for (entry, first), names in stages.items():
        how = "" if key_of(first) == key_of(entry) else f", as part of {first.id}"
        message = f"{entry.id} is listed for {some_of(names)} at {first.source} too{how}"
        yield Diagnostic("duplicate-entry", Level.WARNING, entry.source, message)


def of_waivers(listings: Listings) -> Iterator[Diagnostic]:
    for lines in listings.waiver_files.values():
        current = [line for line in lines if not line.has_expired(listings.today)]
        by_key = defaultdict(list)
        for line in current:
            by_key[key_of(line)].append(line)
        for line in current:
            key = key_of(line)
            nodes = [key] if line.args else nodes_of(key)
            for other in (one for node in nodes for one in by_key.get(node, ())):
                is_repeat = key_of(other) == key and _covers(line, other)
                if _covers(other, line) and (other.source < line.source or not is_repeat):
                    how = "repeats the one" if is_repeat else "is covered by the wider one"
                    message = f"the waiver of {line.id} {how} at {other.source}"
                    yield Diagnostic("duplicate-waiver", Level.WARNING, line.source, message)
                    break


def _covers(wide: Entry, narrow: Entry) -> bool:
    """Whether the first says all that the second does, wherever and as long."""
    return (
        wide.platform in (None, narrow.platform)
        and (wide.until or date.max) >= (narrow.until or date.max)
        and _markers(wide) >= _markers(narrow)
    )


def _markers(line: Entry) -> set[str]:
    names = {name for name in ("skip", "xfail", "unstable") if getattr(line, name) is not None}
    return names | {f"{name} {v}" for name in ("timeout", "isolate") if (v := getattr(line, name))}
