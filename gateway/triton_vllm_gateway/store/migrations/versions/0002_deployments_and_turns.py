"""Rows belong to a deployment, batches name their weights, and a response holds only its turn."""

import json
import zlib
from functools import partial

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

required = partial(sa.Column, nullable=False)
primary = partial(sa.Column, primary_key=True)


def upgrade() -> None:
    for table in ("usage", "files", "batches", "responses"):
        op.add_column(table, required("deployment", sa.Text, server_default=""))
    op.add_column("batches", sa.Column("fingerprints", sa.JSON))
    op.add_column("responses", sa.Column("previous_id", sa.Text))
    op.add_column("responses", required("successors", sa.Integer, server_default="0"))
    op.add_column("responses", required("conversation_bytes", sa.BigInteger, server_default="0"))
    items = op.create_table(
        "response_items",
        *(primary(name, sa.Text) for name in ("owner", "id")),
        required("response_id", sa.Text),
        sa.ForeignKeyConstraint(
            ["owner", "response_id"], ["responses.owner", "responses.id"], ondelete="CASCADE"
        ),
        sa.Index("ix_response_items_by_response", "owner", "response_id"),
    )
    _index_responses(items)


def _index_responses(items: sa.Table) -> None:
    """Those stored so far each hold their whole conversation, and so follow no other."""
    db, seen = op.get_bind(), set()
    one = "WHERE owner = :owner AND id = :id"
    for owner, id in db.execute(sa.text("SELECT owner, id FROM responses")).all():
        key = {"owner": owner, "id": id}
        row = db.execute(sa.text(f"SELECT input, response FROM responses {one}"), key).one()
        input, response = map(zlib.decompress, row)
        size = {"size": len(input) + len(response)}
        db.execute(sa.text(f"UPDATE responses SET conversation_bytes = :size {one}"), key | size)
        for item in json.loads(response)["output"]:
            if "id" in item and (owner, item["id"]) not in seen:
                seen.add((owner, item["id"]))
                db.execute(items.insert(), {"owner": owner, "id": item["id"], "response_id": id})
