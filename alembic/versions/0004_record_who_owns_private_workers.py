"""Record which private server a worker or a job belongs to"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table in ("workers", "jobs"):
        op.add_column(table, sa.Column("owner", sa.Text(), nullable=True))
