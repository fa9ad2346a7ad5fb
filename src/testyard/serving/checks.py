"""The group `perf` of `testyard check`: the rules for serving configs.

`checks` calls `check_serving`, which holds each config against `_RULES`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from testyard.core.config.project import ProjectConfig
from testyard.core.executors import executor_of
from testyard.core.model.diagnostic import Diagnostic, Level, unreadable
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import CONFIG, Stage
from testyard.core.model.units import count, some_of
from testyard.core.planning.listing import Listings
from testyard.serving.cases import NOT_OPTIONS, Case
from testyard.serving.configs import ServingConfigs
from testyard.serving.document import YamlDocument, YamlSection
from testyard.serving.thresholds import rules_for

# These describe the run as a whole, so one name in two of them is one setting.
_SECTIONS = ("metadata", "slurm", "benchmark", "hardware", "environment", "profiling")


class _Uses:
    """Which stages run which cases."""

    def __init__(self, configs: ServingConfigs, listings: Listings) -> None:
        self.stages: dict[str, list[Stage]] = defaultdict(list)  # by the case's id
        self.faults: list[UsageError] = []
        cases: list[Case] = []
        for listing in listings.stages:
            try:
                if listing.stage.benchmarks and not listing.is_whole:
                    listings.config.blocks(listing.stage)  # for its error
                for entry in listing.entries:
                    if case := configs.case_of(entry, listing.stage):
                        self.stages[case.id].append(listing.stage)
                        cases.append(case)
            except UsageError as error:
                self.faults.append(error)
        for entry in (one for one in listings.entries() if one.may_name_benchmark):
            try:
                cases += configs.named(entry.id, entry.source)
            except UsageError as error:
                self.faults.append(error)
        self.files = dict.fromkeys(case.source.path for case in cases)  # that something refers to
        self.are_known = listings.config.has_config and listings.are_whole and not self.faults


@dataclass(frozen=True)
class _Config:
    """What a rule reads."""

    document: YamlDocument
    cases: list[Case]  # empty if a fault keeps them from being read
    uses: _Uses
    project: ProjectConfig


# Faults within one config


def repeated_keys(config: _Config) -> Iterator[Diagnostic]:
    document = config.document
    for line, (key, first) in document.repeats.items():
        message = f"{key} stands at line {first} too, and YAML keeps only the last"
        yield Diagnostic("duplicate-key", Level.ERROR, Source(document.name, line), message, key)


def in_two_places(config: _Config) -> Iterator[Diagnostic]:
    document = config.document
    top = document.values if isinstance(document.values, dict) else {}
    places: list[tuple[tuple[str, ...], Any]]
    places = [((key,), to) for key, to in top.items() if not isinstance(to, dict)]
    for name in (name for name in _SECTIONS if isinstance(top.get(name), dict)):
        places += (((name, key), value) for key, value in top[name].items())
    seen: dict[str, tuple[tuple[str, ...], Any]] = {}
    for path, value in sorted(places, key=lambda place: document.source(place[0])):
        first, before = seen.setdefault(path[-1], (path, value))
        if first != path:
            here, there = (".".join(map(str, one)) for one in (path, first))
            message = f"{here} is set as {there} at line {document.source(first).line} too"
            message += "; keep one" if value == before else ", to another value"
            level = Level.WARNING if value == before else Level.ERROR
            yield Diagnostic("duplicate-setting", level, document.source(path), message, here)


def unfilled_placeholders(config: _Config) -> Iterator[Diagnostic]:
    """Only what the cases read. `slurm.partition` and its like come from the pool."""
    document = config.document
    for source, (key, placeholder) in document.unfilled.items():
        message = f"{key} still holds the placeholder {placeholder}, and a run would use it"
        yield Diagnostic("unfilled-placeholder", Level.ERROR, source, message, key)


def unknown_settings(config: _Config) -> Iterator[Diagnostic]:
    """No errors, since a waived case is not refused."""
    if not config.cases:
        return
    document = config.document
    for one in dict.fromkeys(one for case in config.cases for one in case.unread):
        message = f"nothing reads {one.key}, so the case is refused. {one.fix}"
        key = one.key.rpartition(".")[2]
        yield Diagnostic("unknown-setting", Level.WARNING, one.source, message, key)
    profiling = document.values.get("profiling")
    if isinstance(profiling, dict) and profiling.get("nsys_on"):
        message = "nothing reads profiling.nsys_on. For a profile, use perf submit --capture-nsys."
        source = document.source(("profiling", "nsys_on"))
        yield Diagnostic("unknown-setting", Level.WARNING, source, message, "nsys_on")


def missing_from_one_server(config: _Config) -> Iterator[Diagnostic]:
    document = config.document
    if not config.cases or "worker_config" in document.values:
        return
    servers = document.top.sections("server_configs")
    for server in servers if len(servers) > 1 else ():
        siblings = [one.values for one in servers if one is not server]
        for path, values in _lacking(server.values, siblings, ()):
            # Against a lone sibling, a whole feature that one has is what tells the two apart.
            if (len(siblings) > 1 or len(path) > 1) and not _is_beside_the_point(server, path):
                name = ".".join(map(str, path))
                first = values[0]
                is_alike = all(one == first for one in values) and not isinstance(first, dict)
                shown = str(first).lower() if isinstance(first, bool) else first
                message = f"{server.text('name')} lacks {name}, which every other server sets"
                message += f" to {shown}" * is_alike
                source = server.source_of(*path[:-1])
                yield Diagnostic("missing-setting", Level.WARNING, source, message, name)


def _lacking(
    own: dict[str, Any], siblings: list[dict[str, Any]], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    for key in siblings[0]:
        values = [one.get(key) for one in siblings]
        if any(value is None for value in values):
            continue
        if key not in own:
            yield (*path, key), values
        elif all(isinstance(one, dict) for one in (own[key], *values)):
            yield from _lacking(own[key], [one[key] for one in siblings], (*path, key))


def _is_beside_the_point(server: YamlSection, path: tuple[str, ...]) -> bool:
    """Such as attention_dp_config, on a server whose enable_attention_dp is false."""
    switch = f"enable_{str(path[0]).removesuffix('_config')}"
    is_bookkeeping = path[0] in NOT_OPTIONS - {"server_env_var", "backend"}
    return is_bookkeeping or server.values.get(switch) is False


def idle_gpus(config: _Config) -> Iterator[Diagnostic]:
    cases = config.cases
    servers = {one.source: (one, case.gpus_per_node) for case in cases for one in case.servers}
    for source, (server, per_node) in servers.items():
        if idle := server.nodes * per_node - server.ranks:
            message = (
                f"with {count(server.ranks, 'rank')} on {count(server.nodes, 'node')} of "
                f"{per_node} GPUs, this server holds {count(idle, 'GPU')} that it does not use"
            )
            yield Diagnostic("unfilled-node", Level.WARNING, source, message)


# Configs against the stages and their pools


def missing_gpus(config: _Config) -> Iterator[Diagnostic]:
    """An error where a stage would run it so, and a warning where none could."""
    if not (cases := config.cases):
        return
    gpus = config.document.source(("metadata", "supported_gpus"))
    size = config.document.source(("hardware", "gpus_per_node"))
    wanted = " or ".join(cases[0].supported_gpus)
    runs = [(case, stage) for case in cases for stage in config.uses.stages[case.id]]
    for case, stage in runs:
        pool = config.project.pool(stage)
        where = f"the pool {pool.name} of the stage {stage.name} has"
        if not case.runs_on(pool.gpu):
            message = f"the config is for {wanted}, and {where} {pool.gpu}"
            yield Diagnostic("missing-gpu", Level.ERROR, gpus, message, stage.name)
        needed = case.gpus_per_node if executor_of(pool).spans_nodes else case.gpus_used
        if pool.gpus_per_node is not None and needed > pool.gpus_per_node:
            message = f"it takes {needed} GPUs a node, and {where} {pool.gpus_per_node}"
            yield Diagnostic("missing-gpu", Level.ERROR, size, message, stage.name)
    known = sorted({pool.gpu for pool in config.project.pools.values() if pool.gpu})
    if known and not runs and not any(map(cases[0].runs_on, known)):
        message = f"the config is for {wanted}, and the pools have only {some_of(known)}"
        yield Diagnostic("missing-gpu", Level.WARNING, gpus, message)


def unused_config(config: _Config) -> Iterator[Diagnostic]:
    file = config.document.name
    if config.cases and config.uses.are_known and file not in config.uses.files:
        message = "no stage's benchmarks and no list's test id refer to this config"
        yield Diagnostic("unused-config", Level.WARNING, Source(file), message)


_RULES = (
    missing_from_one_server,
    unknown_settings,
    idle_gpus,
    missing_gpus,
    unused_config,
    repeated_keys,
    in_two_places,
    unfilled_placeholders,
)


def check_serving(configs: ServingConfigs, listings: Listings) -> Iterator[Diagnostic]:
    project = listings.config
    if not (configs.all_files() or configs.perf.limit or any(s.benchmarks for s in project.stages)):
        return
    uses = _Uses(configs, listings)
    yield from map(unreadable, uses.faults)
    all_cases: list[Case] = []
    for file in dict.fromkeys([*configs.all_files(), *uses.files]):
        try:
            cases = configs.cases(file)
        except UsageError as error:
            cases = []
            yield unreadable(error)
        all_cases += cases
        if document := configs.documents.get(file):
            config = _Config(document, cases, uses, project)
            yield from (one for rule in _RULES for one in rule(config))
    for limit in configs.perf.limit:
        if not any(rules_for(case, [limit]) for case in all_cases):
            message = f"the limit for cases = {limit.cases!r} matches no case"
            yield Diagnostic("unmatched-limit", Level.WARNING, Source(CONFIG), message)
