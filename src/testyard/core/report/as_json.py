"""The JSON shapes that users' scripts depend on.

Commands print them for `--json`, and the dashboard's API answers with the same ones.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from testyard.core.model.plan import Plan, Share, StagePlan
from testyard.core.model.results import Remark, Report, Result, UnitResult, Verdict
from testyard.core.model.run import Provenance
from testyard.core.report.affected import account_fields
from testyard.core.report.metrics import comparison_fields
from testyard.worker.ids import scopes_of
from testyard.worker.job import SuiteStep

FORMAT = 1


def text(value: object) -> str:
    """GitHub's runner would take `##[` for a command, even inside a string."""
    return msgspec.json.encode(value).decode().replace("##[", "##\\u005b")


def document(**fields: Any) -> str:
    return text({"format": FORMAT, **fields})


def report_fields(plan: Plan, report: Report) -> dict[str, Any]:
    return {
        "run": report.run,
        "verdict": report.verdict,
        "finished": report.finished,
        "stalled": report.stalled,
        "partial": plan.was_partial(report),
        "simulated": plan.simulated,
        "seconds": round(report.seconds, 3),
        "counts": Counter(result.outcome.value for result in report.tests),
        "remarks": [_remark(remark) for remark in report.remarks],
        "stages": [
            {"name": one.name, "state": one.state, "gpu_seconds": round(one.gpu_seconds, 3)}
            for one in report.stages
        ],
        "tests": [_result(result) for result in report.tests],
        "comparisons": comparison_fields(plan, report),
        "affected": account_fields(plan, report.units),
        "misses": report.misses,
    }


def listed_run(
    run: int, verdict: Verdict | None, created: float, provenance: Provenance
) -> dict[str, Any]:
    return {"run": run, "verdict": verdict, "created": created, "provenance": provenance}


def plan_fields(plan: Plan, forecast: Sequence[UnitResult] = ()) -> dict[str, Any]:
    return {
        "partial": plan.partial,
        "simulated": plan.simulated,
        "remarks": [_remark(remark) for remark in plan.remarks],
        "stages": [stage_fields(stage) for stage in plan.stages],
        "affected": account_fields(plan, forecast),
    }


def matrix_rows(plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            **stage.config.matrix,
            "shard": shard.name,
            "stage": stage.name,
            "pool": stage.pool.name,
            "gpus": shard.resources.gpus or 0,
            "nodes": shard.resources.nodes,
            "seconds": shard.seconds,
            "needs": stage.needs,
        }
        for stage in plan.stages
        for shard in stage.shards
    ]


def _remark(remark: Remark) -> dict[str, Any]:
    fields = msgspec.structs.asdict(remark)
    del fields["kind"]
    return fields


def _result(result: Result) -> dict[str, Any]:
    fields = msgspec.structs.asdict(result)
    del fields["output"], fields["caveat"], fields["rank"], fields["reused_from"]
    del fields["inner_seconds"]
    fields["tmp_path"] = result.tmp_path and result.tmp_path.path
    return fields


def stage_fields(stage: StagePlan) -> dict[str, Any]:
    return {
        "name": stage.name,
        "pool": stage.pool.name,
        "fallback": [pool.name for pool in stage.fallbacks],
        "kind": stage.config.kind,
        "matrix": stage.config.matrix,
        "tier": stage.config.tier,
        "gpus": stage.config.gpus or 0,
        "nodes": stage.config.nodes,
        "needs": stage.needs,
        "after": stage.after,
        "reason": stage.reason,
        "measured": stage.measured,
        "queued": stage.queued,
        "shards": [
            {
                "name": shard.name,
                "seconds": shard.seconds,
                "entries": [
                    {"id": one.id, "seconds": one.seconds, "timeout": _timeout(stage, one)}
                    for one in shard.entries
                ],
            }
            for shard in stage.shards
        ],
        "left_out": [
            {"id": one.id, "outcome": one.outcome, "reason": one.reason} for one in stage.left_out
        ],
        "unfit_inside": [{"tests": k, "reason": why} for k, why in stage.unfit_inside.items()],
    }


def _timeout(stage: StagePlan, share: Share) -> float:
    step = stage.steps[share.step]
    marks = step.suite.marks if isinstance(step, SuiteStep) else ()
    scopes = scopes_of(share.id) if marks else ()
    timeouts = (m.timeout for scope in scopes for m in marks if m.timeout and m.scope == scope)
    return next(timeouts, step.timeout)
