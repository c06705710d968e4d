"""A table whose integer ids will run out."""

import sqlalchemy as sa
from alembic import op

from bgops.alembic import install

revision = "start"
down_revision = None


def upgrade():
    install()
    op.create_table("events", sa.Column("id", sa.Integer, primary_key=True), sa.Column("body", sa.Text))


def downgrade():
    op.drop_table("events")
