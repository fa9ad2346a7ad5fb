"""Puts the config of a TensorRT-LLM tree together."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from testyard.core.config.files import read_text, shown
from testyard.core.model.errors import Source, UsageError
from testyard.importers.result import (
    NO_COMMAND_YET,
    SITE_NOTE,
    Imported,
    load,
    not_imported,
    some_of,
)
from testyard.importers.tensorrt_llm import todos
from testyard.importers.tensorrt_llm.coverage import list_notes
from testyard.importers.tensorrt_llm.hardware import NO_GPU, Pools
from testyard.importers.tensorrt_llm.path_rules import PathRules, read_path_rules
from testyard.importers.tensorrt_llm.rows import Group, group_rows
from testyard.importers.tensorrt_llm.stage_maps import read_maps
from testyard.importers.tensorrt_llm.stage_table import read_table
from testyard.importers.tensorrt_llm.templates import DEFAULT_TERMS, ROOT, Templates
from testyard.importers.writer import Section, Value

_STAGE_MAPS = "jenkins/L0_Test.groovy"
_PATH_RULES = "jenkins/L0_MergeRequest.groovy"
_LISTS = (
    "tests/integration/test_lists/test-db/*.yml",
    "tests/integration/test_lists/qa/**/*.txt",
)
_WAIVERS = "tests/integration/test_lists/waives.txt"
_NOT_CARRIED = (
    "Not carried over: builds, images and wheel installation, mounts, credentials, approval "
    "labels and change-based test selection."
)


def import_tensorrt_llm(root: Path, table: Path | None) -> Imported:
    groups, computed, faults = (_from_table(root, table), [], []) if table else _from_maps(root)
    listed = [group for group in groups if group.first.list]
    if not listed:
        fix = "Give the test stages a list, such as l0_a10."
        raise UsageError("no stage has a test list", fix, groups[0].first.source)
    rules = read_path_rules(_text_if_any(root, _PATH_RULES), _PATH_RULES)
    pools = Pools([row for group in groups for row in group.rows])
    templates = Templates(listed, rules, _text_if_any(root, f"{ROOT}/conftest.py"))
    stages = [_stage(group, pools, templates) for group in listed]
    commands = [_command_stage(group, pools) for group in groups if not group.first.list]
    commands += [not_imported([*map(todos.computed, computed)])] if computed else []
    heading = (
        f"Imported from {table.name if table else _STAGE_MAPS}. {SITE_NOTE} A pool's gpus_per_node "
        "is the most that one of its stages takes."
    )
    sections = [_defaults(root, rules), *pools.sections(), *templates.sections, *commands, *stages]
    imported = load(heading, sections)
    notes = (*imported.notes, *faults, *_notes(root, pools), *list_notes(root, _LISTS, imported))
    return structs.replace(imported, notes=(*notes, _NOT_CARRIED, SITE_NOTE))


def _text_if_any(root: Path, name: str) -> str:
    return read_text(root / name, name) if (root / name).exists() else ""


def _from_table(root: Path, table: Path) -> list[Group]:
    name = shown(table.absolute(), root)
    groups, faults = group_rows(read_table(read_text(table, name), name))
    if faults:
        raise faults[0]
    return groups


def _from_maps(root: Path) -> tuple[list[Group], list[Source], list[str]]:
    """Jenkins runs this file with its faults, so they are told and do not stop the import."""
    if not (root / _STAGE_MAPS).exists():
        fix = "Run this in a TensorRT-LLM checkout, or give the stages with --stages FILE.csv."
        raise UsageError(f"there is no such file in {root}", fix, Source(_STAGE_MAPS))
    rows, computed = read_maps(read_text(root / _STAGE_MAPS, _STAGE_MAPS), _STAGE_MAPS)
    groups, faults = group_rows(rows)
    notes = [
        f"{fault.source}: {fault.message}. Check that stage: it runs all that its list gives it."
        for fault in faults
    ]
    return groups, computed, notes


def _defaults(root: Path, rules: PathRules) -> Section:
    values: dict[str, Value] = {
        "root": ROOT,
        "roots": {"unittest/": "tests"},
        "lists": _LISTS,
        "waivers": _WAIVERS,
        "durations": f"{ROOT}/.test_durations",
        "timeout": "60m",
        "retries": 2,
        "retry_under": "10m",
        "shards": 1,
        "terms": DEFAULT_TERMS,
        "skip_when_only": rules.dropping(),
    }
    if todo := list(todos.of_every_stage(root, rules, _PATH_RULES)):
        values["todo"] = todo
    if (root / _WAIVERS).exists():
        return Section(("tests",), values)
    del values["waivers"]
    return Section(("tests",), values, f'TODO: set waivers = "{_WAIVERS}" once it exists.')


def _stage(group: Group, pools: Pools, templates: Templates) -> Section:
    row = group.first
    values: dict[str, Value] = {"name": group.name}
    if extends := templates.of(row):
        values["extends"] = extends if len(extends) > 1 else extends[0]
    values |= {"pool": pools.name_of(row), "list": row.list}
    gpus = 0 if row.gpu_type == NO_GPU else row.gpus
    counts = {"gpus": gpus, "nodes": row.nodes, "shards": len(group.rows)}
    values |= {key: number for key, number in counts.items() if number != 1}
    if not group.is_numbered:
        values["shard_names"] = group.shard_names
    return Section(("stage",), values)


def _command_stage(group: Group, pools: Pools) -> Section:
    values: dict[str, Value] = {
        "name": group.name,
        "kind": "sanity",
        "pool": pools.name_of(group.first),
        "command": NO_COMMAND_YET,
        "skip_when_only": [],
        "todo": [todos.COMMAND],
    }
    return Section(("stage",), values)


def _notes(root: Path, pools: Pools) -> Iterator[str]:
    if pools.unknown:
        yield (
            f"The GPU table lacks {some_of(pools.unknown)}. Without compute_capability, "
            "full:smNN/ waivers do not apply there."
        )
    if not (root / _PATH_RULES).exists():
        yield (
            f"There is no {_PATH_RULES}, so when_changed and skip_when_only hold only the main "
            "paths. Check them."
        )
    if not (root / _WAIVERS).exists():
        yield f"There is no {_WAIVERS}, so nothing is waived."
