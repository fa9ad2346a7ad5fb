"""Gives cases shards apart from other tests, since each needs an allocation of its own size."""

from collections.abc import Callable

from msgspec import structs

from testyard.core.model.plan import Shard, Share
from testyard.core.model.stage import Stage
from testyard.core.planning.costs import Costs
from testyard.core.planning.shards import cut
from testyard.core.planning.steps import Draft
from testyard.worker.job import Step


def cut_with_cases(
    stage: Stage,
    drafts: list[Draft],
    costs_of: Callable[[list[Draft]], Costs],
    slots: int,
    spares: bool,
) -> tuple[tuple[Step, ...], tuple[Shard, ...], bool]:
    """Also says whether the estimates rest on measurements."""
    cases = [draft for draft in drafts if draft.step.serving]
    others = [draft for draft in drafts if not draft.step.serving]
    if not cases or (stage.fixed_shards and not others):
        costs = costs_of(drafts)
        return *cut(stage, drafts, costs, slots, spares=spares), costs.measured
    of_others, of_cases = costs_of(others), costs_of(cases)
    steps, shards = cut(stage, others, of_others, slots, spares=spares)
    unnamed = structs.replace(stage, shard_names=())
    names = unnamed.names_of_shards(len(shards) + len(cases))
    for unit in of_cases.units:
        share, index = Share(unit.scope, round(unit.seconds, 4), len(steps)), len(shards)
        name = f"{stage.name}-case-{unit.step + 1}" if stage.shard_names else names[index]
        steps += (cases[unit.step].step,)
        shards += (Shard(name, index, round(unit.seconds, 3), 1, (share,)),)
    return steps, shards, of_cases.measured and (of_others.measured or not others)
