"""A batch tells the lines that it gave up from those that failed."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("batches", sa.Column("unanswered", sa.Integer))
