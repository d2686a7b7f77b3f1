"""Add connected devices with their measurements and tokens, workers' tasks, and what a job takes from another"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    for column in ("timer", "source", "preparation_key"):
        op.add_column("jobs", sa.Column(column, sa.Text(), nullable=True))
    op.create_index("ix_jobs_preparation_key", "jobs", ["preparation_key"])
    op.add_column("workers", sa.Column("tasks", sa.Text(), nullable=True))
    op.add_column("tokens", sa.Column("timer", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "devices",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("session", sa.Text(), nullable=False),
        sa.Column("hardware", sa.Text(), nullable=False),
        sa.Column("runtimes", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("lost_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_devices"),
    )
    op.create_table(
        "measurements",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("task_id", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("answer", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_measurements"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="fk_measurements_task_id", ondelete="CASCADE"),
    )
    op.create_index("ix_measurements_task_id", "measurements", ["task_id"])
