"""Alembic's migrations. A gateway or `llm-gateway keys` applies them as it opens a database."""

from pathlib import Path
from typing import Final

from sqlalchemy import Connection, inspect, text

NEWEST: Final = "0001"

_LOCK: Final = 0x74766C6C  # any number that no other program locks


class NewerSchemaError(Exception):
    pass


def is_current(db: Connection) -> bool:
    """Asked without Alembic, which is slow to import."""
    if not inspect(db).has_table("alembic_version"):
        return False
    version = db.scalar(text("SELECT version_num FROM alembic_version")) or ""
    if version > NEWEST:
        raise NewerSchemaError(f"its schema {version!r} is of a newer release; upgrade this one")
    return version == NEWEST


def upgrade(db: Connection) -> None:
    """Gateways that start together take turns. In SQLite, the transaction itself is the lock."""
    from alembic import command
    from alembic.config import Config

    if db.dialect.name == "postgresql":
        db.execute(text(f"SELECT pg_advisory_xact_lock({_LOCK})"))
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
