"""Reads `[tests]`, `[template.*]` and `[[stage]]` tables, and refuses keys that do not go together.

A stage's keys are the fields of `core.model.stage.Stage`, so a new key is added there. The
project's config calls this, and keeps each `Definition` to say where a key was set.
"""

import graphlib
import math
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, structs

from testyard.core.config.files import (
    Document,
    Setting,
    Table,
    convert,
    is_usable_glob,
    key_types,
    merge_settings,
)
from testyard.core.config.matrix import (
    Cell,
    Matrix,
    awaits_cell,
    check_axes_have_effect,
    filled,
    read_matrix,
)
from testyard.core.config.reuse import check_reuse_keys
from testyard.core.executors import executor_of
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.patterns import flaw_of
from testyard.core.model.stage import Pool, Stage, Strings, suffix_of
from testyard.worker.ctest import options as ctest
from testyard.worker.ids import matches_name

Settings = dict[str, Setting]

MAX_EXTENDS = 100
MAX_SHARDS = 100_000  # of all stages

PATH_RULES = ("when_changed", "skip_when_only")
_WHAT_TO_RUN = ("tests", "list", "ctest", "scripts", "benchmarks", "command", "dockerfile")
_COMPANIONS = {
    **dict.fromkeys(("ranks", "bind", "launcher_args", "pytest_ranks"), "launcher"),
    **dict.fromkeys(("target", "build_args"), "dockerfile"),
}
_WHERE_POOLS_ARE = "here or in the site file; for the bot, in the server's config"
# Of the defaults in `[tests]`, a build takes none of these.
_TESTS_ONLY = (
    *("install", "gpus", "nodes", "launcher", "ranks", "bind", "launcher_args"),
    *("wrapper", "pytest_ranks", "verify", "processes", "matrix", "packages"),
)
# What matters to no test may well go into what a stage makes.
_REUSE_OF_TESTS = ("reuse", "inert", "inputs")
# For each kind of stage, the keys that make no sense there, each with what to do instead.
_NO_PYTEST = dict.fromkeys(
    ("wrapper", "pytest_ranks", "processes"), "Remove it: the stage starts no pytest."
)
_SENSELESS = {
    "ctest": _NO_PYTEST
    | dict.fromkeys(("root", "roots"), "Remove it: a test's id is its name in CTest.")
    | dict.fromkeys(("launcher", "launcher_args", "ranks", "bind"), "Start the ranks in add_test.")
    | {"isolate": "Remove it: each test has its own process."}
    | {"verify": "Make it a test with FIXTURES_CLEANUP."},
    "scripts": _NO_PYTEST,
    "benchmarks": _NO_PYTEST | {"verify": "Give the cases limits under [perf] instead."},
    "command": _NO_PYTEST | {"verify": "Make it the command's last line."},
    "dockerfile": _NO_PYTEST
    | {"verify": "Check the image in a stage that needs this one."}
    | {"packages": "Install them in the Dockerfile."},
}
# Ranks move in step, and the others judge the whole output of one process.
_ONE_PROCESS = ("launcher", "wrapper", "verify")
_OWN_KEYS = ("name", "shard_names", "needs", "after", "made_from", *_WHAT_TO_RUN)
STAGE_KEYS: dict[str, Any] = key_types(Stage) | {"pool": str | Strings, "matrix": dict[str, Any]}
STAGE_KEYS["extends"] = str | Strings  #: The templates to take defaults from. Later ones win.
TEMPLATE_KEYS = {key: STAGE_KEYS[key] for key in STAGE_KEYS if key not in ("name", "shard_names")}
TESTS_KEYS = {key: STAGE_KEYS[key] for key in key_types(Stage) if key not in _OWN_KEYS}
TESTS_KEYS["lists"] = Strings  #: Path patterns of the files that hold test lists.


class Definition(Struct, frozen=True):
    """A stage, and where each of its keys was set."""

    stage: Stage
    source: Source
    settings: Settings

    def source_of(self, key: str) -> Source:
        return self.settings[key].source if key in self.settings else self.source

    @property
    def todos(self) -> dict[str, Source]:
        return dict(self.settings["todo"].value) if "todo" in self.settings else {}


