"""A saved plan, whose shards another CI runs one by one, and whose results `merge` then joins.

A shard runs here as any other does, but with no stored run, since the other CI owns its retries.
Only the merge is stored, and the verdict judges it like any run.
"""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from testyard.core.config.files import read_text
from testyard.core.engine.ending import save_ending
from testyard.core.engine.events import ShardEvents
from testyard.core.engine.jobs import RunSettings, Supplies, run_attached
from testyard.core.engine.verdict import Stop, account_for, judge
from testyard.core.executors import sized, with_resources
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.plan import Plan, SavedPlan, decode_step
from testyard.core.model.results import Remark, Report, Severity, Verdict
from testyard.core.model.run import Attempt, AttemptState, Run, folder_name
from testyard.core.store.database import Database
from testyard.core.store.runs import Runs
from testyard.worker.gpus import VISIBLE

FORMAT = 1
LABEL = "testyard-shard.json"


class ShardLabel(Struct, frozen=True):
    """Says whose results a folder holds."""

    plan: str
    shard: str
    attempt: str
    at: float


class _Version(Struct):
    format: int


class _File(Struct):
    saved: SavedPlan


def read_plan(path: Path) -> SavedPlan:
    text, source = read_text(path, str(path)), Source(str(path))
    try:
        if msgspec.json.decode(text, type=_Version).format > FORMAT:
            raise UsageError("a newer testyard wrote this plan", "Upgrade testyard.", source)
        saved = msgspec.json.decode(text, type=_File, dec_hook=decode_step).saved
        return structs.replace(saved, plan=sized(saved.plan))
    except (msgspec.MsgspecError, RecursionError) as error:
        fix = "Make one with: testyard plan --output FILE"
        raise UsageError(f"not a saved plan: {error}", fix, source) from None


def only_shard(plan: Plan, name: str) -> Plan:
    for stage in plan.stages:
        if shards := tuple(shard for shard in stage.shards if shard.name == name):
            # The other CI has placed the job, so it is a local one with the GPUs that it got.
            pool = structs.replace(stage.pool, executor="local")
            stage = structs.replace(stage, pool=pool, shards=shards, whole=False, left_out=())
            return structs.replace(plan, stages=(with_resources(stage),), remarks=())
    names = (shard.name for stage in plan.stages for shard in stage.shards)
    raise UsageError(f"the plan has no shard {name!r}", suggest(name, names))


def supplies_in_place(plan: Plan, name: str) -> Supplies:
    """The other CI carries artifacts, so wheels are looked for where their stages put them."""
    stage = next(one for one in plan.stages if any(shard.name == name for shard in one.shards))
    needed = [one.config for one in plan.needed_by(stage)]
    if any(one.dockerfile and one.name == stage.config.image for one in needed):
        fix = "Let the other CI build the image and run the job in it, or name a pushed image."
        raise UsageError(f"{name} runs in the image that {stage.config.image} builds", fix)
    (shard,) = only_shard(plan, name).stages[0].shards
    numbers = ",".join(map(str, range(shard.resources.devices)))
    wheels = tuple(pattern for one in needed for pattern in one.artifacts)
    return Supplies(wheels=wheels, env={VISIBLE: numbers} if stage.pool.simulated else {})


def run_shard(
    plan_id: str, plan: Plan, settings: RunSettings, supplies: Supplies, output: Path
) -> Report:
    """`plan` holds that shard alone. Its results go into a new folder below `output`."""
    (stage,) = plan.stages
    (shard,) = stage.shards
    began, events = time.time(), ShardEvents(stage.name)
    # Unique, since a CI may unpack the folders of a job and of its rerun into one place.
    label = ShardLabel(plan_id, shard.name, uuid.uuid4().hex[:8], began)
    folder = output.absolute() / f"{folder_name(shard.name)}.{label.attempt}"
    cancelled = False
    try:
        folder.mkdir(parents=True)
        (folder / LABEL).write_bytes(msgspec.json.encode(label))
        run_attached(folder, settings, stage, shard, supplies)
    except OSError as error:
        raise UsageError(f"cannot write to {output}: {error.strerror}") from None
    except KeyboardInterrupt:
        cancelled = True
    events.open(folder)
    events.read()
    stop = "it was cancelled" if cancelled else events.fault
    found = account_for(plan, stage, {shard.name: events}, {shard.name: Stop(stop)} if stop else {})
    verdict = Verdict.PASSED if stage.config.allow_failure else found.verdict
    return Report(
        verdict=Verdict.CANCELLED if cancelled else verdict,
        seconds=time.time() - began,
        tests=tuple(found.results),
        remarks=tuple(found.remarks),
    )


def merge(database: Database, run: Run, saved: SavedPlan, folders: Sequence[Path]) -> Report:
    stages = {s.name: stage for stage in run.plan.stages for s in stage.shards}
    shard_events = {name: ShardEvents(stage.name) for name, stage in stages.items()}
    attempts: Counter[str] = Counter()  # by shard
    foreign = []
    for folder, label in _labelled(folders):
        if label is None or label.plan != saved.id or label.shard not in stages:
            foreign.append(Remark(Severity.INCOMPLETE, f"{folder} is not from this plan"))
            continue
        # A shard that the CI ran again counts as a retry.
        events, stage = shard_events[label.shard], stages[label.shard]
        events.open(folder)
        events.read()
        attempts[label.shard] += 1
        attempt = Attempt(
            run=run.id,
            stage=stage.name,
            shard=label.shard,
            number=attempts[label.shard],
            folder=folder,
            state=AttemptState.FINISHED if events.ended else AttemptState.LOST,
            hardware=stage.hardware,
        )
        Runs(database).add_attempt(events.describe(attempt), events.packages)
    stops = {}
    for name, events in shard_events.items():
        if not events.ended:
            how = "cut short" if attempts[name] else "missing"
            stops[name] = Stop(events.fault or f"the results of {name} are {how}")
    report = judge(run.plan, shard_events, stops)
    verdict = Verdict.INCOMPLETE if foreign and report.verdict is Verdict.PASSED else report.verdict
    spans = [(e.began.at, e.ended.at) for e in shard_events.values() if e.began and e.ended]
    seconds = max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0
    remarks = (*report.remarks, *foreign)
    report = structs.replace(report, verdict=verdict, seconds=seconds, remarks=remarks)
    return save_ending(database, run, shard_events, report, {}, {})


def _labelled(folders: Sequence[Path]) -> Iterator[tuple[Path, ShardLabel | None]]:
    """In the order in which they ran, each once."""
    labels: dict[ShardLabel, Path] = {}
    for path in (path for folder in folders for path in sorted(folder.resolve().rglob(LABEL))):
        try:
            labels.setdefault(msgspec.json.decode(path.read_bytes(), type=ShardLabel), path.parent)
        except (OSError, msgspec.MsgspecError):
            yield path.parent, None
    yield from ((labels[label], label) for label in sorted(labels, key=lambda label: label.at))
