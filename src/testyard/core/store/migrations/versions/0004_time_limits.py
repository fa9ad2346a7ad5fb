"""Whether an attempt reached its time limit, and which times were taken beside other processes."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column(
        "attempts", sa.Column("timed_out", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("results", sa.Column("shared", sa.Integer(), nullable=False, server_default="0"))
    op.add_column(
        "fixture_results",
        sa.Column("shared", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.execute(
        "UPDATE attempts SET timed_out = true WHERE reason LIKE 'its job reached the time limit%'"
    )
