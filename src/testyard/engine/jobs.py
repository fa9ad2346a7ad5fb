"""Writes an attempt's folder: the job, and what the job's command lines refer to."""

import dataclasses
import hashlib
import json
import re
import secrets
from pathlib import Path

import msgspec

from testyard.engine.ledger import Ledger
from testyard.model.plan import Shard, StagePlan
from testyard.worker.folder import AttemptFolder
from testyard.worker.job import Job, Retries, Step
from testyard.workspace.interpreter import locate_python


class Setting(msgspec.Struct, frozen=True):
    """What the jobs of one run have in common."""

    root: Path
    python: str
    seed: int


def folder_name(shard: str) -> str:
    """Distinct for distinct names, and safe in a path, a mount option or an sbatch pattern."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", shard)
    return plain if plain == shard else f"{plain}-{hashlib.sha256(shard.encode()).hexdigest()[:8]}"


def new_seed() -> int:
    return secrets.randbelow(2**31 - 1) + 1


def write_job(
    folder: Path,
    setting: Setting,
    stage: StagePlan,
    shard: Shard,
    ledger: Ledger,
    survey: bool = False,
) -> None:
    keys = stage.stage
    python = locate_python(keys.python, setting.root) if keys.python else setting.python
    retries = Retries(keys.retries, keys.retry_under)
    folder.mkdir(parents=True, exist_ok=True)
    list_file = folder / "list.txt"
    if any("{list_file}" in arg for arg in keys.args):
        list_file.write_text("".join(f"{line}\n" for line in stage.listed), encoding="utf-8")
    job = Job(
        shard=shard.name,
        index=shard.index,
        tree=str(setting.root),
        python=python,
        steps=tuple(_filled_in(stage.steps[at], python, list_file) for at in shard.steps),
        env={"TESTYARD_STAGE": stage.name, "TESTYARD_SHARD": shard.name, **keys.env},
        seed=setting.seed,
        retries=retries,
        restart_after_leak=keys.restart_after_leak,
        survey=survey,
        tries={test: len(tries) for test, tries in ledger.tries.items()},
        to_retry=tuple(
            test
            for test, tries in ledger.tries.items()
            if retries.left(len(tries), tries[-1].outcome, tries[-1].seconds)
        ),
    )
    AttemptFolder(folder).create(json.dumps(dataclasses.asdict(job)).encode())


def _filled_in(step: Step, python: str, list_file: Path) -> Step:
    if step.suite is None:
        command = tuple(python if word == "{python}" else word for word in step.command)
        return dataclasses.replace(step, command=command)
    args = tuple(arg.replace("{list_file}", str(list_file)) for arg in step.suite.args)
    return dataclasses.replace(step, suite=dataclasses.replace(step.suite, args=args))
