"""The readable definition of the schema, and the rules that the schema itself keeps."""

import psycopg
import pytest

from tests.support import schema_file


def test_the_schema_file_is_what_the_migrations_make():
    assert schema_file.PATH.read_text() == schema_file.generate(), "run: make schema"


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

    assert db.value("SELECT bgops.set_status(1, 3)") is False
    assert db.show(1)["status"] == "queued"
