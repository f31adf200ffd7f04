"""Keys, usage, files, batches and responses."""

from functools import partial

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

required = partial(sa.Column, nullable=False)
primary = partial(sa.Column, primary_key=True)


def upgrade() -> None:
    op.create_table(
        "api_keys",
        primary("name", sa.Text),
        required("digest", sa.LargeBinary),
        required("owner", sa.Text),
        required("admin", sa.Boolean),
        required("models", sa.JSON),
        required("weight", sa.Integer),
        sa.Column("cache_group", sa.Text),
        *(sa.Column(f"{unit}_per_minute", sa.BigInteger) for unit in ("requests", "tokens")),
        *(required(f"{at}_at", sa.Double) for at in ("requests_full", "tokens_full", "created")),
        sa.Column("revoked_at", sa.Double),
    )
    op.create_table(
        "usage",
        primary("day", sa.Date),
        *(primary(name, sa.Text) for name in ("key", "model", "gateway")),
        *(required(n, sa.BigInteger) for n in ("requests", "prompt_tokens", "completion_tokens")),
    )
    op.create_table(
        "files",
        primary("id", sa.Text),
        required("owner", sa.Text, index=True),
        *(required(name, sa.Text) for name in ("filename", "purpose")),
        required("bytes", sa.BigInteger),
        required("is_whole", sa.Boolean),
        required("created_at", sa.Double),
        required("expires_at", sa.Double, index=True),
    )
    op.create_table(
        "file_chunks",
        primary("file_id", sa.Text, sa.ForeignKey("files.id", ondelete="CASCADE")),
        primary("number", sa.Integer),
        required("data", sa.LargeBinary),
    )
    op.create_table(
        "batches",
        primary("id", sa.Text),
        required("owner", sa.Text, index=True),
        *(required(name, sa.Text) for name in ("endpoint", "input_file_id")),
        *(sa.Column(name, sa.JSON) for name in ("metadata", "errors")),
        *(required(name, sa.Double) for name in ("output_seconds", "created_at", "expires_at")),
        *(sa.Column(f"{at}_at", sa.Double) for at in ("in_progress", "cancelling", "finalizing")),
        sa.Column("ended_at", sa.Double, index=True),
        *(required(name, sa.Integer) for name in ("total", "completed", "failed")),
        *(required(n, sa.BigInteger) for n in ("prompt_tokens", "completion_tokens", "bytes")),
        *(sa.Column(n, sa.Text) for n in ("outcome", "model", "output_file_id", "error_file_id")),
        sa.Column("lease", sa.Text),
        required("leased_until", sa.Double),
    )
    op.create_table(
        "batch_results",
        primary("batch_id", sa.Text, sa.ForeignKey("batches.id", ondelete="CASCADE")),
        primary("line", sa.Integer),
        required("failed", sa.Boolean),
        required("data", sa.LargeBinary),
    )
    op.create_table(
        "responses",
        *(primary(name, sa.Text) for name in ("owner", "id")),
        required("bytes", sa.BigInteger),
        required("expires_at", sa.Double, index=True),
        *(required(name, sa.LargeBinary) for name in ("input", "response")),
        sa.Index("ix_responses_by_age", "owner", "expires_at", "bytes"),
    )
