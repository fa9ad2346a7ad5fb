"""What `perf` prints before anything runs: the layout of each case, and a batch script."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from click import style
from msgspec import structs

from testyard.core.executors.slurm.commands import resource_options
from testyard.core.model.plan import StagePlan
from testyard.core.model.units import count
from testyard.core.report.text import one_line
from testyard.serving.cases import Case
from testyard.worker.job import ServingStep
from testyard.worker.serving.spec import Role, Serving, fill_words

_KNOWN_LATER = (
    *("python", "folder", "config", "model", "host", "port", "side_port", "master_port", "rank"),
    "node_host",
    *(f"{kind}_{what}" for kind in ("ctx", "gen") for what in ("hosts", "ports", "urls")),
)


def case_lines(cases: Sequence[Case]) -> Iterator[str]:
    for case in cases:
        yield style(one_line(case.name), bold=True)
        gpus = f"{count(case.gpus_held, 'GPU')} held, {case.gpus_used} used"
        kinds = f" of {one_line(' or '.join(case.supported_gpus))}" * bool(case.supported_gpus)
        yield f"  {count(case.nodes, 'node')}{kinds}, {gpus}; model {one_line(case.model)}"
        for one in case.servers:
            size = f"{count(one.ranks, 'rank')} on {count(one.nodes, 'node')}"
            yield f"  {one.kind:<7} {one.count} x {size}"
        for client in case.clients:
            yield (
                f"  client  {client.name}: {count(client.requests, 'request')}, "
                f"{client.concurrency:,} at once, {client.isl:,} tokens in, {client.osl:,} out"
            )
        yield ""
    yield count(len(cases), "case")


def case_fields(case: Case) -> dict[str, Any]:
    return {
        "name": case.name,
        "id": case.id,
        "mode": case.mode,
        "model": case.model,
        "supported_gpus": case.supported_gpus,
        "gpus_per_node": case.gpus_per_node,
        "nodes": case.nodes,
        "gpus_held": case.gpus_held,
        "gpus_used": case.gpus_used,
        "requests": sum(one.requests for one in case.clients),
        "servers": [
            {"role": one.kind, "count": one.count, "ranks": one.ranks, "nodes": one.nodes}
            for one in case.servers
        ],
        "clients": [structs.asdict(one) | {"requests": one.requests} for one in case.clients],
    }


def batch_script(stage: StagePlan, folder: Path, command: Sequence[str], cpus: int) -> str:
    """The stage has one shard. `command` runs it, from `folder`, in the allocation."""
    (shard,) = stage.shards
    options = [f"--job-name={stage.name}", *resource_options(stage, shard, cpus), "--no-requeue"]
    lines = ["#!/bin/sh", *(f"#SBATCH {_directive(option)}" for option in options), ""]
    install, image = stage.config.install, stage.config.image
    facts = [f"runs in {image}"] * bool(image) + [f"installs the {install}"] * bool(install)
    notes = [f"Each node {' and '.join(facts)}, once."] if facts else []
    notes += ["Words in capitals are known only when the job runs."]
    for step in stage.steps:
        assert isinstance(step, ServingStep)
        notes += ["", step.name, *_roles(step.serving, shard.resources.uses_srun)]
    lines += (f"# {one_line(note)}".rstrip() for note in notes)
    return "\n".join([*lines, "", "set -e", f"cd {shlex.quote(str(folder))}", _exec(command), ""])


def _directive(option: str) -> str:
    name, equals, value = one_line(option).partition("=")
    return f"{name}={shlex.quote(value)}" if equals else name


def _exec(command: Sequence[str]) -> str:
    words = (("\\\n    " if word.startswith("--") else "") + shlex.quote(word) for word in command)
    return f"exec {' '.join(words)}"


def _roles(serving: Serving, uses_srun: bool) -> Iterator[str]:
    for role in serving.roles:
        values = {name: name.upper() for name in _KNOWN_LATER} | role.values
        values |= {
            "role": role.name,
            "is_rank": uses_srun and serving.task_per_rank and role.ranks > 0,
            "nodes": role.nodes,
            "multi_node": role.nodes > 1,
            "node_rank": "NODE_RANK" if role.nodes > 1 else 0,
            "dataset": role.values.get("dataset_file"),
        }
        env = [*fill_words(role.engine_env, values), *(f"{k}={v}" for k, v in role.env.items())]
        yield f"  {role.name}: {_place(role)}"
        yield f"    {shlex.join([*env, *fill_words(role.command, values)])}"


def _place(role: Role) -> str:
    first, last = role.first_node, role.first_node + role.nodes - 1
    nodes = f"nodes {first} to {last}" if last > first else f"node {first}"
    return f"{count(role.ranks, 'rank')} on {nodes}" if role.ranks else f"on {nodes}"
