"""Stages in which nothing ran, shards of other sizes than their stage's, and runs by time."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_IDLE = """
UPDATE stage_results SET is_idle = true
WHERE verdict = 'passed' AND (tests = 0 OR (run, stage, tests) IN (
    SELECT results.run, tests.stage, count(*)
    FROM results JOIN tests ON tests.id = results.test
    WHERE results.outcome IN ('waived', 'unfit', 'skipped')
    GROUP BY results.run, tests.stage
))
"""


def upgrade() -> None:
    op.add_column(
        "stage_results",
        sa.Column("is_idle", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.add_column("stage_results", sa.Column("other_sizes", sa.JSON(none_as_null=True)))
    op.execute(_IDLE)
    op.drop_index("ix_runs_commit", "runs")
    op.create_index("ix_runs_code", "runs", ["commit", "created", "id"])
    op.create_index("ix_runs_time", "runs", ["repository", "created", "id"])
