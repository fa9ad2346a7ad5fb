"""The folder in which `run-shard` leaves a shard's results, for `merge` and for later stages.

It is the attempt's own folder, so that a job which is killed still leaves its events.
"""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from testyard.core.engine.events import ShardEvents
from testyard.core.executors.base import File
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Remark
from testyard.core.model.run import folder_name
from testyard.worker.folder import AttemptFolder, write_whole
from testyard.worker.job import ESTIMATES_FILE, LIST_FILE, Input

LABEL = "testyard-shard.json"
# Anything else stays, since tests may write into the attempt's folder too.
_OF_THE_WORKER = (
    *("worker.zip", "job.json", "claim", "claim.*", "task-[0-9]*", "inputs"),
    *("cancel", "failures", "quit", "attach.sh", LIST_FILE, ESTIMATES_FILE),
)


class ShardLabel(Struct, frozen=True):
    """Says whose results a folder holds."""

    plan: str
    shard: str
    attempt: str
    at: float
    faults: tuple[Remark, ...] = ()  # why they may be of other code than the plan's


def write_label(folder: Path, label: ShardLabel, *faults: Remark) -> None:
    write_whole(folder / LABEL, msgspec.json.encode(structs.replace(label, faults=faults)))


def labelled(folders: Sequence[Path]) -> Iterator[tuple[Path, ShardLabel | None]]:
    """In the order in which they ran, each once."""
    labels: dict[ShardLabel, Path] = {}
    for path in (path for folder in folders for path in sorted(folder.resolve().rglob(LABEL))):
        try:
            labels.setdefault(msgspec.json.decode(path.read_bytes(), type=ShardLabel), path.parent)
        except (OSError, msgspec.MsgspecError):
            yield path.parent, None
    yield from ((labels[label], label) for label in sorted(labels, key=lambda label: label.at))


def leave_only_results(folder: Path) -> None:
    for path in [path for pattern in _OF_THE_WORKER for path in folder.glob(pattern)]:
        with contextlib.suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


def earlier_artifacts(
    plan_id: str, plan: Plan, stage: StagePlan, folders: Sequence[Path]
) -> dict[Input, File]:
    """Of the stages that this one needs or comes after, from the last attempt of each shard.

    The events say which are executable, since a CI may lose that on the way.
    """
    latest = {one.shard: path for path, one in labelled(folders) if one and one.plan == plan_id}
    stages = {one.name: one for one in plan.stages}
    before = [stages[name] for name in plan.suppliers_of(stage)]
    found = {}
    fix = "Give --input the output of each shard that this one needs or comes after."
    for earlier, shard in ((s, one) for s in before for one in s.shards):
        if shard.name not in latest:
            raise UsageError(f"{stage.name} follows {shard.name}, whose results are missing", fix)
        events = ShardEvents(earlier.name)
        events.open(latest[shard.name])
        events.read()
        if not (events.ended or earlier.config.allow_failure):
            raise UsageError(f"{stage.name} follows {shard.name}, whose results are cut short", fix)
        for one in events.artifacts.values():
            if not (path := AttemptFolder(latest[shard.name]).artifacts / one.digest).is_file():
                raise UsageError(f"the artifact {one.path} of {shard.name} is missing", fix)
            found[Input(folder_name(shard.name), one.path, one.digest)] = File(path, one.executable)
    return found
