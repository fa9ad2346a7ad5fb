"""What each unit of a stage used, and the files of the trees that it used them in."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "trees",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("files", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "unit_records",
        sa.Column("run", sa.Integer(), sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("stage", sa.Text(), primary_key=True),
        sa.Column("inputs", sa.Text(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.Column("record", sa.LargeBinary()),
    )
    op.create_index(op.f("ix_unit_records_inputs"), "unit_records", ["inputs"], unique=False)
