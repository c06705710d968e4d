"""Migrations that land after an operation was queued, and between its batches."""

import pytest

from bgops.planning import kinds
from tests.support import counters, tenants, undoing
from tests.support.counters import counts, enqueue, field, ok
from tests.support.methods import METHODS
from tests.support.tenants import ONE_LEFT, sizes
from tests.support.undoing import KEEP

BUMP = "UPDATE t SET n = n + 1 WHERE id > 0"
UNRELATED = """
ALTER TABLE t ADD extra text DEFAULT 'x', ADD CHECK (n < 9), ALTER n SET STATISTICS 7; CREATE INDEX ON t (n);
ALTER TABLE t RENAME spare TO renamed; ALTER TABLE t DROP renamed; CREATE TABLE child (t bigint REFERENCES t);
CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TRIGGER pass BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION pass();
ALTER TABLE t ALTER n TYPE bigint"""


def half_done(db, statement, *options):
    db.cli("run", statement, "--batch-size", 10, "--canary", 20, *options)
    assert field(db, 1, "status") == "paused"


def go_on(db):
    ok(db, "resume", 1)
    db.cli("finalize", 1)
    return db.show(1)


def migrate_between_batches(db, statement, migration, *options):
    """The runner keeps its slot throughout, so only a batch's own check can notice the change."""
    enqueue(db, statement, "--batch-size", 5, "--sleep", "300ms", *options)
    runner = db.start("finalize", 1)
    counters.await_batch(db, 1)
    db.execute(migration)
    ok(db, "tune", 1, "--sleep", "off")
    runner.wait(60)
    return db.show(1)


@pytest.mark.parametrize("method", METHODS)
def test_an_unrelated_migration_is_passed_over(db, method):
    counters.create(db, rows=100)
    db.execute("ALTER TABLE t ADD spare int")
    shown = migrate_between_batches(db, BUMP, UNRELATED, "--method", method)
    assert (shown["status"], counts(db)) == ("finished", {1: 100})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("migration", "named"),
    [
        ("ALTER TABLE t RENAME n TO old; ALTER TABLE t ADD n int DEFAULT 0", "taken the name n"),
        ("ALTER TABLE t ALTER id TYPE numeric", "the column id of public.t"),
        ("ALTER TABLE t RENAME TO old; CREATE TABLE t AS TABLE old", "renamed to public.old"),
    ],
)
def test_a_change_to_what_it_depends_on_fails_it_before_another_batch_commits(db, method, migration, named):
    counters.create(db, rows=100)
    half_done(db, BUMP, "--method", method)
    db.execute(migration)
    before = counts(db)
    shown = go_on(db)
    assert (shown["status"], counts(db)) == ("failed", before)
    assert named in shown["error"]
    assert "public.t" in shown["error"]


@pytest.mark.parametrize("method", METHODS)
def test_a_column_that_is_added_between_batches_is_saved(db, method):
    counters.create(db, rows=100)
    adding = "ALTER TABLE t ADD note text; UPDATE t SET note = 'note ' || id; CREATE TABLE kept AS TABLE t"
    migrate_between_batches(db, "DELETE FROM t WHERE n = 0", adding, "--method", method, *KEEP)
    assert (field(db, 1, "status"), counts(db)) == ("finished", {})
    assert undoing.undo(db, 1) == []
    assert db.rows("TABLE kept EXCEPT TABLE t") == []
    assert db.value("SELECT count(*) FROM kept") > 0


def test_a_table_that_is_replaced_while_its_step_is_being_compiled_is_left_alone(db, monkeypatch):
    counters.create(db, rows=100)
    half_done(db, BUMP)
    db.execute("ALTER TABLE t ADD extra int")
    compile_again = kinds.compile_again

    def replacing_first(*arguments):
        db.execute(
            "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL); INSERT INTO t TABLE old"
        )
        return compile_again(*arguments)

    monkeypatch.setattr(kinds, "compile_again", replacing_first)
    assert (go_on(db)["status"], counts(db)) == ("failed", counts(db, "old"))


@pytest.mark.parametrize("method", ["list", "snapshot"])
def test_rows_are_not_found_by_a_key_that_is_no_longer_unique(db, method):
    counters.create(db, rows=40)
    db.execute("ALTER TABLE t ADD tenant int NOT NULL DEFAULT 1")
    enqueue(db, BUMP, "--method", method, "--batch-size", 5)
    db.execute("""ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (tenant, id);
                  INSERT INTO t SELECT id, 0, 2 FROM t""")
    ok(db, "finalize", 1)
    assert counts(db) == {1: 80}


def test_a_partition_that_lacks_the_key_of_the_others_fails_it(db):
    db.execute("""CREATE TABLE t (id int NOT NULL, day int NOT NULL, n int DEFAULT 0) PARTITION BY RANGE (day);
        CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (1) TO (2); CREATE UNIQUE INDEX ON t1 (id);
        INSERT INTO t SELECT generate_series(1, 40), 1""")
    enqueue(db, BUMP, "--batch-size", 1)
    db.execute(
        "CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (2) TO (3); INSERT INTO t VALUES (1, 2), (1, 2)"
    )
    assert (db.cli("finalize", 1).returncode, counts(db)) == (1, {0: 42})


