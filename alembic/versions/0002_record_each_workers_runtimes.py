"""Record each worker's runtimes"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # Every worker before this revision had these two.
    earlier = '{"onnxruntime": null, "torch": null}'
    op.add_column("workers", sa.Column("runtimes", sa.Text(), nullable=False, server_default=earlier))
