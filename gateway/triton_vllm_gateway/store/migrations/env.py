"""Alembic runs this file, within the transaction of `upgrade`."""

from alembic import context

from triton_vllm_gateway.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
