"""Stages and lists that do not meet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from msgspec import structs

from testyard.checks.lists.listing import Listing, Listings
from testyard.checks.lists.wording import some_of
from testyard.checks.source.collector import Absent
from testyard.checks.source.tree import SourceTree
from testyard.core.config.catalog import Catalog
from testyard.core.config.conditions import unmet
from testyard.core.config.lists import Block
from testyard.core.config.path_rules import misreadings
from testyard.core.config.pools import facts_of
from testyard.core.config.stages import stages_before, stages_by_todo
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source, did_you_mean
from testyard.core.model.stage import Stage
from testyard.core.model.units import count
from testyard.core.workspace.git import git


def _users(listings: Listings) -> dict[str, list[Stage]]:
    users = defaultdict(list)
    for stage in listings.catalog.stages:
        if stage.list:
            users[stage.list].append(stage)
    return users


def missing_lists(listings: Listings) -> Iterator[Diagnostic]:
    catalog = listings.catalog
    users = _users(listings)
    for name, stages in users.items():
        if name in catalog.lists or any(PurePath(f).stem == name for f in listings.unreadable):
            continue
        message = f"there is no list {name} for {some_of(stage.name for stage in stages)}"
        # A text file holds only the list of its own name.
        hiding = [file for file in listings.unreadable if file.endswith((".yml", ".yaml"))]
        if hiding:
            message += f", unless it is in {some_of(hiding)}"
        elif not catalog.list_files:
            message += "; no file matches lists = [...] under [tests]"
        else:
            message += did_you_mean(name, catalog.lists.keys() - users.keys() or catalog.lists)
        source = catalog.definition(stages[0]).source_of("list")
        yield Diagnostic(
            "missing-list", Level.WARNING if hiding else Level.ERROR, source, message, name
        )


def unused_lists(listings: Listings) -> Iterator[Diagnostic]:
    users = _users(listings)
    for one in listings.lists:
        if one.name not in users:
            message = f"no stage uses the list {one.name}"
            yield Diagnostic("unused-list", Level.WARNING, one.source, message)


def unmatched_blocks(listings: Listings) -> Iterator[Diagnostic]:
    users = _users(listings)
    for one in listings.lists:
        for block in one.blocks if one.name in users else ():
            stage, _, why = _nearest(listings.catalog, ((s, block) for s in users[one.name]))
            if why:
                entries = count(len(block.entries), "entry", "entries")
                message = f"no stage matches this block of {entries}; "
                message += f"the nearest is {stage.name}, and the block {why}"
                yield Diagnostic("unmatched-block", Level.WARNING, block.source, message)


def _nearest(catalog: Catalog, pairs: Iterable[tuple[Stage, Block]]) -> tuple[Stage, Block, str]:
    """The pair with the fewest unmet conditions, and what those are."""
    misses = []
    for stage, block in pairs:
        facts = facts_of(stage, catalog.pool(stage))
        failed = [f"{one} (not {facts[one.key]})" for one in unmet(block.constraints, facts)]
        misses.append((stage, block, failed))
    stage, block, failed = min(misses, key=lambda miss: len(miss[2]))
    return stage, block, f"needs {' and '.join(failed)}" if failed else ""


def empty_stages(listings: Listings, tree: SourceTree) -> Iterator[Diagnostic]:
    for listing in listings.stages:
        stage = listing.stage
        if listing.entries or stage.command or not listing.is_whole:
            continue
        if why := _why_empty(listing, listings.catalog, tree):
            source = listings.catalog.definition(stage).source_of("name")
            message = f"the stage {stage.name} holds no test: {why}"
            yield Diagnostic("empty-stage", Level.ERROR, source, message, stage.name)


def _why_empty(listing: Listing, catalog: Catalog, tree: SourceTree) -> str:
    stage = listing.stage
    if listing.holds_everything:
        answer = tree.find(".", stage.root, stage.args)
        # Its arguments may name paths, or a plugin that collects other files.
        is_proved = not stage.args or not tree.path(stage.root).exists()
        return answer.why if isinstance(answer, Absent) and is_proved else ""
    if stage.scripts:
        return f"no file matches {some_of(stage.scripts)}"
    blocks = [block for block in listing.blocks if block.entries]
    if not blocks:
        return f"the list {stage.list} has no entry" if stage.list else "it has only comments"
    _, block, why = _nearest(catalog, ((stage, block) for block in blocks))
    if why:
        return f"no block of {stage.list} matches it; the nearest, at {block.source}, {why}"
    return "each of its entries is scoped to another platform"


def unfinished_stages(catalog: Catalog) -> Iterator[Diagnostic]:
    for (text, source), stages in stages_by_todo(map(catalog.definition, catalog.stages)).items():
        message = f"{some_of(stages)} cannot run until this is done: {text}"
        yield Diagnostic("todo", Level.ERROR, source, message, text)


def misread_paths(catalog: Catalog) -> Iterator[Diagnostic]:
    has_rules = any(stage.when_changed or stage.skip_when_only for stage in catalog.stages)
    listed = git(catalog.root, "ls-files", "-z") if has_rules else None
    for error in misreadings(catalog, listed.split("\0")[:-1] if listed else ()):
        assert error.source
        yield Diagnostic(
            "unmatched-path", Level.ERROR, error.source, f"{error.message}. {error.fix}"
        )


def idle_afters(listings: Listings) -> Iterator[Diagnostic]:
    catalog = listings.catalog
    names = [stage.name for stage in catalog.stages]
    # Stages can share a pattern through a template, and it may serve only some of them.
    matches: dict[tuple[str, Source], bool] = {}
    for stage in catalog.stages:
        setting = catalog.definition(stage).settings.get("after")
        sources = setting.sources_of(stage.after) if setting else ()
        for pattern, source in zip(stage.after, sources, strict=True):
            if not matches.get((pattern, source)):
                alone = structs.replace(stage, after=(pattern,))
                matches[pattern, source] = bool(stages_before(alone, catalog.stages))
    for (pattern, source), has_match in matches.items():
        if not has_match:
            near = did_you_mean(pattern, (name for name in names if name != pattern))
            message = f"after = {pattern!r} matches no other stage, so it waits for nothing{near}"
            yield Diagnostic("unmatched-after", Level.WARNING, source, message)
