"""The tables of files and batches."""

from typing import Final

import sqlalchemy as sa

from triton_vllm_gateway.store.tables import METADATA, deployment_column, primary, required

files: Final = sa.Table(
    "files",
    METADATA,
    primary("id", sa.Text),
    required("owner", sa.Text, index=True),
    deployment_column(),
    required("filename", sa.Text),
    required("purpose", sa.Text),
    required("bytes", sa.BigInteger),
    required("is_whole", sa.Boolean),
    required("created_at", sa.Double),
    required("expires_at", sa.Double, index=True),
)

file_chunks: Final = sa.Table(
    "file_chunks",
    METADATA,
    primary("file_id", sa.Text, sa.ForeignKey("files.id", ondelete="CASCADE")),
    primary("number", sa.Integer),
    required("data", sa.LargeBinary),
)

batches: Final = sa.Table(
    "batches",
    METADATA,
    primary("id", sa.Text),
    required("owner", sa.Text, index=True),
    deployment_column(),
    sa.Column("fingerprints", sa.JSON),  # of the weights that may answer it, as in `Caller`
    required("endpoint", sa.Text),
    required("input_file_id", sa.Text),
    sa.Column("metadata", sa.JSON),
    required("output_seconds", sa.Double),
    required("created_at", sa.Double),
    required("expires_at", sa.Double),
    sa.Column("in_progress_at", sa.Double),
    sa.Column("cancelling_at", sa.Double),
    sa.Column("finalizing_at", sa.Double),
    sa.Column("ended_at", sa.Double, index=True),
    sa.Column(
        "outcome", sa.Text
    ),  # the status that it ends with, chosen before its files are written
    sa.Column("errors", sa.JSON),
    sa.Column("model", sa.Text),
    required("total", sa.Integer),
    required("completed", sa.Integer),
    required("failed", sa.Integer),
    sa.Column("unanswered", sa.Integer),  # when it ended early. They count as failed too
    required("prompt_tokens", sa.BigInteger),
    required("completion_tokens", sa.BigInteger),
    required("bytes", sa.BigInteger),  # of its results, until they are files
    sa.Column("output_file_id", sa.Text),
    sa.Column("error_file_id", sa.Text),
    sa.Column("lease", sa.Text),
    required("leased_until", sa.Double),
)

batch_results: Final = sa.Table(
    "batch_results",
    METADATA,
    primary("batch_id", sa.Text, sa.ForeignKey("batches.id", ondelete="CASCADE")),
    primary("line", sa.Integer),
    required("failed", sa.Boolean),
    required("data", sa.LargeBinary),
)
