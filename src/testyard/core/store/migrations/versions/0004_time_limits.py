"""Whether an attempt reached its time limit, which earlier formats said only in its reason."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column(
        "attempts", sa.Column("timed_out", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.execute(
        "UPDATE attempts SET timed_out = true WHERE reason LIKE 'its job reached the time limit%'"
    )