def stages_by_todo(definitions: Iterable[Definition]) -> dict[tuple[str, Source], list[str]]:
    """An item of a template is told once for all its stages."""
    names: dict[tuple[str, Source], list[str]] = {}
    for definition in definitions:
        for item in definition.todos.items():
            names.setdefault(item, []).append(definition.stage.name)
    return names


def read_defaults(config: Document) -> Settings:
    settings = _settings(config.top.table("tests"), TESTS_KEYS, "[tests]")
    _check_globs(settings.get("lists"))
    return settings


def read_stages(config: Document, defaults: Settings, pools: dict[str, Pool]) -> list[Definition]:
    defaults = {key: setting for key, setting in defaults.items() if key != "lists"}
    templates = {
        name: _settings(table, TEMPLATE_KEYS, f"[template.{name}]")
        for name, table in config.top.named_tables("template").items()
    }
    resolved: dict[str, Settings] = {}
    tables = config.top.array("stage") or [Table(config, (), {"name": "tests"})]
    definitions: list[Definition] = []
    shards = 0
    for table in tables:
        own = _settings(table, STAGE_KEYS, "[[stage]]")
        own = merge_settings([*_inherited(own, templates, resolved, ()), own])
        is_build = "dockerfile" in own or ("kind" in own and own["kind"].value == "build")
        unfit = {key for kind in _SENSELESS if kind in own for key in _SENSELESS[kind]}
        unfit.update(_TESTS_ONLY if is_build else ())
        unfit.update(_REUSE_OF_TESTS if is_build or {"command", "artifacts"} <= own.keys() else ())
        unfit.update(["processes"] if own.keys() & _ONE_PROCESS else ())
        unfit.update(["python"] if _axis_replaces_python(own, defaults) else ())
        unfit.update(["args"] if "ctest" in own else ())  # Those of `[tests]` are pytest's.
        fitting = {key: defaults[key] for key in defaults if key not in unfit}
        settings = merge_settings([fitting, own])
        for one in _expand(settings, table.source, pools):
            definitions.append(one)
            shards += one.stage.fixed_shards or 1
            if shards > MAX_SHARDS:
                message = f"the stages have more than {MAX_SHARDS:,} shards in all"
                raise UsageError(message, source=table.source)
    _check_names(definitions)
    named: dict[str, list[Stage]] = {}
    for one in definitions:
        stage, given = one.stage, one.settings["name"].value
        for name in {stage.name, stage.base_name, given, given + suffix_of(stage.matrix)}:
            named.setdefault(name, []).append(stage)
    definitions = [_resolve_needs(one, named) for one in definitions]
    _check_order(definitions)
    return definitions


def _settings(table: Table, keys: dict[str, Any], where: str) -> Settings:
    """`todo` becomes a table of its items' lines, so that no layer replaces another's items."""
    settings = table.settings(dict.fromkeys(keys, Any), where)
    for key, setting in settings.items():
        if key in ("matrix", "todo", "lists") or not awaits_cell(setting, keys[key]):
            value = convert(key, setting.value, keys[key], setting.source)
            settings[key] = structs.replace(setting, value=value)
    if matrix := settings.get("matrix"):
        settings["matrix"] = structs.replace(matrix, value=read_matrix(matrix))
    if todo := settings.get("todo"):
        if not all(text.strip() for text in todo.value):
            raise UsageError("an item of todo is empty", "Say what is left to do.", todo.source)
        lines = dict(zip(todo.value, todo.sources_of(todo.value), strict=True))
        settings["todo"] = structs.replace(todo, value=lines)
    return settings


def _axis_replaces_python(own: Settings, defaults: Settings) -> bool:
    """The interpreter under `[tests]` is there for the stages that have no such axis."""
    matrix, python = own.get("matrix"), defaults.get("python")
    return bool(
        matrix and python and "python" in matrix.value.cells[0] and "{matrix." not in python.value
    )


def _strings(value: str | Strings) -> Strings:
    return (value,) if isinstance(value, str) else value


