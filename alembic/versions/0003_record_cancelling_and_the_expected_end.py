"""Record when a job was told to stop, and when it is expected to end"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("cancelled_at", sa.Double(), nullable=True))
    op.add_column("jobs", sa.Column("expected_end", sa.Double(), nullable=True))
