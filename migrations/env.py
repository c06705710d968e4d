"""Runs bgops's own revisions. `bgops install` supplies the connection, inside a transaction."""

from alembic import context

if context.is_offline_mode():
    context.configure(
        dialect_name="postgresql", dialect_opts={"paramstyle": "named"}, version_table_schema="bgops"
    )
else:
    context.configure(connection=context.config.attributes["connection"], version_table_schema="bgops")
context.run_migrations()
