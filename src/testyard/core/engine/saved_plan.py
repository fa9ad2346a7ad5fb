"""Running a saved plan's shards one by one inside another CI."""

import time
import uuid
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from testyard.core.config.files import read_text
from testyard.core.engine.jobs import Setting, Supplies, write_job
from testyard.core.engine.ledger import Ledger
from testyard.core.engine.verdict import Stop, account_for
from testyard.core.executors.local import run_supervisor
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.plan import Plan, SavedPlan, decode_step
from testyard.core.model.results import Report, Verdict
from testyard.core.model.run import folder_name
from testyard.worker.folder import AttemptFolder
from testyard.worker.gpus import VISIBLE

FORMAT = 1
LABEL = "testyard-shard.json"


class Label(Struct, frozen=True):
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
        return msgspec.json.decode(text, type=_File, dec_hook=decode_step).saved
    except (msgspec.MsgspecError, RecursionError) as error:
        fix = "Make one with: testyard plan --output FILE"
        raise UsageError(f"not a saved plan: {error}", fix, source) from None


def only_shard(plan: Plan, name: str) -> Plan:
    for stage in plan.stages:
        if shards := tuple(shard for shard in stage.shards if shard.name == name):
            # The other CI has placed the job, so it is a local one with the GPUs that it got.
            pool = structs.replace(stage.pool, executor="local")
            stage = structs.replace(stage, pool=pool, shards=shards, whole=False, left_out=())
            return structs.replace(plan, stages=(stage.sized_for(shards[0]),), remarks=())
    names = (shard.name for stage in plan.stages for shard in stage.shards)
    raise UsageError(f"the plan has no shard {name!r}", suggest(name, names))


def supplies_in_place(plan: Plan, name: str) -> Supplies:
    """The other CI carries artifacts, so wheels are looked for where their stages put them."""
    stage = next(one for one in plan.stages if any(shard.name == name for shard in one.shards))
    needed = [one.config for one in plan.needed_by(stage)]
    if any(one.dockerfile and one.name == stage.config.image for one in needed):
        fix = "Let the other CI build the image and run the job in it, or name a pushed image."
        raise UsageError(f"{name} runs in the image that {stage.config.image} builds", fix)
    numbers = ",".join(map(str, range(only_shard(plan, name).stages[0].devices)))
    return Supplies(
        wheels=tuple(pattern for one in needed for pattern in one.artifacts),
        env={VISIBLE: numbers} if stage.pool.simulated else {},
    )


def run_shard(
    plan_id: str, plan: Plan, setting: Setting, supplies: Supplies, output: Path
) -> Report:
    """`plan` holds that shard alone. Its results go into a new folder below `output`."""
    (stage,) = plan.stages
    (shard,) = stage.shards
    began, ledger = time.time(), Ledger(stage.name)
    # Unique, since a CI may unpack the folders of a job and of its rerun into one place.
    label = Label(plan_id, shard.name, uuid.uuid4().hex[:8], began)
    folder = output.absolute() / f"{folder_name(shard.name)}.{label.attempt}"
    try:
        write_job(folder, setting, stage, shard, ledger, supplies)
        (folder / LABEL).write_bytes(msgspec.json.encode(label))
    except OSError as error:
        raise UsageError(f"cannot write to {output}: {error.strerror}") from None
    cancelled = False
    try:
        run_supervisor(AttemptFolder(folder))
    except KeyboardInterrupt:
        cancelled = True
    ledger.open(folder)
    ledger.read()
    stop = "it was cancelled" if cancelled else ledger.fault
    found = account_for(plan, stage, {shard.name: ledger}, {shard.name: Stop(stop)} if stop else {})
    verdict = Verdict.PASSED if stage.config.allow_failure else found.verdict
    return Report(
        verdict=Verdict.CANCELLED if cancelled else verdict,
        seconds=time.time() - began,
        tests=tuple(found.results),
        remarks=tuple(found.remarks),
    )
