"""Runs bgops's own revisions. `bgops install` supplies the connection, inside a transaction."""

from alembic import context

connection = context.config.attributes.get("connection")
context.configure(
    connection=connection,
    dialect_name="postgresql",
    dialect_opts={"paramstyle": "named"},
    version_table_schema="bgops",
)
context.run_migrations()
