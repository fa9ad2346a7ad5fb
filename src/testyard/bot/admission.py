"""Holds a plan against what the server allows: its pools, its secrets, and labels."""

from collections.abc import Mapping

from msgspec import structs

from testyard.bot.drops import Coverage
from testyard.bot.served import Served
from testyard.model.errors import UsageError
from testyard.model.pipeline import Order
from testyard.model.plan import Plan, StagePlan
from testyard.model.results import Remark, Severity


def admit(plan: Plan, order: Order, served: Served, base: Mapping[str, Coverage]) -> Plan:
    plan = _without_guarded(plan, order, base) if order.pull else plan
    for one in plan.stages:
        if one.shards and one.pool.name not in served.site.pools:
            fix = f"The server's pools are: {', '.join(served.site.pools)}."
            raise UsageError(f"{one.name}: the server has no pool {one.pool.name!r}", fix)
        for name in () if order.is_fork else one.stage.secrets:
            if name not in served.policy.secrets:
                fix = "Ask the operator to add it to this repository's secrets."
                raise UsageError(f"{one.name}: the server gives no secret {name}", fix)
    return _without_secrets(plan) if order.is_fork else plan


def _without_guarded(plan: Plan, order: Order, base: Mapping[str, Coverage]) -> Plan:
    """The rest runs, but cannot pass. The base's guard holds even if the change removes it."""

    def lacking(one: StagePlan) -> list[str]:
        stages = (one.stage, *([base[one.name].stage] if one.name in base else []))
        labels = (stage.requires_label for stage in stages)
        return [label for label in labels if label and label not in order.labels]

    held = {
        one.name: labels[0]
        for one in plan.stages
        if (labels := [label for s in (one, *plan.needed_by(one)) for label in lacking(s)])
    }
    told = [f"{name} needs the label {label!r}" for name, label in held.items()]
    if held and len(held) == len(plan.stages):
        raise UsageError("; ".join(told), "Add the label, and run again.")
    stages = tuple(
        structs.replace(one, after=tuple(name for name in one.after if name not in held))
        for one in plan.stages
        if one.name not in held
    )
    remarks = (Remark(Severity.INCOMPLETE, f"{text}, and did not run") for text in told)
    return structs.replace(plan, stages=stages, remarks=(*plan.remarks, *remarks))


def _without_secrets(plan: Plan) -> Plan:
    remarks = (
        Remark(Severity.NOTE, f"a fork gets no secrets: {', '.join(one.stage.secrets)}", one.name)
        for one in plan.stages
        if one.stage.secrets
    )
    stages = (structs.replace(s, stage=structs.replace(s.stage, secrets=())) for s in plan.stages)
    return structs.replace(plan, stages=tuple(stages), remarks=(*plan.remarks, *remarks))
