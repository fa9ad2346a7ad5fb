"""Metrics, summaries of stages, slowdowns and bisections."""

import json
import zlib
from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "bisections",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("repository", sa.Text(), nullable=False),
        sa.Column("slowdown", sa.Integer(), nullable=True),
        sa.Column("has_ended", sa.Boolean(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "slowdowns",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("repository", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "fixture_results",
        sa.Column("run", sa.Integer(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("setups", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run"],
            ["runs.id"],
        ),
    )
    op.create_index(op.f("ix_fixture_results_run"), "fixture_results", ["run"], unique=False)
    op.create_table(
        "metrics",
        sa.Column("run", sa.Integer(), nullable=False),
        sa.Column("test", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("unit", sa.Text(), nullable=False),
        sa.Column("better", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(
            ["run"],
            ["runs.id"],
        ),
        sa.ForeignKeyConstraint(
            ["test"],
            ["tests.id"],
        ),
        sa.PrimaryKeyConstraint("run", "test", "name"),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_metrics_test", "metrics", ["test", "run"], unique=False)
    op.create_table(
        "stage_results",
        sa.Column("run", sa.Integer(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("hardware", sa.Text(), nullable=False),
        sa.Column("gpus", sa.Integer(), nullable=False),
        sa.Column("shards", sa.Integer(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("tests", sa.Integer(), nullable=False),
        sa.Column("failed", sa.Integer(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("longest", sa.Double(), nullable=False),
        sa.Column("budget", sa.Double(), nullable=True),
        sa.Column("queued", sa.Double(), nullable=False),
        sa.Column("lost", sa.Double(), nullable=False),
        sa.Column("retried", sa.Double(), nullable=False),
        sa.Column("reused", sa.Double(), nullable=False),
        sa.Column("is_whole", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run"],
            ["runs.id"],
        ),
        sa.PrimaryKeyConstraint("run", "stage"),
        sqlite_with_rowid=False,
    )
    op.create_table(  # `Database` fills it, once all migrations have run
        "cost_totals",
        sa.Column("repository", sa.Text(), primary_key=True),
        sa.Column("days", sa.Integer(), primary_key=True),
        sa.Column("first_day", sa.Integer(), primary_key=True),
        sa.Column("stage", sa.Text(), primary_key=True),
        sa.Column("hardware", sa.Text(), primary_key=True),
        sa.Column("pool", sa.Text(), primary_key=True),
        sa.Column("purpose", sa.Text(), primary_key=True),
        sa.Column("gpus", sa.Integer(), primary_key=True),
        sa.Column("budget", sa.Double(), nullable=True),
        sa.Column("sums", sa.LargeBinary(), nullable=False),
        sa.Column("fixtures", sa.LargeBinary(), nullable=False),
        sa.Column("tests", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "imported_files",
        sa.Column("repository", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("run", sa.Integer(), sa.ForeignKey("runs.id"), nullable=False),
    )
    op.add_column("runs", sa.Column("pruned", sa.Text(), nullable=True))
    op.create_table(
        "past_values",
        sa.Column("repository", sa.Text(), nullable=False),
        sa.Column("branch", sa.Text(), nullable=False),
        sa.Column("settings", sa.Text(), nullable=False, index=True),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("run", sa.Integer(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("merged", sa.Boolean(), nullable=False),
    )
    op.add_column("attempts", sa.Column("stored", sa.Double(), nullable=True))
    op.add_column("attempts", sa.Column("driver", sa.Text(), nullable=True))
    op.create_index("ix_results_test", "results", ["test", "run"], unique=False)
    op.add_column(
        "runs", sa.Column("edited", sa.Boolean(), server_default=sa.false(), nullable=False)
    )
    op.add_column("runs", sa.Column("scope", sa.Text(), server_default="full", nullable=False))
    for column in ("commit", "change", "created", "verdict"):
        op.create_index(f"ix_runs_{column}", "runs", [column])
    op.create_index("ix_runs_branch", "runs", ["repository", "branch", "id"])
    op.create_index("ix_runs_ending", "runs", ["repository", "verdict", "id"])
    op.create_index("ix_tests_name", "tests", ["name"], postgresql_using="hash")
    op.create_index("ix_pipelines_run", "pipelines", ["run"])
    _note_scopes()
    _summarize_stages()


def _rows(query: str, **values: object) -> list[Any]:
    return list(op.get_bind().execute(sa.text(query), values))


def _note_scopes() -> None:
    narrowing = {"stage_list", "gpu_type", "test_backend", "skip_test", "debug"}
    narrowing |= {"only_multi_gpu_test", "disable_multi_gpu_test"}
    for (run,) in _rows("SELECT run FROM plans"):
        ((packed,),) = _rows("SELECT plan FROM plans WHERE run = :run", run=run)
        request = json.loads(zlib.decompress(packed))["request"]
        flags = request.get("selection", {}).keys()
        scope = "stages" if narrowing & flags else "full"
        scope = "tests" if {"targets", "pytest_args"} & request.keys() else scope
        values = {"run": run, "scope": "waived" if "waived" in flags else scope}
        op.get_bind().execute(sa.text("UPDATE runs SET scope = :scope WHERE id = :run"), values)


def _summarize_stages() -> None:
    """Times in queues, in retries and saved by reuse were not kept, and stay at zero."""
    table = sa.Table("stage_results", sa.MetaData(), autoload_with=op.get_bind())
    for run, remarks in _rows("SELECT id, remarks FROM runs WHERE verdict IS NOT NULL"):
        ((packed,),) = _rows("SELECT plan FROM plans WHERE run = :run", run=run)
        plan = json.loads(zlib.decompress(packed))
        attempts = _rows("SELECT * FROM attempts WHERE run = :run", run=run)
        outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        for stage, outcome, number in _rows(
            "SELECT stage, outcome, count(*) FROM results JOIN tests ON test = id"
            " WHERE run = :run GROUP BY stage, outcome",
            run=run,
        ):
            outcomes[stage][outcome] = number
        for planned in plan["stages"]:
            name = planned["stage"]["name"]
            severities = {
                "incomplete" if one["message"].endswith("but allow_failure") else one["severity"]
                for one in json.loads(remarks)
                if one["stage"] == name
            }
            own = [one for one in attempts if one.stage == name]
            row = _summary(plan["request"], planned, own, outcomes[name], severities)
            op.get_bind().execute(table.insert(), {"run": run, "stage": name, **row})


def _summary(
    request: Any, planned: Any, attempts: list[Any], outcomes: Counter[str], severities: set[str]
) -> dict[str, object]:
    failed = outcomes["failed"] + outcomes["crashed"] + outcomes["timed_out"]
    verdict = "incomplete" if severities - {"note"} or outcomes["not_run"] else "passed"
    verdict = "failed" if failed or "failure" in severities else verdict
    walls = [(one, one.ended - one.began) for one in attempts if one.began and one.ended]
    shards = {shard["name"] for shard in planned["shards"]}
    by_shard = [sum(wall for one, wall in walls if one.shard == shard) for shard in shards]
    is_narrowed = {"targets", "pytest_args"} & request.keys()
    is_narrowed = is_narrowed or "waived" in request.get("selection", ()) or not planned["whole"]
    ran_once = 0 < len(walls) == len(shards) and not outcomes["reused"] + outcomes["flaky"]
    return {
        "pool": planned["pool"]["name"],
        "hardware": attempts[0].hardware if attempts else "",
        "gpus": planned["devices"] * planned["stage"].get("nodes", 1),
        "shards": len(shards),
        "verdict": verdict,
        "tests": outcomes.total(),
        "failed": failed,
        "seconds": sum(by_shard),
        "longest": max(by_shard, default=0),
        "budget": planned["stage"].get("budget"),
        "lost": sum(wall for one, wall in walls if one.state == "lost"),
        "is_whole": verdict == "passed" and ran_once and not is_narrowed,
    } | dict.fromkeys(("queued", "retried", "reused"), 0)