def _inherited(
    own: Settings, templates: dict[str, Settings], resolved: dict[str, Settings], chain: Strings
) -> Iterator[Settings]:
    if not (extends := own.get("extends")):
        return
    for name in _strings(extends.value):
        if name not in templates:
            fix = suggest(name, templates, f"Add a [template.{name}] table.")
            raise UsageError(f"there is no template {name!r}", fix, extends.source)
        if name in chain:
            message = f"templates extend each other: {' -> '.join((*chain, name))}"
            raise UsageError(message, "Remove one of these.", extends.source)
        if len(chain) == MAX_EXTENDS:
            message = f"templates extend each other more than {MAX_EXTENDS} deep"
            raise UsageError(message, source=extends.source)
        if name not in resolved:
            layers = _inherited(templates[name], templates, resolved, (*chain, name))
            resolved[name] = merge_settings([*layers, templates[name]])
        yield resolved[name]


def _expand(settings: Settings, source: Source, pools: dict[str, Pool]) -> Iterator[Definition]:
    if "name" not in settings:
        raise UsageError("this stage has no name", 'Add name = "...".', source)
    matrix = settings["matrix"].value if "matrix" in settings else Matrix()
    for cell in matrix.cells:
        own = {key: filled(key, one, STAGE_KEYS[key], cell) for key, one in settings.items()}
        if "python" in cell and "python" in own and own["python"] == settings["python"]:
            message = "python names one interpreter, but the matrix has an axis python"
            fix = "Remove it, or put {matrix.python} into it."
            raise UsageError(message, fix, settings["python"].source)
        yield from _on_pools(own, cell, source, pools)
    if "matrix" in settings:
        check_axes_have_effect(settings)


def _on_pools(
    settings: Settings, cell: Cell, source: Source, pools: dict[str, Pool]
) -> Iterator[Definition]:
    _check_keys(settings)
    _check_wrapper_and_verify(settings)
    _check_ctest_args(settings)
    check_reuse_keys(settings)
    if "packages" in settings:
        from testyard.core.config.packages import check_packages  # which is slow to import

        check_packages(settings["packages"])
    values = {key: setting.value for key, setting in settings.items() if key != "extends"}
    values["root"] = posixpath.normpath(values.get("root", "."))
    values["roots"] = {key: posixpath.normpath(to) for key, to in values.get("roots", {}).items()}
    if "ctest" in values:
        values["ctest"] = posixpath.normpath(values["ctest"])
    values["todo"] = tuple(values.get("todo", ()))
    values["matrix"], suffix = cell, suffix_of(cell)
    values["name"] += suffix
    values["shard_names"] = tuple(name + suffix for name in values.get("shard_names", ()))
    chosen = values.pop("pool", "local")
    for pool in _strings(chosen):
        if pool not in pools:
            fix = suggest(pool, pools, f"Add a [pool.{pool}] table {_WHERE_POOLS_ARE}.")
            raise UsageError(f"there is no pool {pool!r}", fix, settings["pool"].source)
        stage = Stage(**values, pool=pool)
        if not isinstance(chosen, str):
            names = tuple(f"{pool}-{name}" for name in stage.shard_names)
            stage = structs.replace(stage, name=f"{pool}-{stage.name}", shard_names=names)
        yield Definition(_sized(stage, pools[pool], settings), source, settings)


def _sized(stage: Stage, pool: Pool, settings: Settings) -> Stage:
    """Fills in the kind, the GPUs and the nodes where the others imply them."""
    if stage.dockerfile and "kind" not in settings:
        stage = structs.replace(stage, kind="build")
    if stage.gpus is None and pool.has_gpus and not stage.lists_files:
        stage = structs.replace(stage, gpus=0 if stage.kind == "build" else stage.nodes)
    may_spread = "nodes" not in settings and executor_of(pool).spans_nodes
    if may_spread and stage.gpus and pool.gpus_per_node:
        stage = structs.replace(stage, nodes=math.ceil(stage.gpus / pool.gpus_per_node))
    for key, total in (("gpus", stage.gpus), ("ranks", stage.ranks)):
        if total and total % stage.nodes:
            message = f"{total} {key} cannot be spread evenly over {stage.nodes} nodes"
            raise UsageError(message, f"{key} counts those of all nodes.", settings[key].source)
    return stage


