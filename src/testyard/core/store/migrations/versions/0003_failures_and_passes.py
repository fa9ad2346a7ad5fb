"""The failures that stand, the tests that have passed, and the facts that a gate goes by."""

import json
import zlib
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_NARROWING = {"stage_list", "gpu_type", "test_backend", "skip_test", "debug", "waived"}
_NARROWING |= {"only_multi_gpu_test", "disable_multi_gpu_test"}


def upgrade() -> None:
    op.create_table(
        "standing_failures",
        sa.Column("run", sa.Integer(), sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("stage", sa.Text(), primary_key=True),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "passed_tests",
        sa.Column("repository", sa.Text(), primary_key=True),
        sa.Column("hardware", sa.Text(), primary_key=True),
        sa.Column("stage", sa.Text(), primary_key=True),
        sa.Column("options", sa.Text(), primary_key=True),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.add_column("pipelines", sa.Column("is_full", sa.Boolean()))
    for name in ("tree", "patch", "conclusion"):
        op.add_column("pipelines", sa.Column(name, sa.Text()))
    _conclude_pipelines()
    with op.batch_alter_table("pipelines") as table:
        for name in ("reports", "full_pass", "has_failed"):
            table.drop_column(name)
        table.alter_column("is_full", nullable=False)
    for name in ("tree", "patch"):
        op.create_index(f"ix_pipelines_{name}", "pipelines", [name])
    _keep_overrides()
    op.add_column("sightings", sa.Column("head", sa.Text()))
    op.create_index("ix_sightings_head", "sightings", ["head"])
    _note_heads()


def _rows(query: str, **values: object) -> list[Any]:
    return list(op.get_bind().execute(sa.text(query), values))


def _note_heads() -> None:
    this = "repository = :repository AND kind = :kind AND name = :name"
    for row in _rows("SELECT * FROM sightings WHERE kind = 'SeenPull'"):
        if (seen := json.loads(row.value))["is_open"]:
            values = {**row._mapping, "head": seen["head"]}
            op.get_bind().execute(
                sa.text(f"UPDATE sightings SET head = :head WHERE {this}"), values
            )


def _conclude_pipelines() -> None:
    """A stage that failed stands until a later run of its commit or tree passed it."""
    texts = dict(_rows("SELECT run, text FROM audit WHERE ground IN ('', 'run') ORDER BY id"))
    failed: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for row in _rows(
        "SELECT pipelines.*, verdict FROM pipelines LEFT JOIN runs ON run = runs.id"
        " ORDER BY pipelines.id"
    ):
        order, tree = json.loads(row.order), json.loads(row.tested or "{}").get("tree")
        flags = order.get("selection", {}).keys()
        counted, is_simulated = _stages_of(row.run)
        is_full = not (_NARROWING & flags or is_simulated)
        verdicts = _rows("SELECT stage, verdict FROM stage_results WHERE run = :run", run=row.run)
        verdicts = [one for one in verdicts if one.stage in counted and "waived" not in flags]
        places = [(row.repository, one) for one in (row.head, tree) if one]
        passed = {stage for stage, verdict in verdicts if verdict == "passed"}
        lifts = {one for place in places for one in failed[place] if one[1] in passed}
        faults = [stage for stage, verdict in verdicts if verdict == "failed"]
        for place in places:
            failed[place] += ((row.id, stage) for stage in faults)
        conclusion: dict[str, object] = {"faults": [{"stage": one} for one in faults]}
        conclusion["lifts"] = sorted(lifts)
        if row.phase == "ended" and (row.run or not (row.stopped or order.get("reuses_pass"))):
            is_pass = row.verdict == "passed" and (row.full_pass or not is_full)
            ending = "passed" if is_pass else "failed" if row.verdict == "failed" else "error"
            text = texts.get(row.run, f"Run {row.run}: {ending}") if row.run else "Not tested"
            conclusion |= {"ending": ending, "text": text}
        op.get_bind().execute(
            sa.text(
                "UPDATE pipelines SET is_full = :is_full, tree = :tree, conclusion = :conclusion"
                " WHERE id = :id"
            ),
            {"id": row.id, "is_full": is_full, "tree": tree, "conclusion": json.dumps(conclusion)},
        )


def _stages_of(run: int | None) -> tuple[set[str], bool]:
    """Those that count, and whether any was simulated."""
    found = _rows("SELECT plan FROM plans WHERE run = :run", run=run)
    stages = json.loads(zlib.decompress(found[0].plan))["stages"] if found else []
    simulated = [one for one in stages if one["pool"].get("simulated")]
    counted = (one["stage"] for one in stages if one["whole"] and one not in simulated)
    return {one["name"] for one in counted if not one.get("allow_failure")}, bool(simulated)


def _keep_overrides() -> None:
    """A gate that an override or a reuse has passed was known to the audit log alone."""
    table = sa.Table("pipelines", sa.MetaData(), autoload_with=op.get_bind())
    for last in _rows(
        "SELECT * FROM audit WHERE ground IN ('override', 'reuse') AND id IN ("
        "  SELECT max(id) FROM audit WHERE ground != 'approval' GROUP BY repository, sha"
        ") AND sha NOT IN ("  # a later command must stay the later one
        "  SELECT head FROM pipelines WHERE phase != 'ended' AND stopped IS NULL AND is_full"
        ") ORDER BY id"
    ):
        known = {"purpose": "pull_request", "head": last.sha, "pull": last.pull}
        order = known | {"branch": last.branch, "writer": last.who}
        order["git_ref"] = f"refs/pull/{last.pull}/head"
        ending = "overridden" if last.ground == "override" else "reused"
        conclusion = {"ending": ending, "text": last.text, "source": last.run}
        row = known | {"repository": last.repository, "phase": "ended", "created": last.at}
        row |= {"order": json.dumps(order), "is_full": True, "conclusion": json.dumps(conclusion)}
        op.get_bind().execute(table.insert(), row)
