"""Writes an attempt's folder: the job, and what the job's command lines refer to."""

import dataclasses
import json
import os
from pathlib import Path

from msgspec import Struct

from testyard.core.engine.ledger import Ledger
from testyard.core.engine.standing import Standing, as_suspects, with_cut_short
from testyard.core.engine.suspects import holds
from testyard.core.executors import executor_of
from testyard.core.executors.devices import expected_hardware
from testyard.core.model.plan import Shard, StagePlan
from testyard.core.model.run import Snapshot
from testyard.core.workspace.project import locate_python
from testyard.worker import job as jobs
from testyard.worker.folder import AttemptFolder
from testyard.worker.gpus import VISIBLE


class Setting(Struct, frozen=True):
    """What the jobs of one run have in common."""

    root: Path
    python: str
    seed: int
    snapshot: Snapshot | None = None
    commit: str | None = None


class Supplies(Struct, frozen=True):
    """What a job gets from the rest of its run, and from earlier runs."""

    inputs: tuple[jobs.Input, ...] = ()
    wheels: tuple[str, ...] = ()
    image: str | None = None  # that a needed stage built
    archive: str | None = None
    image_store: str | None = None  # for a stage that builds one
    squashfs: bool = False
    reuse: dict[str, int] = {}
    reuse_driver: str | None = None
    failed_before: tuple[str, ...] = ()
    overridden: str = ""  # what was changed after planning
    hold: float = 0
    env: dict[str, str] = {}
    suspects: Standing = {}
    suspects_first: bool = False


_NOTHING = Supplies()
_OUTPUT_VARIABLE = "TESTYARD_OUTPUT_DIR"


def python_of(stage: StagePlan, setting: Setting, tree: Path) -> str:
    name = stage.config.python
    if stage.config.image and not stage.config.dockerfile:
        return os.path.join(tree, name) if name and "/" in name else name or "python3"
    if not name:
        return setting.python
    # A snapshot holds no virtual environment, unless a stage makes one there.
    found = locate_python(name, setting.root)
    return found if os.path.exists(found) else locate_python(name, tree)


def write_job(
    path: Path,
    setting: Setting,
    stage: StagePlan,
    shard: Shard,
    ledger: Ledger,
    supplies: Supplies = _NOTHING,
    survey: bool = False,
) -> None:
    folder, keys, snapshot = AttemptFolder(path), stage.config, setting.snapshot
    tree = folder.copy / snapshot.prefix if snapshot else setting.root
    path.mkdir(parents=True, exist_ok=True)
    list_file = path / "list.txt"
    if any("{list_file}" in arg for arg in keys.args):
        list_file.write_text("".join(f"{line}\n" for line in stage.listed), encoding="utf-8")
    # What a command made is lost with its attempt, so it must be made again.
    makes_something = bool(keys.artifacts or keys.dockerfile)
    again = {
        step.name for step in stage.steps if makes_something and not step.reports_tests
    } - ledger.failing
    steps = [stage.steps[at] for at in shard.steps]
    standing = with_cut_short(supplies.suspects, ledger)
    suspects, companies = as_suspects({t: one for t, one in standing.items() if t != jobs.VERIFY})
    in_company = {test for company in companies for test in company}
    first = [
        step.name for step in steps if any(holds(step, shard.index, t) for t in supplies.suspects)
    ]
    finished = (one for tries in (ledger.trials.values(), *ledger.tries.values()) for one in tries)
    has_output = keys.verify or any("{output_dir}" in arg for arg in keys.args)
    output = {_OUTPUT_VARIABLE: str(path / "output")} if has_output else {}
    places = {"{list_file}": list_file, "{output_dir}": path / "output"}
    verify = jobs.CommandStep(jobs.VERIFY, keys.timeout, (*jobs.SHELL, keys.verify or ""))
    job = jobs.Job(
        shard=shard.name,
        index=shard.index,
        tree=str(tree),
        python=python_of(stage, setting, tree),
        steps=tuple(_with_places(step, places) for step in steps),
        env={**_own_variables(setting, stage, shard), **output, **supplies.env, **keys.env},
        secrets=keys.secrets,
        masked=stage.masked,
        seed=setting.seed,
        retries=jobs.Retries(keys.retries, keys.retry_under),
        restart_after_leak=keys.restart_after_leak,
        survey=survey,
        hardware=jobs.Hardware() if survey else expected_hardware(stage),
        overridden=supplies.overridden,
        hold=supplies.hold,
        snapshot=snapshot.archive if snapshot else None,
        original=snapshot.original if snapshot else None,
        inputs=supplies.inputs,
        artifacts=() if survey else keys.artifacts,
        output_dir=output.get(_OUTPUT_VARIABLE),
        verify=verify if keys.verify and not survey else None,
        finished=tuple(
            dataclasses.replace(one, detail="", fixtures=[])
            for one in finished
            if one.test not in again
            if one.test not in ledger.unconfirmed.tests or one.outcome in jobs.FAILURES
        ),
        fatal=tuple(t for t, n in ledger.keepers_lost.items() if n > 1 and t not in ledger.tries),
        reuse=supplies.reuse,
        failed_before=supplies.failed_before,
        reuse_driver=supplies.reuse_driver,
        suspects=suspects,
        companies=companies,
        company_steps=tuple(
            s for s in stage.steps if isinstance(s, jobs.CommandStep) and s.name in in_company
        ),
        first_steps=tuple(first) if supplies.suspects_first and not keys.verify else (),
    )
    job = _building(job, stage, supplies) if keys.dockerfile else _testing(job, stage, supplies)
    folder.create(json.dumps(job, default=vars).encode())


