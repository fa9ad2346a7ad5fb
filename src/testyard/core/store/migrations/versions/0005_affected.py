"""What each unit of a stage used, the trees that it used them in, why it ran, and the misses."""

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
    op.create_table(
        "run_variables",
        sa.Column("run", sa.Integer(), sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("stamps", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "unit_choices",
        sa.Column("run", sa.Integer(), sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("stage", sa.Text(), primary_key=True),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "misses",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("repository", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.Column("test", sa.Text(), nullable=False),
        sa.Column("run", sa.Integer(), sa.ForeignKey("runs.id"), nullable=False),
        sa.Column("passed_in", sa.Integer(), nullable=False),
        sa.Column("found", sa.Double(), nullable=False),
        sa.Column("cleared", sa.Double()),
        sa.Column("cleared_by", sa.Text()),
    )
    op.create_index(op.f("ix_misses_run"), "misses", ["run"], unique=False)
