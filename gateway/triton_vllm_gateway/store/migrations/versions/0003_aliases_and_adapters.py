"""Keys get a monthly budget and an end, and aliases, adapters and their changes are stored."""

from functools import partial

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

required = partial(sa.Column, nullable=False)
primary = partial(sa.Column, primary_key=True)


def upgrade() -> None:
    op.add_column("api_keys", sa.Column("tokens_per_month", sa.BigInteger))
    op.add_column("api_keys", sa.Column("expires_at", sa.Double))
    op.create_table(
        "admin_changes",
        primary("id", sa.Text),
        required("at", sa.Double),
        *(required(name, sa.Text) for name in ("key", "change")),
    )
    op.create_table(
        "aliases",
        *(primary(name, sa.Text) for name in ("name", "deployment")),
        *(required(name, sa.JSON) for name in ("targets", "fallbacks")),
    )
    op.create_table(
        "adapter_versions",
        primary("id", sa.Text),
        required("deployment", sa.Text, server_default=""),
        *(required(name, sa.Text) for name in ("model", "name", "state", "key")),
        required("number", sa.Integer),
        required("sizes", sa.JSON),
        required("changed_at", sa.Double),
    )
    op.create_table(
        "adapter_pieces",
        primary("version", sa.Text, sa.ForeignKey("adapter_versions.id", ondelete="CASCADE")),
        primary("file", sa.Text),
        primary("number", sa.Integer),
        required("data", sa.LargeBinary),
    )
