"""Finds the shards and steps that hold what failed last time, so that they can go first."""

from collections.abc import Collection, Mapping

from testyard.core.model.plan import Plan
from testyard.worker.ids import EVERYTHING, narrowest_of
from testyard.worker.job import PytestStep, Step


def suspects_of(plan: Plan, failures: Mapping[str, Collection[str]]) -> dict[str, tuple[str, ...]]:
    """By shard, for those that may hold any of their stage's failures."""
    found = {
        shard.name: tuple(
            test
            for test in failures[stage.name]
            if any(holds(stage.steps[at], shard.index, test) for at in shard.steps)
        )
        for stage in plan.stages
        if stage.name in failures
        for shard in stage.shards
    }
    return {name: tests for name, tests in found.items() if tests}


def holds(step: Step, shard: int, test: str) -> bool:
    if not isinstance(step, PytestStep):
        return step.name == test
    suite = step.suite
    # A command line's paths stand among its arguments.
    listed = suite.scopes or [arg.rstrip("/") for arg in suite.args]
    owners = suite.owners[narrowest_of(test, suite.owners) or EVERYTHING]
    return shard in owners and narrowest_of(test, listed) is not None
