"""Holds a plan against what the server allows: its pools, its secrets, and labels."""

from collections.abc import Iterator, Mapping

from msgspec import structs

from testyard.bot.drops import Coverage
from testyard.bot.pipeline import Order
from testyard.bot.served import Served
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Remark, Severity


def admit(plan: Plan, order: Order, served: Served, base: Mapping[str, Coverage]) -> Plan:
    plan = _without_held(plan, order, base) if order.pull else plan
    for one in plan.stages:
        if one.shards and one.pool.name not in served.site.pools:
            fix = f"The server's pools are: {', '.join(served.site.pools)}."
            raise UsageError(f"{one.name}: the server has no pool {one.pool.name!r}", fix)
        for name in one.config.secrets:
            if name not in served.policy.secrets:
                fix = "Ask the operator to add it to this repository's secrets."
                raise UsageError(f"{one.name}: the server gives no secret {name}", fix)
    return plan


def _without_held(plan: Plan, order: Order, base: Mapping[str, Coverage]) -> Plan:
    """The rest runs, but cannot pass. The base's guard holds even if the change removes it."""

    def lacks(one: StagePlan) -> Iterator[tuple[str, str]]:
        for stage in (one.config, *([base[one.name].stage] if one.name in base else [])):
            if stage.requires_label and stage.requires_label not in order.labels:
                yield f"the label {stage.requires_label!r}", "Add the label, and run again."
        if one.config.secrets and order.is_fork and not order.with_secrets:
            what = f"{', '.join(one.config.secrets)}, which a fork does not get"
            command = f"/ok to test {order.head} --with-secrets"
            yield what, f"A writer who trusts this commit with secrets can comment: {command}"

    held = {
        one.name: found[0]
        for one in plan.stages
        if (found := [lack for stage in (one, *plan.needed_by(one)) for lack in lacks(stage)])
    }
    told = {f"{name} needs {what}": fix for name, (what, fix) in held.items()}
    if held and len(held) == len(plan.stages):
        raise UsageError("; ".join(told), "\n".join(dict.fromkeys(told.values())))
    stages = tuple(
        structs.replace(one, after=tuple(name for name in one.after if name not in held))
        for one in plan.stages
        if one.name not in held
    )
    remarks = (
        Remark(Severity.INCOMPLETE, f"{text}, and did not run", detail=fix)
        for text, fix in told.items()
    )
    return structs.replace(plan, stages=stages, remarks=(*plan.remarks, *remarks))
