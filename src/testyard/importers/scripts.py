"""Makes stages of a folder of shell scripts, laid out as Megatron-Bridge's are or flat."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from msgspec import Struct, structs

from testyard.core.config.files import expand
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.gpus import find_gpu
from testyard.core.model.units import count
from testyard.importers.result import SITE_NOTE, Imported, load, not_imported, some_of
from testyard.importers.script_files import ScriptFile, hardware_of, read_script_file, tier_of
from testyard.importers.strays import strays
from testyard.importers.writer import Section, Value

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


class _Batch(Struct, frozen=True):
    """The scripts of one tier in one folder."""

    name: str
    folder: PurePosixPath
    tier: str
    scripts: list[ScriptFile]

    @property
    def hardware(self) -> str:
        return hardware_of(self.folder)

    @property
    def templates(self) -> list[str]:
        tier = [self.tier] if self.tier not in ("", _FIRST_TIER) else []
        return tier + [_FLAKY] * (_FLAKY in self.folder.parts)


def import_scripts(root: Path, folder: Path) -> Imported:
    top = _inside(root, folder)
    paths = _find(root, top)
    # Among scripts with a tier, those without are helpers.
    tests = [path for path in paths if tier_of(path)] or paths
    scripts = [read_script_file(root, path) for path in tests]
    batches = _batches(top, scripts)
    uses_gpus = any(one.declared or one.named or hardware_of(one.path.parent) for one in scripts)
    colliding = sum(script.picks_devices for script in scripts)
    collision = f"CUDA_VISIBLE_DEVICES is set by {count(colliding, 'script')}. {_COLLISION}"
    defaults: dict[str, Value] = {"timeout": "30m", "budget": "1h"}
    sections = [
        Section(("tests",), defaults, collision if colliding else ""),
        *_pools(batches),
        *_templates(batches),
        *(stage for batch in batches for stage in _stages(batch, uses_gpus)),
        *([not_imported(todos)] if (todos := list(strays(root, top))) else []),
    ]
    heading = (
        f"Imported from {top}. A script's CI_TIMEOUT header overrides the timeout. New scripts "
        "join by their names; a new folder or tier needs a stage."
    )
    has_pools = any(batch.hardware for batch in batches)
    imported = load(f"{heading} {SITE_NOTE}" if has_pools else heading, sections)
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
        alike.setdefault((script.path.parent, tier_of(script.path)), []).append(script)
    batches: dict[str, _Batch] = {}
    for (folder, tier), members in alike.items():
        hardware = hardware_of(folder)
        below = folder.relative_to(top).parts
        own = [part for part in below if part not in (hardware, "active", _FLAKY)]
        words = [*filter(None, (hardware, *own, tier))] or ["scripts"]
        name = re.sub(r"[^\w.+-]+", "_", "-".join(words + [_FLAKY] * (_FLAKY in folder.parts)))
        while name in batches:
            name += "_"
        batches[name] = _Batch(name, folder, tier, members)
    return list(batches.values())


def _pools(batches: list[_Batch]) -> Iterator[Section]:
    for name in sorted({batch.hardware for batch in batches} - {""}):
        most = max(one.gpus for batch in batches if batch.hardware == name for one in batch.scripts)
        size: dict[str, Value] = {"gpus_per_node": max(most, 1)}
        if model := find_gpu(name):
            yield Section(("pool", name), {"gpu": model.name, **size})
        else:
            yield Section(("pool", name), size, "TODO: give gpu, or else gpu_memory.")


def _templates(batches: list[_Batch]) -> Iterator[Section]:
    for name in sorted({name for batch in batches for name in batch.templates}):
        if name == _FLAKY:
            yield Section(("template", name), {"allow_failure": True}, _FLAKY_NOTE)
        else:
            yield Section(
                ("template", name), {"tier": name}, f"Add it to a run with --tier {name}."
            )


def _stages(batch: _Batch, uses_gpus: bool) -> Iterator[Section]:
    """A few greedy scripts get stages of their own, so that the rest hold no idle GPUs."""
    # Only its GPU_COUNT header keeps a script out of a stage that is too small for it.
    bound = [one.gpus for one in batch.scripts if one.gpus != one.declared]
    usual = max(bound, default=min(one.gpus for one in batch.scripts))
    files = f"{batch.tier}_*.sh" if batch.tier else "*.sh"
    pattern = str(PurePosixPath(glob.escape(str(batch.folder)), files))
    yield Section(("stage",), _keys(batch, batch.name, usual if uses_gpus else None, [pattern]))
    for gpus in sorted({one.gpus for one in batch.scripts if one.gpus > usual}):
        paths = [glob.escape(str(one.path)) for one in batch.scripts if one.gpus == gpus]
        comment = f"List here each script of {batch.name} that has GPU_COUNT={gpus}."
        yield Section(("stage",), _keys(batch, f"{batch.name}-{gpus}_GPUs", gpus, paths), comment)


def _keys(batch: _Batch, name: str, gpus: int | None, scripts: list[str]) -> dict[str, Value]:
    keys: dict[str, Value | None] = {
        "name": name,
        "extends": batch.templates or None,
        "pool": batch.hardware or None,
        "gpus": gpus,
        "scripts": scripts,
    }
    return {key: value for key, value in keys.items() if value is not None}
