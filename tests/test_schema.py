"""The readable definition of the tables, and the rules that the schema itself keeps."""

import psycopg
import pytest
import sqlalchemy as sa

from bgops.store.tables import metadata

DESCRIBE = """
    WITH own AS (
        SELECT oid, relname FROM pg_class
        WHERE relnamespace = 'bgops'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition
          AND relname <> 'alembic_version')
    SELECT relname, concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, pg_get_expr(adbin, adrelid))
    FROM own JOIN pg_attribute ON attrelid = own.oid AND attnum > 0
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT relname, conname || ' ' || pg_get_constraintdef(c.oid) FROM own JOIN pg_constraint c ON conrelid = own.oid
    UNION ALL
    SELECT relname, pg_get_indexdef(indexrelid) FROM own JOIN pg_index ON indrelid = own.oid
    UNION ALL
    SELECT relname, pg_get_partkeydef(oid) FROM own
"""


def test_the_migrations_make_exactly_the_tables_that_the_metadata_describes(db, bare_db):
    bare_db.execute("CREATE SCHEMA bgops")
    for (name,) in db.rows("SELECT sequencename FROM pg_sequences WHERE schemaname = 'bgops'"):
        bare_db.execute(f"CREATE SEQUENCE bgops.{name}")
    engine = sa.create_engine(
        bare_db.url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
    )
    metadata.create_all(engine)

    migrated = set(db.rows(DESCRIBE))
    assert migrated == set(bare_db.rows(DESCRIBE))
    assert ("background_operation_workers", "LIST (partition)") in migrated
    assert ("background_operation_jobs", "LIST (partition)") in migrated


@pytest.mark.parametrize(
    ("change", "constraint"),
    [
        ("status = 3, due_at = NULL", "operation_ended_has_a_time"),
        ("status = 2", "operation_held_has_an_end"),
        ("status = 1", "operation_is_due_only_if_queued_or_held"),
        ("due_at = NULL", "operation_queued_is_due_or_blocked"),
    ],
)
def test_a_status_cannot_disagree_with_its_times(db, change, constraint):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)")
    assert db.cli("enqueue", "UPDATE t SET n = 1").returncode == 0

    with pytest.raises(psycopg.errors.CheckViolation, match=constraint):
        db.execute(f"UPDATE bgops.background_operation_workers SET {change}")


def test_a_transition_that_the_table_does_not_list_changes_nothing(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)")
    assert db.cli("enqueue", "UPDATE t SET n = 1").returncode == 0

    assert db.value("SELECT bgops.transition(1, 3)") is False
    assert db.show(1)["status"] == "queued"
