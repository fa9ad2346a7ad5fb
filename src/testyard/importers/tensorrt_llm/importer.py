"""Puts the config of a TensorRT-LLM tree together: its pools, stages and remaining tasks."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, structs

from testyard.core.config.files import expand, read_text, shown
from testyard.core.config.lists import TestList, read_lists, unmet
from testyard.core.config.pools import facts_of
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.gpus import find_gpu
from testyard.core.model.units import count
from testyard.importers.config import (
    NO_COMMAND_YET,
    SITE_NOTE,
    ImportedConfig,
    TomlTable,
    Values,
    load,
    not_imported,
    some_of,
)
from testyard.importers.tensorrt_llm.stages import Row, StageRows, group_rows, read_maps, read_table
from testyard.importers.tensorrt_llm.templates import ROOT, PathRules, Templates, read_path_rules

_NO_GPU = "CPU"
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
_COMMAND_TODO = "Jenkins runs a script of its own here, and no test list. Put it in command."
_COMPUTED_TODO = "defines stages in a way that was not imported. Add them to this file."
_RERUN_POLICY = "jenkins/config/rerun_policy.yml"


class _Card(Struct, frozen=True):
    listed_as: str  # what the lists' wildcards are written for
    model: str | None = None  # in the GPU table
    capability: str | None = None
    memory: str | None = None


# The types that the GPU table lacks, or knows by a name that the lists do not use.
_CARDS = {
    "A100": _Card("A100", capability="8.0"),  # made with 40 and with 80 GB
    "A100X": _Card("A100X", capability="8.0", memory="80GiB"),
    "B200_PCIe": _Card("B100", model="B200"),
    "GB10": _Card("GB10", capability="12.1"),  # shares the host's memory
    "RTX5080": _Card("GeForce RTX 5080", capability="12.0", memory="16303MiB"),
    "RTXPro6000D": _Card("RTX 6000D", capability="12.0"),
}


class _Pools:
    """One pool for each GPU type that begins a stage's name."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(rows, key=lambda row: row.gpu_type):
            self._rows.setdefault((row.gpu_type, row.cpu), []).append(row)

    def name_of(self, row: Row) -> str:
        is_ambiguous = sum(gpu_type == row.gpu_type for gpu_type, _ in self._rows) > 1
        return f"{row.gpu_type}-{row.cpu}" if is_ambiguous else row.gpu_type

    @property
    def unknown(self) -> list[str]:
        """The pools whose compute capability the user must give."""
        firsts = (rows[0] for rows in self._rows.values())
        return [self.name_of(r) for r in firsts if r.gpu_type != _NO_GPU and not _card(r.gpu_type)]

    def tables(self) -> Iterator[TomlTable]:
        for (gpu_type, cpu), rows in self._rows.items():
            name = self.name_of(rows[0])
            platforms = sorted({row.platform for row in rows} - {""})
            comment = f"Jenkins: {', '.join(platforms)}." if platforms else ""
            if name in self.unknown:
                comment += " TODO: give gpu_memory and compute_capability."
            values: Values = {"facts": {"cpu": cpu}}
            if gpu_type != _NO_GPU:
                values = _gpu_keys(gpu_type, cpu, max(row.gpus // row.nodes for row in rows))
            yield TomlTable(("pool", name), values, comment.strip())


def _card(gpu_type: str) -> _Card | None:
    name = gpu_type.removeprefix("DGX_")
    model = find_gpu(name)
    return _CARDS.get(name) or (_Card("", model.name) if model else None)


def _gpu_keys(gpu_type: str, cpu: str, gpus_per_node: int) -> Values:
    card = _card(gpu_type) or _Card(gpu_type)
    return {
        "gpu": card.model,
        "gpu_memory": card.memory,
        "compute_capability": card.capability,
        "gpus_per_node": gpus_per_node or None,
        "facts": {"cpu": cpu} | ({"gpu": card.listed_as} if card.listed_as else {}),
    }


def import_tensorrt_llm(root: Path, table: Path | None) -> ImportedConfig:
    groups, computed, faults = (_from_table(root, table), [], []) if table else _from_maps(root)
    listed = [group for group in groups if group.first.list]
    if not listed:
        fix = "Give the test stages a list, such as l0_a10."
        raise UsageError("no stage has a test list", fix, groups[0].first.source)
    rules = read_path_rules(_text_if_any(root, _PATH_RULES), _PATH_RULES)
    pools = _Pools([row for group in groups for row in group.rows])
    templates = Templates(listed, rules, _text_if_any(root, f"{ROOT}/conftest.py"))
    stages = [_stage(group, pools, templates) for group in listed]
    commands = [_command_stage(group, pools) for group in groups if not group.first.list]
    commands += [not_imported([f"{one} {_COMPUTED_TODO}" for one in computed])] if computed else []
    heading = (
        f"Imported from {table.name if table else _STAGE_MAPS}. {SITE_NOTE} A pool's gpus_per_node "
        "is the most that one of its stages takes."
    )
    tables = [_defaults(root, rules), *pools.tables(), *templates.tables, *commands, *stages]
    imported = load(heading, tables)
    notes = (*imported.notes, *faults, *_notes(root, pools), *_list_notes(root, imported))
    return structs.replace(imported, notes=(*notes, _NOT_CARRIED, SITE_NOTE))


def _text_if_any(root: Path, name: str) -> str:
    return read_text(root / name, name) if (root / name).exists() else ""


def _from_table(root: Path, table: Path) -> list[StageRows]:
    name = shown(table.absolute(), root)
    groups, faults = group_rows(read_table(read_text(table, name), name))
    if faults:
        raise faults[0]
    return groups


def _from_maps(root: Path) -> tuple[list[StageRows], list[Source], list[str]]:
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


def _defaults(root: Path, rules: PathRules) -> TomlTable:
    has_waivers = (root / _WAIVERS).exists()
    values: Values = {
        "root": ROOT,
        "roots": {"unittest/": "tests"},
        "lists": _LISTS,
        "waivers": _WAIVERS if has_waivers else None,
        "durations": f"{ROOT}/.test_durations",
        "timeout": "60m",
        "retries": 2,
        "retry_under": "10m",
        "shards": 1,
        "terms": {"auto_trigger": "others", "orchestrator": "mpi"},
        "skip_when_only": rules.dropping(),
        "todo": list(_todos_of_every_stage(root, rules)) or None,
    }
    comment = "" if has_waivers else f'TODO: set waivers = "{_WAIVERS}" once it exists.'
    return TomlTable(("tests",), values, comment)


def _stage(group: StageRows, pools: _Pools, templates: Templates) -> TomlTable:
    row, extends = group.first, templates.of(group.first)
    gpus = 0 if row.gpu_type == _NO_GPU else row.gpus
    counts = {"gpus": gpus, "nodes": row.nodes, "shards": len(group.rows)}
    values: Values = {
        "name": group.name,
        "extends": extends[0] if len(extends) == 1 else extends or None,
        "pool": pools.name_of(row),
        "list": row.list,
        **{key: number for key, number in counts.items() if number != 1},
        "shard_names": None if group.is_numbered else group.shard_names,
    }
    return TomlTable(("stage",), values)


def _command_stage(group: StageRows, pools: _Pools) -> TomlTable:
    values: Values = {
        "name": group.name,
        "kind": "sanity",
        "pool": pools.name_of(group.first),
        "command": NO_COMMAND_YET,
        "skip_when_only": [],
        "todo": [_COMMAND_TODO],
    }
    return TomlTable(("stage",), values)


def _notes(root: Path, pools: _Pools) -> Iterator[str]:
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


def _todos_of_every_stage(root: Path, rules: PathRules) -> Iterator[str]:
    if (root / "tensorrt_llm").is_dir():
        yield (
            "Jenkins builds this tree and installs its wheel, or the tests would import whichever "
            'tensorrt_llm is there. Add a build stage to needs, with install = "wheel".'
        )
        yield (
            "Some tests skip themselves without Jenkins's models and credentials. Set "
            "LLM_MODELS_ROOT in env, and name those that you use, such as HF_TOKEN, in secrets."
        )
    if rules.assumed and (root / _PATH_RULES).exists():
        yield (
            f"{_PATH_RULES} does not give {', '.join(rules.assumed)} as plain values. Compare "
            "when_changed and skip_when_only with its path rules."
        )
    if (root / _RERUN_POLICY).exists():
        yield f"Set retries and retry_under for the stages that {_RERUN_POLICY} reruns less."


def _list_notes(root: Path, imported: ImportedConfig) -> Iterator[str]:
    """Holds the stages against the tree's lists, so that an empty stage surprises no one."""
    lists: dict[str, TestList] = {}
    faults: list[UsageError] = []
    for path in expand(root, _LISTS):
        try:
            lists |= {one.name: one for one in read_lists(path, shown(path, root))}
        except UsageError as error:
            faults.append(error)
    faults += (error for one in lists.values() for error in one.errors)
    if faults:
        first = f"{faults[0].source}: {faults[0].message}"
        yield f"The lists have {count(len(faults), 'fault')}, such as {first}."
    named = {stage.list for stage in imported.stages if stage.list}
    if missing := sorted(named - lists.keys()):
        yield (
            f"The tree lacks {count(len(missing), 'list')}, whose stages cannot be planned: "
            f"{some_of(missing, 3)}."
        )
    empty = [
        stage.name
        for stage in imported.stages
        if stage.list in lists
        for facts in [facts_of(stage, imported.pools[stage.pool])]
        if all(unmet(block.constraints, facts) for block in lists[stage.list].blocks)
    ]
    if empty:
        yield (
            f"No block of the list matches {count(len(empty), 'stage')}: {some_of(empty)}. "
            "See why with: testyard which --stage NAME"
        )
    if unused := sorted(lists.keys() - named):
        yield f'No stage runs {some_of(unused)}. To run one, add a stage with list = "NAME".'
