"""Alembic's migrations. A gateway or `llm-gateway keys` applies them as it opens a database."""

from pathlib import Path
from typing import Final

from sqlalchemy import Connection, inspect, text

NEWEST: Final = "0004"
VERSION_TABLE: Final = "triton_vllm_version"
"""Not Alembic's usual one, which another application in the database may have."""
TABLES: Final = {"api_keys", "usage", "files", "file_chunks", "batches", "batch_results"}
TABLES.update(("responses", "response_items", "admin_changes", "aliases"))
TABLES.update(("adapter_versions", "adapter_pieces"))

_FIRST_TABLES: Final = {"alembic_version", "api_keys", "batch_results", "file_chunks", "responses"}
"""Revision 0001 kept its version in Alembic's usual table, and is known by those beside it."""

_LOCK: Final = 0x74766C6C  # any number that no other program locks


class SchemaError(Exception):
    pass


def is_current(db: Connection) -> bool:
    """Asked without Alembic, which is slow to import."""
    if not inspect(db).has_table(VERSION_TABLE):
        return False
    version = db.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")) or ""
    if version > NEWEST:
        raise SchemaError(f"its schema {version!r} is of a newer release; upgrade this one")
    return version == NEWEST


def upgrade(db: Connection) -> None:
    """Gateways that start together take turns. In SQLite, the transaction itself is the lock."""
    from alembic import command
    from alembic.config import Config

    if db.dialect.name == "postgresql":
        db.execute(text(f"SELECT pg_advisory_xact_lock({_LOCK})"))
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    tables = set(inspect(db).get_table_names())
    if VERSION_TABLE not in tables:
        if tables >= _FIRST_TABLES:
            command.stamp(config, "0001")
            db.execute(text("DROP TABLE alembic_version"))
        elif taken := tables & TABLES:
            raise SchemaError(
                f"its table {min(taken)!r} is another application's; give the gateway a database "
                "or schema of its own"
            )
    command.upgrade(config, "head")
