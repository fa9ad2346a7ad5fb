"""Makes stages of a folder of shell scripts, laid out as Megatron-Bridge's are or flat."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from msgspec import Struct, structs

from testyard.core.config.entries import read_script
from testyard.core.config.files import expand, read_text
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.gpus import find_gpu
from testyard.core.model.units import count
from testyard.importers.config import (
    SITE_NOTE,
    ImportedConfig,
    TomlTable,
    Values,
    load,
    not_imported,
    some_of,
)

_GPU_LIKE = re.compile(r"(a|b|h|l|v|gb|gh|mi|rtx)\d{2,4}[a-z]?", re.IGNORECASE)
# With a fallback, as in "${CUDA_VISIBLE_DEVICES:-0,1}", a script takes the GPUs that it is given.
_DEVICES = re.compile(
    r"""^[^#\n]*?\bCUDA_VISIBLE_DEVICES=["']?(?P<fallback>\$\{CUDA_VISIBLE_DEVICES:?[-=]["']?)?"""
    r"(?P<numbers>[0-9]{1,3}(?:, ?[0-9]{1,3})*)",
    re.MULTILINE,
)
_FIRST_TIER = "L0"
_FLAKY = "flaky"
_COLLISION = (
    "Two such scripts on one host collide on the same GPUs: give each job a host or a container of "
    "its own, or run without -j."
)
_FLAKY_NOTE = (
    "Scripts in flaky/ run with their tier and cannot fail the run. To run them only on request, "
    'as Megatron-Bridge does, add tier = "flaky" to [template.flaky].'
)
_NOT_CARRIED = (
    "Not carried over, since workflows are not read: the events that start each tier, the image, "
    "mounts, variables, secrets, and tests that are not in this folder."
)
_PROGRAMS = (".py", ".bash", "")


class ScriptFile(Struct, frozen=True):
    path: PurePosixPath  # in the project
    declared: int | None  # by GPU_COUNT
    named: int | None  # the GPUs that it takes for its CUDA_VISIBLE_DEVICES to be valid
    picks_devices: bool

    @property
    def gpus(self) -> int:
        return max((one for one in (self.declared, self.named) if one is not None), default=1)


def _read_script_file(root: Path, path: PurePosixPath) -> ScriptFile:
    settings = list(_DEVICES.finditer(read_text(root / path, str(path))))
    numbers = [int(number) for one in settings for number in one["numbers"].split(",")]
    return ScriptFile(
        path=path,
        declared=read_script(root / path, str(path)).gpus,
        named=max(numbers) + 1 if numbers else None,
        picks_devices=any(not one["fallback"] for one in settings),
    )


def _tier_of(path: PurePosixPath) -> str:
    found = re.match(r"(L[0-9]+)_", path.name)
    return found[1] if found else ""


def _hardware_of(folder: PurePosixPath) -> str:
    """The innermost folder that is named after a GPU."""
    names = reversed(folder.parts)
    return next((name for name in names if find_gpu(name) or _GPU_LIKE.fullmatch(name)), "")


class _Batch(Struct, frozen=True):
    """The scripts of one tier in one folder."""

    name: str
    folder: PurePosixPath
    tier: str
    scripts: list[ScriptFile]

    @property
    def hardware(self) -> str:
        return _hardware_of(self.folder)

    @property
    def templates(self) -> list[str]:
        tier = [self.tier] if self.tier not in ("", _FIRST_TIER) else []
        return tier + [_FLAKY] * (_FLAKY in self.folder.parts)


def import_scripts(root: Path, folder: Path) -> ImportedConfig:
    top = _inside(root, folder)
    paths = _find(root, top)
    # Among scripts with a tier, those without are helpers.
    tests = [path for path in paths if _tier_of(path)] or paths
    scripts = [_read_script_file(root, path) for path in tests]
    batches = _batches(top, scripts)
    uses_gpus = any(one.declared or one.named or _hardware_of(one.path.parent) for one in scripts)
    colliding = sum(script.picks_devices for script in scripts)
    collision = f"CUDA_VISIBLE_DEVICES is set by {count(colliding, 'script')}. {_COLLISION}"
    tables = [
        TomlTable(("tests",), {"timeout": "30m", "budget": "1h"}, collision if colliding else ""),
        *_pools(batches),
        *_templates(batches),
        *(stage for batch in batches for stage in _stages(batch, uses_gpus)),
        *([not_imported(todos)] if (todos := list(_missed_tests(root, top))) else []),
    ]
    heading = (
        f"Imported from {top}. A script's CI_TIMEOUT header overrides the timeout. New scripts "
        "join by their names; a new folder or tier needs a stage."
    )
    has_pools = any(batch.hardware for batch in batches)
    imported = load(f"{heading} {SITE_NOTE}" if has_pools else heading, tables)
    helpers = [str(path) for path in paths if path not in tests]
    notes = {
        **dict.fromkeys(imported.notes, True),
        collision: colliding,
        f"Left out, as their names have no tier such as L0_: {some_of(helpers)}.": helpers,
        _FLAKY_NOTE: any(_FLAKY in batch.templates for batch in batches),
        _NOT_CARRIED: True,
        SITE_NOTE: has_pools,
    }
    return structs.replace(imported, notes=tuple(note for note in notes if notes[note]))


