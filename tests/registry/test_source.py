"""Removals and marks that meet the registration of a source, or a change to it."""

import pytest

from tests.support import Database, wait_until
from tests.support.registries import Files

WAITING = """
    SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
UNAPPLIED = "EXISTS (SELECT FROM bgops.marks WHERE id > 0)"


def with_source(db: Database) -> Files:
    db.execute("CREATE TABLE files (id int PRIMARY KEY); INSERT INTO files VALUES (1), (2), (3)")
    return Files(db, source="files.id")


def stop_registration(files: Files, when: str) -> None:
    """Its first batch takes its snapshot, and then waits before or after it inserts item 2."""
    files.db.cluster.execute(f"ALTER DATABASE {files.db.name} SET deadlock_timeout = '4s'")
    files.connection.execute(f"""
        CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';
        CREATE TRIGGER gate {when} INSERT ON items FOR EACH ROW WHEN (NEW.id = 2 AND NEW.priority = 1)
            EXECUTE FUNCTION gate();
        SELECT pg_advisory_lock(1)""")


def wait_for_the_end(files: Files) -> None:
    files.wait_until("status = 'finished' FROM bgops.operations")
    files.wait_until_done()


@pytest.mark.parametrize("when", ["BEFORE", "AFTER"])
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_removal_during_a_batch_of_the_registration_holds_until_a_later_mark(
    db: Database, when: str, comes_back: bool
) -> None:
    files = with_source(db)
    stop_registration(files, when)
    with files.running():
        wait_until(lambda: db.value(WAITING), "the registration's insert")
        db.execute("DELETE FROM files WHERE id = 2")
        files.remove(2)
        files.wait_until(f"NOT {UNAPPLIED}")
        if comes_back:
            files.mark(2)
        files.connection.execute("SELECT pg_advisory_unlock(1)")
        wait_for_the_end(files)
    expected = {1, 2, 3} if comes_back else {1, 3}
    assert (set(files.column("state")), set(files.sync.calls)) == (expected, expected)


def test_a_removal_before_the_registration_reaches_the_key_holds(db: Database) -> None:
    files = with_source(db)
    files.remove(2)
    files.schedule()
    assert (files.column("state"), files.sync.counts) == ({1: 2, 3: 2}, {1: 1, 3: 1})
    assert db.rows("TABLE bgops.marks") == []


def test_a_removal_does_not_wait_for_a_paused_registration_and_is_forgotten_with_it(db: Database) -> None:
    files = with_source(db)
    db.cli("pause", "--all")
    files.schedule()
    db.cli("pause", 1)
    db.cli("resume", "--all")
    db.execute("INSERT INTO items (id, state) VALUES (2, 2)")
    files.remove(2)
    files.schedule()
    assert (files.column("state"), db.value("SELECT count(*) FROM bgops.marks")) == ({}, 1)
    db.cli("cancel", 1)
    files.schedule()
    assert db.rows("TABLE bgops.marks") == []


def test_a_mark_that_waits_for_a_source_row_gives_way_to_the_application(db: Database) -> None:
    db.execute("CREATE TABLE files (id int PRIMARY KEY); INSERT INTO files VALUES (1), (2)")
    files, application = Files(db), db.connect(autocommit=False)
    db.execute("""
        ALTER TABLE items ADD FOREIGN KEY (id) REFERENCES files;
        INSERT INTO items (id, state) VALUES (1, 2);
        CREATE SEQUENCE rounds;
        CREATE FUNCTION count_round() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM nextval(''rounds''); RETURN NULL; END';
        CREATE TRIGGER count_round BEFORE INSERT ON items EXECUTE FUNCTION count_round()""")
    application.execute("SELECT FROM files WHERE id = 2 FOR UPDATE")
    files.mark([1, 2])
    with files.running():
        files.wait_until("is_called FROM rounds")
        application.execute("SET LOCAL lock_timeout = '900ms'; SELECT FROM items WHERE id = 1 FOR UPDATE")
        application.commit()
        files.wait_until_done()
    assert files.sync.counts == {1: 1, 2: 1}
