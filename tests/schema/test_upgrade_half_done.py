"""Work that the second release left half done ends right after the upgrade, and is undone right."""

from dataclasses import dataclass

import pytest

from tests.support import counters, reconciling, tenants, undoing
from tests.support.counters import field, ok
from tests.support.fixtures.releases import only
from tests.support.oracle import contents
from tests.support.undoing import KEEP

pytestmark = only("0002")

TABLES = """
CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, note text);
INSERT INTO t SELECT i, i, 'note ' || i FROM generate_series(1, 60) i;
CREATE TABLE keyless AS TABLE t; CREATE TABLE archive (LIKE t INCLUDING ALL);
CREATE TABLE tree (id int PRIMARY KEY, parent int REFERENCES tree); CREATE INDEX ON tree (parent);
INSERT INTO tree SELECT i, nullif(i / 2, 0) FROM generate_series(1, 60) i;
CREATE TABLE notes (id int PRIMARY KEY, tenant int); CREATE INDEX ON notes (tenant);
INSERT INTO notes SELECT i, 1 + i % 2 FROM generate_series(1, 20) i;
CREATE SCHEMA one; CREATE TABLE one.u (LIKE t INCLUDING ALL); INSERT INTO one.u TABLE t;
CREATE SCHEMA two; CREATE TABLE two.u (LIKE t INCLUDING ALL); INSERT INTO two.u TABLE t"""
HANDLER = """
import bgops

@bgops.handler(table="t", where="id > 5")
def bump(batch, *, by: int):
    return batch.execute("UPDATE t SET n = n + %s WHERE :batch", [by])
"""


@dataclass(frozen=True)
class Work:
    words: tuple[str, ...]
    plain: str | None = None  # what PostgreSQL is to run, if not the first word
    stops_after: int = 20


WORK = {
    "range": Work(("UPDATE t SET n = n + 1 WHERE id % 7 > 0", *KEEP)),
    "list": Work(("UPDATE t SET n = n + 1 WHERE id % 7 > 0", "--method", "list", *KEEP)),
    "snapshot": Work(
        ("UPDATE t SET n = n + s.most FROM (SELECT max(n) AS most FROM t) s WHERE note > ''", *KEEP)
    ),
    "no key": Work(("DELETE FROM keyless WHERE n % 7 > 0", *KEEP)),
    "copy": Work(("INSERT INTO archive SELECT max(id), sum(n), note FROM t GROUP BY note", *KEEP)),
    "move": Work(
        ("WITH gone AS (DELETE FROM t WHERE n > 3 RETURNING *) INSERT INTO archive TABLE gone", *KEEP)
    ),
    "children first": Work(("DELETE FROM tree WHERE id > 1", *KEEP)),
    "cascade": Work((tenants.DELETE, "--cascade", *KEEP)),
    "cascade read once": Work(
        ("DELETE FROM tenants WHERE id IN (SELECT tenant FROM projects WHERE id = 1)", "--cascade", *KEEP)
    ),
    "followed": Work(
        (tenants.DELETE, "--follow", "notes.tenant=tenants.id", *KEEP),
        f"DELETE FROM notes WHERE tenant = 1; {tenants.DELETE}",
    ),
    "script": Work(
        (
            "UPDATE t SET n = n + 1; UPDATE t SET n = n * (SELECT max(n) FROM t); DELETE FROM t WHERE id > 50",
            *KEEP,
        ),
        stops_after=80,
    ),
    "schemas": Work(
        ("UPDATE u SET n = n + 1", "--schemas", "[ot]??", *KEEP),
        "UPDATE one.u SET n = n + 1; UPDATE two.u SET n = n + 1",
    ),
    "handler": Work(("--handler", "bump", "--arg", "by=3"), "UPDATE t SET n = n + 3 WHERE id > 5"),
}


@pytest.fixture
def db(old_db):
    old_db.execute(TABLES)
    tenants.create(old_db)
    (old_db.folder / "application.py").write_text(HANDLER)
    (old_db.folder / "bgops.toml").write_text('imports = ["application"]\n[databases.main]')
    return old_db


def rows(db):
    with db.session() as connection:
        return contents(connection)


def result_of(db, statement):
    with db.session() as connection, connection.transaction(force_rollback=True):
        connection.execute(statement)
        return contents(connection)


def go_on(db, operation):
    ok(db, "resume", operation)
    return db.cli("finalize", operation)


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_it_ends_as_the_plain_statement_and_is_undone(old, db, work):
    before, expected = rows(db), result_of(db, work.plain or work.words[0])
    old.bgops(db, "run", *work.words, "--batch-size", 5, "--canary", work.stops_after)
    assert field(db, 1, "status") == "paused"
    assert before != rows(db) != expected

    ok(db, "install")
    assert counters.enqueue(db, *work.words) == 1
    assert go_on(db, 1).returncode == 0
    assert rows(db) == expected
    if KEEP[0] in work.words:
        assert undoing.undo(db, 1) == []
        assert rows(db) == before


def test_an_undo_goes_on_with_its_conflicts(old, db):
    before = rows(db)
    old.ok(db, "run", tenants.DELETE, "--cascade", "--batch-size", 5, *KEEP)
    old.ok(db, "run", "UPDATE t SET n = n + 1", *KEEP)
    db.execute("UPDATE t SET n = 0 WHERE id IN (1, 59)")
    for operation in (1, 2):
        old.bgops(db, "undo", operation, "--batch-size", 5, "--canary", 20)
    assert counters.statuses(db)[2:] == ["paused", "paused"]

    ok(db, "install")
    assert (go_on(db, 3).returncode, go_on(db, 4).returncode) == (0, 1)
    assert sorted(db.show(4)["bad_keys"]) == [["1"], ["59"]]
    assert undoing.undo(db, 2, "--force") == []
    assert rows(db) == before


def test_a_sweep_goes_on(old, old_db):
    db = old_db
    reconciling.fill(db, users=50)
    reconciling.declare(db)
    db.execute("UPDATE access SET level = 0")
    old.ok(db, "reconcile", "access", "--batch-size", 1, "--sleep", "100ms")
    runner = old.start(db, "schedule", "--loop")
    counters.await_batch(db, 1)
    runner.terminate()
    assert (runner.wait(30), field(db, 1, "status")) == (0, "queued")

    ok(db, "install")
    counters.hurry(db, 1)
    reconciling.schedule(db)
    assert (field(db, 1, "status"), reconciling.wrong_rows(db)) == ("finished", [])