def test_a_followed_column_whose_name_another_takes_fails_it(db):
    counters.create(db, rows=1)
    db.execute("""CREATE TABLE c (id int PRIMARY KEY, t bigint, other bigint); CREATE INDEX ON c (t);
        INSERT INTO c SELECT i, (i <= 50)::int, (i > 50)::int FROM generate_series(1, 100) i""")
    half_done(db, "DELETE FROM t WHERE id = 1", "--follow", "c.t=t.id")
    db.execute("ALTER TABLE c RENAME t TO was; ALTER TABLE c RENAME other TO t")
    assert "taken the name t" in go_on(db)["error"]


def test_varchar_may_become_text(db):
    counters.create(db, rows=100)
    db.execute("ALTER TABLE t ADD note varchar(5) DEFAULT 'a'")
    half_done(db, f"{BUMP} AND note = 'a'")
    db.execute("ALTER TABLE t ALTER note TYPE text")
    assert (go_on(db)["status"], counts(db)) == ("finished", {1: 100})


def changing_key(action):
    return f"""ALTER TABLE tasks DROP CONSTRAINT tasks_project_fkey{action};
               CREATE TABLE kept AS SELECT id FROM tasks"""


@pytest.mark.parametrize("is_started", [False, True])
@pytest.mark.parametrize("action", ["", ", ADD FOREIGN KEY (project) REFERENCES projects ON DELETE SET NULL"])
def test_a_cascade_keeps_the_children_of_a_key_that_no_longer_deletes(db, action, is_started):
    tenants.create(db)
    if is_started:
        migrate_between_batches(db, tenants.DELETE, changing_key(action), "--cascade")
    else:
        enqueue(db, tenants.DELETE, "--cascade")
        db.execute(changing_key(action))
        ok(db, "schedule")
    assert (field(db, 1, "status"), sizes(db)[:2]) == ("finished", ONE_LEFT[:2])
    assert db.rows("TABLE kept EXCEPT SELECT id FROM tasks") == []
    assert db.value("SELECT count(*) FROM kept") > 48


def test_a_cascade_stops_at_a_key_that_has_come_to_restrict(db):
    tenants.create(db)
    restricting = ", ADD CONSTRAINT keeps FOREIGN KEY (project) REFERENCES projects ON DELETE RESTRICT"
    shown = migrate_between_batches(db, tenants.DELETE, changing_key(restricting), "--cascade")
    assert (shown["status"], "keeps" in shown["error"]) == ("failed", True)
    assert db.rows("TABLE kept EXCEPT SELECT id FROM tasks") == []


def test_a_child_table_that_is_added_under_a_cascade_is_saved(db):
    tenants.create(db)
    adding = """
        CREATE TABLE files (id int PRIMARY KEY, project int REFERENCES projects ON DELETE CASCADE);
        INSERT INTO files SELECT id, id FROM projects; CREATE TABLE kept AS TABLE files"""
    migrate_between_batches(db, tenants.DELETE, adding, "--cascade", *KEEP)
    assert (sizes(db), db.value("SELECT count(*) FROM files")) == (ONE_LEFT, 4)
    assert undoing.undo(db, 1) == []
    assert undoing.rows(db, "files") == undoing.rows(db, "kept")


def test_a_batch_may_alter_its_own_table(db):
    counters.create(db, rows=30)
    db.execute("""
        CREATE FUNCTION widen() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN EXECUTE format('CREATE TABLE child_%s (t bigint REFERENCES t)', txid_current()); RETURN NULL; END $$;
        CREATE TRIGGER widen AFTER UPDATE ON t EXECUTE FUNCTION widen()""")
    ok(db, "run", BUMP, "--batch-size", 10)
    assert counts(db) == {1: 30}


TENANTS = """
CREATE SCHEMA a; CREATE TABLE a.t (id int PRIMARY KEY, n int); INSERT INTO a.t VALUES (1, 0), (2, 0);
CREATE SCHEMA b; CREATE TABLE b.t (LIKE a.t INCLUDING ALL); INSERT INTO b.t TABLE a.t;
CREATE TABLE a.keep AS SELECT 1 AS id; CREATE TABLE public.keep (id int)"""
EACH = ("--schemas", "[ab]")


def test_a_table_that_only_some_schemas_have_is_refused(db):
    db.execute(TENANTS)
    message = undoing.refusal(db, "run", "DELETE FROM t WHERE id NOT IN (TABLE keep)", *EACH)
    assert "has the table keep, but b does not" in message


def test_a_renamed_schema_fails_and_cannot_be_verified(db):
    db.execute(TENANTS)
    enqueue(db, "UPDATE t SET n = 1 WHERE n = 0", *EACH)
    db.execute("ALTER SCHEMA b RENAME TO c")
    ok(db, "schedule")
    assert "b.t was renamed to c.t" in db.show(1)["error"]
    assert db.cli("verify", 1).returncode == 2


def test_an_undo_passes_over_a_dropped_schema(db):
    db.execute(TENANTS)
    undoing.run(db, BUMP, *EACH)
    db.execute("DROP SCHEMA b CASCADE")
    assert undoing.undo(db, 1) == []
    assert counts(db, "a.t") == {0: 2}
