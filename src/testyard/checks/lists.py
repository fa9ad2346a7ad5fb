"""The group `lists`: the rules for lists, waivers and stages.

`_RULES`, at the end, names them all. The long ones have modules of their own: `stale` and `unrun`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date
from functools import cache, partial
from pathlib import PurePath

from msgspec import structs

from testyard.checks.context import CheckContext
from testyard.checks.source.collector import Absent, SourceTree
from testyard.checks.stale import stale_names
from testyard.checks.unrun import unlisted_scripts, unrun_tests
from testyard.core.config.files import read_text
from testyard.core.config.lists import Block, unmet
from testyard.core.config.pools import facts_of
from testyard.core.config.project import ProjectConfig
from testyard.core.config.reuse import missing_paths, names_a_file, patterns_of
from testyard.core.config.stages import stages_before, stages_by_todo
from testyard.core.model.diagnostic import Diagnostic, Level, unreadable
from testyard.core.model.errors import MalformedLine, Source, did_you_mean
from testyard.core.model.stage import CONFIG, Entry, Stage, platform_names
from testyard.core.model.units import count, some_of
from testyard.core.planning.listing import Listing
from testyard.core.planning.selection import misreadings
from testyard.core.planning.waivers import key_of
from testyard.core.workspace.git import git
from testyard.worker.ids import nodes_of

# Lines and files that cannot be read


def unreadable_lines(context: CheckContext) -> Iterator[Diagnostic]:
    lines = cache(lambda name: read_text(context.config.root / name, name).split("\n"))
    for error in context.listings.faults:
        source = error.source or Source(CONFIG)
        is_line = isinstance(error, MalformedLine) and source.line
        # Two malformed lines may well have one message, so their text tells them apart.
        text = lines(source.path)[source.line - 1 :][:1] if is_line else []
        yield unreadable(error, "".join(text).strip())


# Stages and lists that do not meet


def _users(config: ProjectConfig) -> dict[str, list[Stage]]:
    users = defaultdict(list)
    for stage in config.stages:
        if stage.list:
            users[stage.list].append(stage)
    return users


def missing_lists(context: CheckContext) -> Iterator[Diagnostic]:
    listings, config = context.listings, context.config
    users = _users(config)
    for name, stages in users.items():
        if name in config.lists or any(PurePath(f).stem == name for f in listings.unreadable):
            continue
        message = f"there is no list {name} for {some_of(stage.name for stage in stages)}"
        # A text file holds only the list of its own name.
        hiding = [file for file in listings.unreadable if file.endswith((".yml", ".yaml"))]
        if hiding:
            message += f", unless it is in {some_of(hiding)}"
        elif not config.list_files:
            message += "; no file matches lists = [...] under [tests]"
        else:
            message += did_you_mean(name, config.lists.keys() - users.keys() or config.lists)
        source = config.definition(stages[0]).source_of("list")
        level = Level.WARNING if hiding else Level.ERROR
        yield Diagnostic("missing-list", level, source, message, name)


def unused_lists(context: CheckContext) -> Iterator[Diagnostic]:
    users = _users(context.config)
    for one in context.listings.lists:
        if one.name not in users:
            message = f"no stage uses the list {one.name}"
            yield Diagnostic("unused-list", Level.WARNING, one.source, message)


def unmatched_blocks(context: CheckContext) -> Iterator[Diagnostic]:
    users = _users(context.config)
    for one in context.listings.lists:
        for block in one.blocks if one.name in users else ():
            stage, _, why = _nearest(context.config, ((s, block) for s in users[one.name]))
            if why:
                entries = count(len(block.entries), "entry", "entries")
                message = f"no stage matches this block of {entries}; "
                message += f"the nearest is {stage.name}, and the block {why}"
                yield Diagnostic("unmatched-block", Level.WARNING, block.source, message)


def _nearest(
    config: ProjectConfig, pairs: Iterable[tuple[Stage, Block]]
) -> tuple[Stage, Block, str]:
    """The pair with the fewest unmet conditions, and what those are."""
    misses = []
    for stage, block in pairs:
        facts = facts_of(stage, config.pool(stage))
        failed = [f"{one} (not {facts[one.key]})" for one in unmet(block.constraints, facts)]
        misses.append((stage, block, failed))
    stage, block, failed = min(misses, key=lambda miss: len(miss[2]))
    return stage, block, f"needs {' and '.join(failed)}" if failed else ""


def empty_stages(context: CheckContext) -> Iterator[Diagnostic]:
    for listing in context.listings.stages:
        stage = listing.stage
        if listing.entries or stage.command or stage.ctest or not listing.is_whole:
            continue
        if why := _why_empty(listing, context.config, context.tree):
            source = context.config.definition(stage).source_of("name")
            message = f"the stage {stage.name} holds no test: {why}"
            yield Diagnostic("empty-stage", Level.ERROR, source, message, stage.name)


def _why_empty(listing: Listing, config: ProjectConfig, tree: SourceTree) -> str:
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
    _, block, why = _nearest(config, ((stage, block) for block in blocks))
    if why:
        return f"no block of {stage.list} matches it; the nearest, at {block.source}, {why}"
    return "each of its entries is scoped to another platform"


def unfinished_stages(context: CheckContext) -> Iterator[Diagnostic]:
    config = context.config
    for (text, source), stages in stages_by_todo(map(config.definition, config.stages)).items():
        message = f"{some_of(stages)} cannot run until this is done: {text}"
        yield Diagnostic("todo", Level.ERROR, source, message, text)


def misread_paths(context: CheckContext) -> Iterator[Diagnostic]:
    config = context.config
    has_rules = any(stage.when_changed or stage.skip_when_only for stage in config.stages)
    listed = git(config.root, "ls-files", "-z") if has_rules else None
    for error in misreadings(config, listed.split("\0")[:-1] if listed else ()):
        assert error.source
        message = f"{error.message}. {error.fix}"
        yield Diagnostic("unmatched-path", Level.ERROR, error.source, message)


def unmatched_inputs(context: CheckContext) -> Iterator[Diagnostic]:
    config = context.config
    has_match = cache(partial(names_a_file, config.root))
    found: dict[tuple[Source, str], Level] = {}  # Stages may share a key.
    for settings in (config.definition(stage).settings for stage in config.stages):
        for error in missing_paths(settings, config.root):
            assert error.source
            found[error.source, f"{error.message}. {error.fix}"] = Level.ERROR
        for key in ("inert", "inputs"):
            for pattern, source in patterns_of(settings.get(key)):
                if not has_match(pattern.removeprefix("!")):
                    found[source, f"{pattern!r} in {key} matches no file"] = Level.WARNING
    for (source, message), level in found.items():
        yield Diagnostic("unmatched-input", level, source, message)


def unmatched_afters(context: CheckContext) -> Iterator[Diagnostic]:
    config = context.config
    names = [stage.name for stage in config.stages]
    # Stages can share a pattern through a template, and it may serve only some of them.
    matches: dict[tuple[str, Source], bool] = {}
    for stage in config.stages:
        setting = config.definition(stage).settings.get("after")
        sources = setting.sources_of(stage.after) if setting else ()
        for pattern, source in zip(stage.after, sources, strict=True):
            if not matches.get((pattern, source)):
                alone = structs.replace(stage, after=(pattern,))
                matches[pattern, source] = bool(stages_before(alone, config.stages))
    for (pattern, source), has_match in matches.items():
        if not has_match:
            near = did_you_mean(pattern, (name for name in names if name != pattern))
            message = f"after = {pattern!r} matches no other stage, so it waits for nothing{near}"
            yield Diagnostic("unmatched-after", Level.WARNING, source, message)


# What is said twice


def duplicate_lists(context: CheckContext) -> Iterator[Diagnostic]:
    users = _users(context.config)
    for name, (first, *others) in context.config.lists.items():
        for other in others:
            message = f"the list {name} is defined at {first.source} too; rename one of them"
            severity = Level.ERROR if name in users else Level.WARNING
            yield Diagnostic("duplicate-list", severity, other.source, message, name)


def duplicate_entries(context: CheckContext) -> Iterator[Diagnostic]:
    stages: dict[tuple[Entry, Entry], list[str]] = defaultdict(list)
    for listing in context.listings.stages:
        if len(context.config.lists.get(listing.stage.list or "", ())) > 1:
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


def duplicate_waivers(context: CheckContext) -> Iterator[Diagnostic]:
    for lines in context.listings.waiver_files.values():
        current = [line for line in lines if not line.has_expired(context.today)]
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


# Waivers that no longer hold, or never could


def expired_waivers(context: CheckContext) -> Iterator[Diagnostic]:
    """Never an error: the calendar made it so, and no change is to blame."""
    listings = context.listings
    waivers = (line for lines in listings.waiver_files.values() for line in lines)
    for line in (*waivers, *listings.entries()):
        if line.has_expired(listings.today):
            message = f"the waiver of {line.id} ended on {line.until}; remove it or give a new date"
            yield Diagnostic("expired-waiver", Level.WARNING, line.source, message)


def unscopable_waivers(context: CheckContext) -> Iterator[Diagnostic]:
    """Never an error: another pipeline, or another site's pools, may use the same file."""
    listings, config = context.listings, context.config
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
        if not any(config.applies(first, stage) for stage in stages):
            names = {name for one in stages for name in platform_names(one, config.pool(one))}
            alike = [name for name in names if platform.lower() in name.lower()]
            do = f"and {count(len(others), 'other')} do" if others else "does"
            message = f"full:{platform}/ matches no stage, alias or SM, so this line {do} nothing"
            message += did_you_mean(platform, alike or names, 0 if alike else 0.85)
            yield Diagnostic("unscopable-waiver", Level.WARNING, first.source, message)


_RULES = (
    unreadable_lines,
    missing_lists,
    unused_lists,
    unmatched_blocks,
    empty_stages,
    unfinished_stages,
    unmatched_afters,
    misread_paths,
    unmatched_inputs,
    duplicate_lists,
    duplicate_entries,
    duplicate_waivers,
    expired_waivers,
    unscopable_waivers,
    stale_names,
    unrun_tests,
    unlisted_scripts,
)


def check_lists(context: CheckContext) -> Iterator[Diagnostic]:
    # Without a config there is no list and no waiver, so all that pytest collects runs.
    for rule in _RULES if context.config.has_config else ():
        yield from rule(context)