def _check_keys(settings: Settings) -> None:
    kinds = [key for key in _WHAT_TO_RUN if key in settings]
    if len(kinds) > 1:
        message = f"a stage cannot have both {kinds[0]} and {kinds[1]}"
        raise UsageError(message, "Make it two stages.", settings[kinds[1]].source)
    for key in (*kinds, "pool", "name", "verify"):
        value = settings[key].value if key in settings else "unset"
        if not (value.strip() if isinstance(value, str) else value):
            raise UsageError(f"{key} is empty", "Fill it in or remove it.", settings[key].source)
    _check_globs(settings.get("scripts"))
    _check_globs(settings.get("artifacts"))
    for pattern in settings["artifacts"].value if "artifacts" in settings else ():
        if ".." in pattern.split("/"):
            message = f"the artifact {pattern!r} lies outside the project"
            raise UsageError(message, "Write it below testyard.toml.", settings["artifacts"].source)
    for setting in filter(None, map(settings.get, (*PATH_RULES, "inert", "made_from"))):
        for at, pattern in enumerate(setting.value):
            if fix := flaw_of(setting.value, at):
                source = list(setting.sources_of(setting.value))[at]
                raise UsageError(f"{pattern!r} cannot match as it is meant to", fix, source)
    for key, needed in _COMPANIONS.items():
        if key in settings and needed not in settings:
            fix = f"Add {needed}, or remove {key}."
            raise UsageError(f"{key} has no effect without {needed}", fix, settings[key].source)
    if (processes := settings.get("processes")) and processes.value != 1:
        for key in (key for key in _ONE_PROCESS if key in settings and settings[key].value):
            message = f"a stage with {key} runs one pytest process at a time"
            raise UsageError(message, "Remove processes, or use more shards.", processes.source)
    names, shards = settings.get("shard_names"), settings.get("shards")
    if names and shards and len(names.value) != shards.value:
        message = f"{len(names.value)} shard_names for {shards.value} shards"
        raise UsageError(message, "Remove shards: the names give the count.", names.source)
    for name in settings["env"].value if "env" in settings else ():
        if not name or "=" in name:
            raise UsageError(f"{name!r} cannot name a variable", source=settings["env"].source)
    for name in settings["secrets"].value if "secrets" in settings else ():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            fix = "Give the variable's name, not its value."
            raise UsageError("secrets holds what is no name", fix, settings["secrets"].source)


def _check_wrapper_and_verify(settings: Settings) -> None:
    for kind in (kind for kind in _SENSELESS if kind in settings):
        for key in (key for key in _SENSELESS[kind] if key in settings):
            message = f"a stage cannot have both {kind} and {key}"
            raise UsageError(message, _SENSELESS[kind][key], settings[key].source)
    wrapper, ranks = settings.get("wrapper"), settings.get("pytest_ranks")
    if wrapper and wrapper.value and not re.fullmatch(r"\S+|\S*/.*\S", wrapper.value[0]):
        fix = 'Give each word on its own, as in wrapper = ["nsys", "profile"].'
        raise UsageError(f"{wrapper.value[0]!r} cannot name a program", fix, wrapper.source)
    if ranks and ranks.value == "first" and not (wrapper and wrapper.value):
        fix = "Add the wrapper that runs on the other ranks, or remove pytest_ranks."
        raise UsageError("pytest_ranks has no effect without wrapper", fix, ranks.source)
    if "verify" in settings and (restart := settings.get("restart_after_leak")) and restart.value:
        message = "a stage cannot have both verify and restart_after_leak"
        fix = "Remove one of them: a restart may lose output that verify has to judge."
        raise UsageError(message, fix, restart.source)