def _inside(root: Path, folder: Path) -> PurePosixPath:
    if not folder.resolve().is_relative_to(root):
        fix = "Run this in the repository that holds the scripts."
        raise UsageError(f"it lies outside the project, {root}", fix, Source(str(folder)))
    return PurePosixPath(folder.resolve().relative_to(root))


def _find(root: Path, top: PurePosixPath) -> list[PurePosixPath]:
    found = (path.relative_to(root / top) for path in expand(root / top, ("**/*.sh",)))
    paths = [top / path for path in found if not any(p.startswith(".") for p in path.parent.parts)]
    if not paths:
        fix = "Name the folder that holds the test scripts."
        raise UsageError("there is no *.sh file in it or below it", fix, Source(str(top)))
    return paths


def _batches(top: PurePosixPath, scripts: list[ScriptFile]) -> list[_Batch]:
    alike: dict[tuple[PurePosixPath, str], list[ScriptFile]] = {}
    for script in scripts:
        alike.setdefault((script.path.parent, _tier_of(script.path)), []).append(script)
    batches: dict[str, _Batch] = {}
    for (folder, tier), members in alike.items():
        hardware = _hardware_of(folder)
        below = folder.relative_to(top).parts
        own = [part for part in below if part not in (hardware, "active", _FLAKY)]
        words = [*filter(None, (hardware, *own, tier))] or ["scripts"]
        name = re.sub(r"[^\w.+-]+", "_", "-".join(words + [_FLAKY] * (_FLAKY in folder.parts)))
        while name in batches:
            name += "_"
        batches[name] = _Batch(name, folder, tier, members)
    return list(batches.values())


def _pools(batches: list[_Batch]) -> Iterator[TomlTable]:
    for name in sorted({batch.hardware for batch in batches} - {""}):
        most = max(one.gpus for batch in batches if batch.hardware == name for one in batch.scripts)
        model = find_gpu(name)
        values: Values = {"gpu": model.name if model else None, "gpus_per_node": max(most, 1)}
        comment = "" if model else "TODO: give gpu, or else gpu_memory."
        yield TomlTable(("pool", name), values, comment)


def _templates(batches: list[_Batch]) -> Iterator[TomlTable]:
    for name in sorted({name for batch in batches for name in batch.templates}):
        if name == _FLAKY:
            yield TomlTable(("template", name), {"allow_failure": True}, _FLAKY_NOTE)
        else:
            comment = f"Add it to a run with --tier {name}."
            yield TomlTable(("template", name), {"tier": name}, comment)


def _stages(batch: _Batch, uses_gpus: bool) -> Iterator[TomlTable]:
    """A few greedy scripts get stages of their own, so that the rest hold no idle GPUs."""
    # Only its GPU_COUNT header keeps a script out of a stage that is too small for it.
    bound = [one.gpus for one in batch.scripts if one.gpus != one.declared]
    usual = max(bound, default=min(one.gpus for one in batch.scripts))
    files = f"{batch.tier}_*.sh" if batch.tier else "*.sh"
    pattern = str(PurePosixPath(glob.escape(str(batch.folder)), files))
    yield _stage(batch, batch.name, usual if uses_gpus else None, [pattern])
    for gpus in sorted({one.gpus for one in batch.scripts if one.gpus > usual}):
        paths = [glob.escape(str(one.path)) for one in batch.scripts if one.gpus == gpus]
        comment = f"List here each script of {batch.name} that has GPU_COUNT={gpus}."
        yield _stage(batch, f"{batch.name}-{gpus}_GPUs", gpus, paths, comment)


def _stage(
    batch: _Batch, name: str, gpus: int | None, scripts: list[str], comment: str = ""
) -> TomlTable:
    extends, pool = batch.templates or None, batch.hardware or None
    values: Values = {
        "name": name,
        "extends": extends,
        "pool": pool,
        "gpus": gpus,
        "scripts": scripts,
    }
    return TomlTable(("stage",), values, comment)


def _missed_tests(root: Path, top: PurePosixPath) -> Iterator[str]:
    """A todo for each file that may be a test, though no stage's pattern would run it."""
    for folder, folders, files in os.walk(root / top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(folder, name) for name in (*folders, *sorted(files))):
            if todo := _todo_of(path):
                yield f"{path.relative_to(root)} {todo}"


def _todo_of(path: Path) -> str:
    if path.is_dir():
        if path.is_symlink() and any(path.rglob("*.sh")):
            return "is a link to a folder of scripts, which was not followed. Give them a stage."
    elif not path.exists():
        if path.suffix in (".sh", "") or _tier_of(PurePosixPath(path)):
            return "is a link that leads nowhere. Mend it and import again, or remove it."
    elif _tier_of(PurePosixPath(path)) and _is_other_program(path):
        return "is named like a test, but is no *.sh file. If it is one, give it a stage."
    return ""


def _is_other_program(path: Path) -> bool:
    return path.suffix != ".sh" and (path.suffix in _PROGRAMS or os.access(path, os.X_OK))
