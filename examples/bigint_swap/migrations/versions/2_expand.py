"""Adds a bigint column. A trigger fills it in new rows, and bgops in the old ones."""

import sqlalchemy as sa
from alembic import op

from bgops.alembic import enqueue, forget

revision = "expand"
down_revision = "start"


def upgrade():
    op.add_column("events", sa.Column("id_big", sa.BigInteger))
    op.execute("""
        CREATE FUNCTION events_copy_id() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.id_big := NEW.id; RETURN NEW; END';
        CREATE TRIGGER copy_id BEFORE INSERT OR UPDATE ON events
        FOR EACH ROW EXECUTE FUNCTION events_copy_id()
    """)
    enqueue("UPDATE events SET id_big = id WHERE id_big IS NULL", name="events-id-big")


def downgrade():
    forget("events-id-big")
    op.execute("DROP FUNCTION events_copy_id CASCADE")
    op.drop_column("events", "id_big")
