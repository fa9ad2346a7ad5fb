"""A plan's shards as the outputs of a GitHub job, with one matrix for each level of `needs`.

The jobs of one matrix cannot wait for each other, so each level is a job of its own.
"""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter

from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.units import count
from testyard.core.report.as_json import matrix_rows, text

_MAX_JOBS = 256  # in one of GitHub's matrices


def levels_of(plan: Plan) -> dict[str, int]:
    """By stage, from 1. One that has no shards holds up no other."""
    stages = {stage.name: stage for stage in plan.stages}
    before = {name: {*one.needs, *one.after} for name, one in stages.items()}
    levels: dict[str, int] = {}
    for name in TopologicalSorter(before).static_order():
        earlier = max((levels[other] for other in before[name]), default=0)
        levels[name] = earlier + bool(stages[name].shards)
    return levels


def gpu_runner(stage: StagePlan) -> str:
    """The label of the runners that it needs, if it needs real GPUs."""
    has_gpus = any(shard.resources.gpus for shard in stage.shards)
    return stage.pool.name if has_gpus and not stage.pool.simulated else ""


def _for_workflow(stage: StagePlan) -> dict[str, object]:
    """A workflow that named stages would miss those that are renamed or added after it."""
    return {
        "gpu_runner": gpu_runner(stage),
        "own_packages": bool(stage.config.packages or stage.config.image),
        "secrets": stage.config.secrets,
    }


def output_lines(plan: Plan, most: int) -> Iterator[str]:
    """An empty level has an empty value, since GitHub fails on a matrix without jobs."""
    levels, rows = levels_of(plan), defaultdict(list)
    more = {stage.name: _for_workflow(stage) for stage in plan.stages}
    for row in matrix_rows(plan):
        rows[levels[row["stage"]]].append(row | more[row["stage"]])
    for level, own in rows.items():
        if level > most:
            raise UsageError(
                f"{own[0]['stage']} is on level {level} of needs and after, and the workflow has "
                f"jobs for {count(most, 'level')}",
                "Move the workflow away, and write a new one with: testyard init --github",
            )
        if len(own) > _MAX_JOBS:
            message = f"level {level} has {len(own)} shards, and GitHub takes {_MAX_JOBS}"
            raise UsageError(message, "Lower -j or shards, or raise budget.")
    for level in range(1, most + 1):
        yield f"level-{level}={text({'include': rows[level]}) if rows[level] else ''}"
