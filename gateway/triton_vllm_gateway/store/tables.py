"""The tables as they are today. A change here needs a migration.

Times are seconds since 1970. An `owner` is a `Key.owner`. A row with an empty `deployment` is
common to all the gateways of its database.
"""

from functools import partial
from typing import Final

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Date,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.dialects import postgresql, sqlite

METADATA: Final = MetaData()

_required = partial(Column, nullable=False)
_primary = partial(Column, primary_key=True)
_deployment = partial(_required, "deployment", Text, server_default="")

keys: Final = Table(
    "api_keys",
    METADATA,
    _primary("name", Text),
    _required("digest", LargeBinary),
    _required("owner", Text),
    _required("admin", Boolean),
    _required("models", JSON),
    _required("weight", Integer),
    Column("cache_group", Text),
    Column("requests_per_minute", BigInteger),
    Column("tokens_per_minute", BigInteger),
    _required("requests_full_at", Double),
    _required("tokens_full_at", Double),
    _required("created_at", Double),
    Column("revoked_at", Double),
)

# Each run of a gateway writes its own totals, so a write that is repeated counts nothing twice.
usage: Final = Table(
    "usage",
    METADATA,
    _primary("day", Date),
    _primary("key", Text),
    _primary("model", Text),
    _primary("gateway", Text),
    _deployment(),
    _required("requests", BigInteger),
    _required("prompt_tokens", BigInteger),
    _required("completion_tokens", BigInteger),
)

files: Final = Table(
    "files",
    METADATA,
    _primary("id", Text),
    _required("owner", Text, index=True),
    _deployment(),
    _required("filename", Text),
    _required("purpose", Text),
    _required("bytes", BigInteger),
    _required("is_whole", Boolean),
    _required("created_at", Double),
    _required("expires_at", Double, index=True),
)

file_chunks: Final = Table(
    "file_chunks",
    METADATA,
    _primary("file_id", Text, ForeignKey("files.id", ondelete="CASCADE")),
    _primary("number", Integer),
    _required("data", LargeBinary),
)

batches: Final = Table(
    "batches",
    METADATA,
    _primary("id", Text),
    _required("owner", Text, index=True),
    _deployment(),
    Column("fingerprints", JSON),  # of the weights that may answer it, as in `Caller`
    _required("endpoint", Text),
    _required("input_file_id", Text),
    Column("metadata", JSON),
    _required("output_seconds", Double),
    _required("created_at", Double),
    _required("expires_at", Double),
    Column("in_progress_at", Double),
    Column("cancelling_at", Double),
    Column("finalizing_at", Double),
    Column("ended_at", Double, index=True),
    Column("outcome", Text),  # the status that it ends with, chosen before its files are written
    Column("errors", JSON),
    Column("model", Text),
    _required("total", Integer),
    _required("completed", Integer),
    _required("failed", Integer),
    _required("prompt_tokens", BigInteger),
    _required("completion_tokens", BigInteger),
    _required("bytes", BigInteger),  # of its results, until they are files
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("lease", Text),
    _required("leased_until", Double),
)

batch_results: Final = Table(
    "batch_results",
    METADATA,
    _primary("batch_id", Text, ForeignKey("batches.id", ondelete="CASCADE")),
    _primary("line", Integer),
    _required("failed", Boolean),
    _required("data", LargeBinary),
)

responses: Final = Table(
    "responses",
    METADATA,
    _primary("owner", Text),
    _primary("id", Text),
    _required("bytes", BigInteger),
    _required("expires_at", Double, index=True),
    _deployment(),
    Column("previous_id", Text),  # the response whose conversation comes before `input`
    _required("successors", Integer, server_default="0"),  # those that name it so
    _required("conversation_bytes", BigInteger, server_default="0"),  # unpacked, up to its end
    _required("input", LargeBinary),
    _required("response", LargeBinary),
    Index("ix_responses_by_age", "owner", "expires_at", "bytes"),
)


response_items: Final = Table(
    "response_items",
    METADATA,
    _primary("owner", Text),
    _primary("id", Text),
    _required("response_id", Text),  # whose output has it
    ForeignKeyConstraint(
        ["owner", "response_id"], ["responses.owner", "responses.id"], ondelete="CASCADE"
    ),
    Index("ix_response_items_by_response", "owner", "response_id"),
)


def insert_new(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that leaves a row with the same primary key as it is."""
    return _insert(db, table).on_conflict_do_nothing()


def _insert(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def upsert(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that replaces the row with the same primary key."""
    insert = _insert(db, table)
    rest = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=rest)