def _building(job: jobs.Job, stage: StagePlan, supplies: Supplies) -> jobs.Job:
    """An image is built on the host, whatever `[tests]` says of image and install."""
    keys = stage.config
    build = jobs.ImageBuild(
        dockerfile=keys.dockerfile or "",
        runtime=stage.pool.runtime,
        target=keys.target,
        args=keys.build_args,
        store=supplies.image_store,
        squashfs=supplies.squashfs,
    )
    steps = tuple(jobs.ImageStep(step.name, step.timeout, build) for step in job.steps)
    return dataclasses.replace(job, steps=steps)


def _testing(job: jobs.Job, stage: StagePlan, supplies: Supplies) -> jobs.Job:
    keys, pool = stage.config, stage.pool
    launcher = container = None
    if keys.launcher:
        alone = keys.pytest_ranks == "first"
        launcher = jobs.Launcher(
            keys.launcher, keys.rank_count, keys.launcher_args, keys.bind, alone
        )
    if image := supplies.image or keys.image:
        mounts = tuple(mount if ":" in mount else f"{mount}:{mount}" for mount in pool.mounts)
        container = jobs.Container(
            image, pool.runtime, supplies.archive, mounts, pool.container_args
        )
    return dataclasses.replace(
        job,
        launcher=launcher,
        wrapper=keys.wrapper,
        container=container,
        setup=keys.setup,
        setup_picks_python=not keys.python,
        install=keys.install,
        wheels=supplies.wheels,
    )


def _own_variables(setting: Setting, stage: StagePlan, shard: Shard) -> dict[str, str]:
    env = {"TESTYARD_STAGE": stage.name, "TESTYARD_SHARD": shard.name}
    if setting.commit:
        env["TESTYARD_COMMIT"] = setting.commit
    if stage.pool.simulated:
        env["TESTYARD_SIMULATED"] = "1"
    is_unnumbered = stage.pool.simulated and not executor_of(stage.pool).assigns_gpus(stage.pool)
    if stage.config.gpus == 0 or is_unnumbered:
        env[VISIBLE] = ",".join(map(str, range(stage.devices)))
    return env


def _with_places(step: jobs.Step, places: dict[str, Path]) -> jobs.Step:
    if not isinstance(step, jobs.PytestStep):
        return step
    args = step.suite.args
    for placeholder, path in places.items():
        args = tuple(arg.replace(placeholder, str(path)) for arg in args)
    return dataclasses.replace(step, suite=dataclasses.replace(step.suite, args=args))
