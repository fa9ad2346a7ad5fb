"""Faults within one serving config."""

from collections.abc import Iterator
from typing import Any

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.core.model.units import count
from testyard.serving.cases import NOT_OPTIONS
from testyard.serving.document import Document, Section
from testyard.serving.model import Case

# These describe the run as a whole, so one name in two of them is one setting.
_SECTIONS = ("metadata", "slurm", "benchmark", "hardware", "environment", "profiling")


def repeated_keys(document: Document) -> Iterator[Diagnostic]:
    for line, (key, first) in document.repeats.items():
        message = f"{key} stands at line {first} too, and YAML keeps only the last"
        yield Diagnostic("duplicate-key", Level.ERROR, Source(document.name, line), message, key)


def in_two_places(document: Document) -> Iterator[Diagnostic]:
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


def unfilled(document: Document) -> Iterator[Diagnostic]:
    """Only what the cases read. `slurm.partition` and its like come from the pool."""
    for source, (key, placeholder) in document.unfilled.items():
        message = f"{key} still holds the placeholder {placeholder}, and a run would use it"
        yield Diagnostic("unfilled-placeholder", Level.ERROR, source, message, key)


def unread(document: Document, cases: list[Case]) -> Iterator[Diagnostic]:
    """No errors, since a waived case is not refused."""
    for one in dict.fromkeys(one for case in cases for one in case.unread):
        message = f"nothing reads {one.key}, so the case is refused. {one.fix}"
        key = one.key.rpartition(".")[2]
        yield Diagnostic("unknown-setting", Level.WARNING, one.source, message, key)
    profiling = document.values.get("profiling")
    if isinstance(profiling, dict) and profiling.get("nsys_on"):
        message = "nothing reads profiling.nsys_on. For a profile, use perf submit --capture-nsys."
        source = document.source(("profiling", "nsys_on"))
        yield Diagnostic("unknown-setting", Level.WARNING, source, message, "nsys_on")


def missing_from_one_server(document: Document) -> Iterator[Diagnostic]:
    if "worker_config" in document.values:
        return
    servers = document.top.sections("server_configs")
    for server in servers if len(servers) > 1 else ():
        siblings = [one.values for one in servers if one is not server]
        for path, values in _lacking(server.values, siblings, ()):
            # Against a lone sibling, a whole feature that one has is what tells the two apart.
            if (len(siblings) > 1 or len(path) > 1) and not _is_beside_the_point(server, path):
                name = ".".join(map(str, path))
                is_alike = all(one == values[0] for one in values) and not isinstance(
                    values[0], dict
                )
                shown = str(values[0]).lower() if isinstance(values[0], bool) else values[0]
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


def _is_beside_the_point(server: Section, path: tuple[str, ...]) -> bool:
    """Such as attention_dp_config, on a server whose enable_attention_dp is false."""
    switch = f"enable_{str(path[0]).removesuffix('_config')}"
    is_bookkeeping = path[0] in NOT_OPTIONS - {"server_env_var", "backend"}
    return is_bookkeeping or server.values.get(switch) is False


def idle_gpus(cases: list[Case]) -> Iterator[Diagnostic]:
    servers = {one.source: (one, case.gpus_per_node) for case in cases for one in case.servers}
    for source, (server, per_node) in servers.items():
        if idle := server.nodes * per_node - server.ranks:
            message = (
                f"with {count(server.ranks, 'rank')} on {count(server.nodes, 'node')} of "
                f"{per_node} GPUs, this server holds {count(idle, 'GPU')} that it does not use"
            )
            yield Diagnostic("unfilled-node", Level.WARNING, source, message)
