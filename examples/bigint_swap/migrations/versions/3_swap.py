"""Once the bigint column is full, makes it the primary key."""

from alembic import op

from bgops.alembic import ensure_finished

revision = "swap"
down_revision = "expand"


def upgrade():
    ensure_finished("events-id-big", verify=True)

    # The two scans block no writes. Each step can be repeated if a later one fails.
    with op.get_context().autocommit_block():
        op.execute("DROP INDEX CONCURRENTLY IF EXISTS events_id_big")
        op.execute("CREATE UNIQUE INDEX CONCURRENTLY events_id_big ON events (id_big)")
        op.execute("""
            ALTER TABLE events DROP CONSTRAINT IF EXISTS filled,
            ADD CONSTRAINT filled CHECK (id_big IS NOT NULL) NOT VALID
        """)
        op.execute("ALTER TABLE events VALIDATE CONSTRAINT filled")

    # The check spares SET NOT NULL its scan, so the table is locked only for changes to the catalog.
    op.execute("""
        ALTER TABLE events ALTER id_big SET NOT NULL, ALTER id_big SET DEFAULT nextval('events_id_seq');
        ALTER SEQUENCE events_id_seq AS bigint OWNED BY events.id_big;
        DROP FUNCTION events_copy_id CASCADE;
        ALTER TABLE events DROP CONSTRAINT filled, DROP COLUMN id;
        ALTER TABLE events RENAME id_big TO id;
        ALTER TABLE events ADD CONSTRAINT events_pkey PRIMARY KEY USING INDEX events_id_big
    """)


def downgrade():
    raise NotImplementedError("the ids may no longer fit an integer")