def _check_ctest_args(settings: Settings) -> None:
    args = settings.get("args") if "ctest" in settings else None
    if args and (others := ctest.Options.of(args.value).others):
        message = f"a stage with ctest cannot have {others[0]!r} in args, or it lacks its value"
        raise UsageError(message, f"{ctest.FIX} See also shards and retries.", args.source)


def _check_globs(setting: Setting | None) -> None:
    if setting and (wrong := [one for one in setting.value if not is_usable_glob(one)]):
        fix = 'Write it relative to testyard.toml, with ** as a whole folder name: "ci/**/*.yml".'
        raise UsageError(f"{wrong[0]!r} is not a usable pattern", fix, setting.source)


def _check_names(definitions: list[Definition]) -> None:
    stages: dict[str, Definition] = {}
    shards: dict[str, Definition] = {}
    for one in definitions:
        stage = one.stage
        own_shards = stage.names_of_shards(stage.fixed_shards or 1)
        for name in (stage.name, *own_shards):
            if not re.fullmatch(r"[^\s,*\\]([^\x00-\x1f,*\\]{0,198}[^\s,*\\])?", name):
                fix = "Use at most 200 characters, without , * or \\, which selectors need."
                raise UsageError(f"{name!r} cannot name a stage", fix, one.source_of("name"))
        for name, taken in ((stage.name, stages), *((shard, shards) for shard in own_shards)):
            if name in taken:
                message = f"the name {name!r} is already used at {taken[name].source}"
                raise UsageError(message, "Rename one of them.", one.source_of("name"))
            taken[name] = one
    for one in definitions:
        if one.stage.matrix and (name := one.stage.base_name) in stages:
            message = f"the name {name!r} is already used at {stages[name].source}"
            raise UsageError(message, "Rename one of them.", one.source_of("name"))


def _resolve_needs(one: Definition, named: dict[str, list[Stage]]) -> Definition:
    needs: list[str] = []
    for need in one.stage.needs:
        if not (found := named.get(need)):
            fix = suggest(need, named)
            raise UsageError(f"there is no stage {need!r} to need", fix, one.source_of("needs"))
        needs += [stage.name for stage in _nearest(one.stage, found)]
    stage = structs.replace(one.stage, needs=tuple(needs))
    builders = [other for other in named.get(stage.image or "", ()) if other.dockerfile]
    if builders and not stage.dockerfile:
        needed = [other.name for other in builders if other.name in needs]
        if len(needed) != 1:
            message = f"the image {stage.image!r} is that of a stage that this one does not need"
            raise UsageError(message, f'Add needs = ["{stage.image}"].', one.source_of("image"))
        stage = structs.replace(stage, image=needed[0])
    return structs.replace(one, stage=stage)


def _nearest(stage: Stage, found: list[Stage]) -> list[Stage]:
    """Those with the stage's values, or else all. Of a list of pools, its own, or else all."""
    own = stage.matrix
    alike = [one for one in found if all(own.get(k, to) == to for k, to in one.matrix.items())]
    on_pool = {suffix_of(one.matrix) for one in found if one.pool == stage.pool}
    return [
        one
        for one in alike or found
        if one.pool == stage.pool or suffix_of(one.matrix) not in on_pool
    ]


def stages_before(stage: Stage, others: list[Stage]) -> Strings:
    """The stages that `after` names."""
    return tuple(
        other.name
        for other in (others if stage.after else ())
        if other.name != stage.name
        for names in [
            [other.name, other.base_name, *other.names_of_shards(other.fixed_shards or 1)]
        ]
        if any(matches_name(pattern, name) for pattern in stage.after for name in names)
    )


def _check_order(definitions: list[Definition]) -> None:
    stages = [one.stage for one in definitions]
    graph = {stage.name: (*stage.needs, *stages_before(stage, stages)) for stage in stages}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        first = next(one for one in definitions if one.stage.name == cycle[0])
        key = "needs" if cycle[1] in first.stage.needs else "after"
        message = f"stages wait for each other in a cycle: {' -> '.join(cycle)}"
        fix = f"Remove one of these links, such as {cycle[1]!r} from the {key} of {cycle[0]!r}."
        raise UsageError(message, fix, first.source_of(key)) from None
