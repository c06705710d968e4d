"""Links that have a condition, or that have no foreign key."""

import json

import pytest

from tests.support import tenants, undoing
from tests.support.counters import ok
from tests.support.oracle import refusal
from tests.support.tenants import DELETE

NOTES = """
CREATE TABLE notes (id int PRIMARY KEY, subject_type text, subject_id int); CREATE INDEX
    ON notes (subject_type, subject_id);
INSERT INTO notes SELECT i, (ARRAY['Project', 'Tenant', 'User'])[i % 3 + 1], i / 3 FROM generate_series(3, 26) i;
CREATE TABLE visits (tenant_id int, project_id text, other_id int)"""
TO_PROJECTS = "notes.subject_id=projects.id WHERE notes.subject_type = 'Project'"
TO_TENANTS = "notes.subject_id=tenants.id where subject_type IN ('Tenant') AND id > 0"


@pytest.fixture(autouse=True)
def _tables(db):
    tenants.create(db)
    db.execute(NOTES)


def test_only_the_children_that_meet_the_condition_go(db):
    before = undoing.rows(db, "notes")
    done = db.cli(
        "run", DELETE, "--follow", TO_PROJECTS, "--follow", TO_TENANTS, "--batch-size", 3, *undoing.KEEP
    )
    assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
    gone = {row[1:] for row in set(before) - set(undoing.rows(db, "notes"))}
    assert gone == {("Tenant", 1), *(("Project", n) for n in range(1, 5))}
    ok(db, "verify", 1)
    assert undoing.undo(db, 1) == []
    assert undoing.rows(db, "notes") == before


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("", "WHERE subject_type ="),
        (" WHERE closed", "only columns of notes"),
        (" WHERE id IN (SELECT 1)", "no subquery"),
    ],
)
def test_a_polymorphic_link_needs_a_condition_on_its_own_row(db, condition, cause):
    assert cause in refusal(db, "run", DELETE, "--follow", f"notes.subject_id=projects.id{condition}")


def test_plan_lists_the_columns_that_look_like_links(db):
    def hints(*options):
        return json.loads(ok(db, "plan", DELETE, "--json", *options))["possible_links"]

    expected = ["visits.tenant_id=tenants.id", "notes.subject_id=tenants.id WHERE subject_type = '...'"]
    assert hints() == hints("--cascade") == expected
    assert hints("--follow", expected[0]) == expected[1:]
    assert expected[0] in ok(db, "plan", DELETE, "--cascade")
