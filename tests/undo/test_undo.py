"""What can be undone, for how long, by whom, and what an undo means for other operations."""

import csv
import io
from datetime import datetime, timedelta

import pytest

from tests.support import counters, dumps, wait_until
from tests.support.counters import ok
from tests.support.undoing import FAMILY, KEEP, TABLE, changes, refusal, rows, run, undo

ADD = "UPDATE t SET n = n + 100"
EXPIRE = "UPDATE bgops.undo_records SET expires_at = now()"


def saved_chunks(db):
    return db.value("SELECT count(*) FROM bgops.saved_rows")


def start_slow_undo(db, operation):
    command = db.start("undo", operation, "--batch-size", 1, "--sleep", "50ms")
    wait_until(lambda: counters.field(db, operation + 1, "batches"), "a batch of the undo")
    return command


@pytest.mark.parametrize("status", ["paused", "failed", "cancelled"])
def test_an_unfinished_operation_is_cancelled_and_undone_ahead_of_its_followers(db, status):
    db.execute(TABLE)
    before = rows(db)
    how = ("--skip-errors", 0) if status == "failed" else ("--canary", 2)
    operation = run(db, "UPDATE t SET n = 100 / (5 - id)", "--batch-size", 2, *how)
    after = counters.enqueue(db, "UPDATE t SET n = 0", "--after", operation)
    behind = counters.enqueue(db, "UPDATE t SET note = n")
    if status == "cancelled":
        ok(db, "cancel", operation)
    assert db.show(operation)["status"] == status
    assert rows(db) != before
    assert undo(db, operation) == []
    assert rows(db) == before
    assert [db.show(each)["status"] for each in (operation, after, behind)] == [
        "cancelled",
        "paused",
        "paused",
    ]
    for command in ("resume", "retry"):
        assert db.cli(command, operation).returncode == 2


def test_an_undone_operation_no_longer_counts_as_finished(db):
    db.execute(f"{TABLE} CREATE TABLE u (LIKE t INCLUDING ALL)")
    operation = run(db, ADD, "--name", "add")
    follower = counters.enqueue(db, "INSERT INTO u SELECT * FROM t", "--after", "add")
    assert undo(db, "add") == []
    assert db.show(operation)["undone_by"] == follower + 1
    assert db.show(follower)["status"] == "paused"
    for gate in ("finalize", "wait"):
        result = db.cli(gate, "add")
        assert (result.returncode, "is its undo" in result.stderr) == (1, True), gate
    assert "undone" in refusal(db, "enqueue", "DELETE FROM t WHERE id IS NOT NULL", "--after", "add")
    assert "--again" in refusal(db, "run", ADD, "--name", "add")
    ok(db, "cancel", follower)
    ok(db, "run", ADD, "--name", "add", "--again")
    ok(db, "finalize", "add")
    assert undo(db, operation) == []
    assert rows(db)[0] == (1, 101, "note 1")


def test_a_cancelled_undo_is_taken_up_where_it_stopped(db):
    operation = run(db, counters.create(db, rows=100))
    db.execute("UPDATE t SET n = 7 WHERE id = 100")
    command = start_slow_undo(db, operation)
    assert "cancel" in refusal(db, "undo", operation, "--discard")
    ok(db, "cancel", operation + 1)
    command.wait(30)
    assert undo(db, operation) == ["t 100"]
    ok(db, "cancel", operation + 2)
    db.execute("UPDATE t SET n = 5 WHERE id = 99")
    assert undo(db, operation, "--force") == []
    assert counters.counts(db) == {0: 99, 5: 1}


def test_sigkill_during_the_work_and_its_undo_loses_nothing_through_pgbouncer(db, pgbouncer):
    statement, pooled = counters.create(db, rows=300), pgbouncer(db)
    for number, args, expected in ((1, ("run", statement, *KEEP), 1), (2, ("undo", 1), 0)):
        command = pooled.start(*args, "--batch-size", 5, "--sleep", "50ms")
        counters.await_batch(db, number)
        command.close()
        assert len(counters.counts(db)) == 2
        counters.expire_leases(db)
        pooled.ok(*args, "--batch-size", 100, "--sleep", "off")
        assert counters.counts(db) == {expected: 300}
    assert len(changes(pooled, 1)) == 300


def test_saved_rows_expire_and_are_freed(db):
    db.execute(TABLE)
    shown = db.show(operation := run(db, ADD))
    kept = datetime.fromisoformat(shown["undo_until"]) - datetime.fromisoformat(shown["finished_at"])
    assert (kept, shown["undo_bytes"] > 0) == (timedelta(hours=1), True)
    assert "kept until" in ok(db, "show", operation)
    db.execute(EXPIRE)
    for command in ("undo", "changes"):
        assert "expired" in refusal(db, command, operation)
    ok(db, "schedule")
    assert (saved_chunks(db), db.show(operation)["undo_bytes"], rows(db)[0][1]) == (0, None, 101)


def test_saved_rows_outlive_an_undo_that_is_under_way(db):
    operation = run(db, counters.create(db, rows=100))
    command = start_slow_undo(db, operation)
    ok(db, "pause", operation + 1)
    command.close()
    counters.expire_leases(db)
    db.execute(EXPIRE)
    ok(db, "schedule")
    ok(db, "resume", operation + 1)
    assert undo(db, operation, "--batch-size", 100, "--sleep", "off") == []
    assert counters.counts(db) == {0: 100}
    ok(db, "schedule")
    assert saved_chunks(db) == 0


def test_saved_rows_outlive_their_operations_partition(db):
    db.execute(TABLE)
    before, operation = rows(db), run(db, "UPDATE t SET n = 0; DELETE FROM t WHERE id IS NOT NULL")
    db.execute("UPDATE bgops.control SET partition_age = '1ms', retention = '1ms'")
    wait_until(lambda: ok(db, "schedule") is None or not counters.statuses(db), "the partition to go")
    assert db.show(operation)["undo_bytes"] > 0
    assert len(changes(db, operation)) == 12
    assert undo(db, operation) == []
    assert rows(db) == before


def test_what_has_no_saved_rows_or_goes_on_is_not_undone(db):
    db.execute(TABLE)
    ok(db, "run", "UPDATE t SET note = NULL")
    assert "--keep-undo" in refusal(db, "undo", 1)
    operation = run(db, ADD)
    ok(db, "undo", operation, "--discard")
    assert saved_chunks(db) == 0
    assert "discarded" in refusal(db, "undo", operation)
    assert undo(db, run(db, "DELETE FROM t WHERE false")) == []
    queued = counters.enqueue(db, "DELETE FROM t WHERE id IS NOT NULL", *KEEP)
    assert "pause" in refusal(db, "undo", queued)
    assert "--keep-undo" in refusal(db, "enqueue", "DELETE FROM t WHERE id IS NOT NULL", "--keep-undo", "2h")


def test_rows_that_no_longer_fit_are_refused_and_a_new_column_gets_its_default(db):
    db.execute(TABLE)
    operation = run(db, "DELETE FROM t WHERE id IS NOT NULL")
    for change, cause, back in [
        ("ALTER n TYPE numeric", "from integer to numeric", "ALTER n TYPE bigint"),
        ("ADD later int NOT NULL", "later is NOT NULL", "ALTER later SET DEFAULT 7"),
    ]:
        db.execute(f"ALTER TABLE t {change}")
        assert cause in refusal(db, "undo", operation)
        assert (rows(db), counters.statuses(db)) == ([], ["finished"])
        db.execute(f"ALTER TABLE t {back}")
    db.execute("ALTER TABLE t DROP note")
    assert "note has been dropped" in refusal(db, "undo", operation)
    db.execute("ALTER TABLE t ADD note text")
    assert "another column has taken the name note" in refusal(db, "undo", operation)
    assert undo(db, operation, "--force") == []
    assert rows(db)[0] == (1, 1, 7, "note 1")


@pytest.fixture(scope="module")
def awkward(shared):
    shared.execute(f"""{FAMILY}
        CREATE TABLE keyless (id int, n int); CREATE INDEX ON keyless (id);
        CREATE TABLE elder (id int PRIMARY KEY); CREATE TABLE heir () INHERITS (elder);
        CREATE TABLE codes (id int PRIMARY KEY, code int UNIQUE, serial int GENERATED ALWAYS AS IDENTITY);
        CREATE TABLE uses (code int REFERENCES codes (code) ON UPDATE CASCADE);
        CREATE TABLE parts (id int NOT NULL, part int, n int) PARTITION BY LIST (part);
        CREATE TABLE part1 PARTITION OF parts (PRIMARY KEY (id)) FOR VALUES IN (1);
        CREATE TABLE part2 PARTITION OF parts (PRIMARY KEY (id)) FOR VALUES IN (2)""")
    return shared


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("MERGE INTO mention m USING t ON m.id = t.id WHEN MATCHED THEN DELETE", "MERGE"),
        ("INSERT INTO mention SELECT id FROM t ON CONFLICT (id) DO UPDATE SET t_id = 1", "DO UPDATE"),
        ("UPDATE keyless SET n = 1", "unique key"),
        ("UPDATE parts SET n = 1", "unique key"),
        ("UPDATE mention SET id = -id", "key"),
        ("INSERT INTO keyless SELECT id FROM t", "unique key"),
        ("DELETE FROM t WHERE id IS NOT NULL", "--cascade"),
        ("DELETE FROM elder WHERE id IS NOT NULL", "inheritance"),
        ("UPDATE codes SET code = 1", "uses_code_fkey"),
        ("UPDATE codes SET serial = DEFAULT", "GENERATED ALWAYS"),
    ],
)
def test_what_could_not_be_undone_is_refused(awkward, statement, cause):
    assert cause in refusal(awkward, "enqueue", statement, *KEEP)


def test_a_handler_cannot_keep_undo(awkward):
    (awkward.folder / "jobs.py").write_text(
        "import bgops\n@bgops.handler(table='t')\ndef unsaved(batch): return 0"
    )
    assert "--keep-undo" in refusal(awkward, "enqueue", "--handler", "unsaved", "--import", "jobs", *KEEP)


def test_a_role_that_cannot_read_the_table_cannot_read_its_saved_rows(db):
    db.execute(TABLE)
    ok(db, "install", "--grant", "other")
    operation, other = run(db, "DELETE FROM t WHERE id IS NOT NULL"), ("--url", db.url_for("other"))
    for change in (
        "GRANT SELECT (id) ON t TO other",
        "GRANT ALL ON t TO other; ALTER TABLE t ENABLE ROW LEVEL SECURITY",
    ):
        db.execute(change)
        assert db.rows("TABLE bgops.saved_rows", role="other") == []
        for command in ("undo", "changes"):
            assert "may not read" in refusal(db, command, operation, *other)
    db.execute("ALTER TABLE t DISABLE ROW LEVEL SECURITY")
    assert len(changes(db, operation, *other)) == 6
    assert undo(db, operation, *other) == []


@pytest.mark.parametrize(
    ("code", "trigger"),
    [
        ("raise_exception", "TRIGGER f BEFORE INSERT ON t"),
        ("check_violation", "TRIGGER f BEFORE INSERT ON t"),
        ("U0001", "CONSTRAINT TRIGGER f AFTER INSERT ON t INITIALLY DEFERRED"),
    ],
)
def test_no_saved_value_is_told_even_if_a_trigger_quotes_it(db, code, trigger):
    db.execute(f"{TABLE} UPDATE t SET note = 'hush' || id")
    operation = run(db, "DELETE FROM t WHERE id IS NOT NULL")
    db.execute(
        "ALTER TABLE t ADD CHECK (id <> 5); CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$BEGIN RAISE 'no %', NEW.note USING ERRCODE = '{code}'; END$$;"
        f"CREATE {trigger} FOR EACH ROW WHEN (NEW.id = 3) EXECUTE FUNCTION f()"
    )
    result = db.cli("undo", operation)
    assert result.returncode == 1
    told = [result.stdout, result.stderr, ok(db, "show", 2, "--json"), ok(db, "metrics")]
    # Pages and notifications are made from these tables.
    tables = db.rows(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'bgops' AND tablename <> 'saved_rows'"
    )
    told += [str(db.rows(f"TABLE bgops.{table}")) for (table,) in tables]
    assert [text for text in told if "hush" in text] == []
    assert "t_id_check" in told[2]


def test_changes_prints_both_formats_and_one_table(db):
    db.execute(f"{FAMILY} UPDATE t SET note = '=1+1' WHERE id = 1")
    operation = run(db, "DELETE FROM t WHERE id = 1", "--cascade")
    assert {change["table"] for change in changes(db, operation)} == {"t", "child", "grandchild", "mention"}
    assert changes(db, operation, "--table", "public.mention") == [
        {"table": "mention", "key": ["1"], "before": {"t_id": "1"}, "after": {"t_id": None}}
    ]
    text = ok(db, "changes", operation, "--format", "csv", "--table", "t")
    assert list(csv.reader(io.StringIO(text)))[-1] == ["t", "1", "deleted", "note", "'=1+1", ""]
    assert "--table" in refusal(db, "changes", operation, "--table", "nothing")


def test_a_script_is_undone_in_every_schema(db):
    db.execute("".join(f"CREATE SCHEMA {s}; SET search_path = {s}; {TABLE}" for s in ("s1", "s2")))
    before = rows(db, "s1.t")
    operation = run(db, f"{ADD}; DELETE FROM t WHERE id > 3", "--schemas", "s?")
    db.execute("UPDATE s2.t SET n = 0 WHERE id = 1")
    assert undo(db, operation, "--parallel", 4, "--batch-size", 2) == ["s2.t 1"]
    assert (rows(db, "s1.t"), rows(db, "s2.t")[1:]) == (before, before[1:])


def test_saved_rows_survive_a_dump(db, bare_db):
    db.execute(FAMILY)
    before, operation = rows(db, "mention"), run(db, "DELETE FROM t WHERE id IS NOT NULL", "--cascade")
    dumps.restore(db, bare_db)
    assert undo(bare_db, operation) == []
    assert rows(bare_db, "mention") == before


def test_a_canary_works_on_a_table_with_no_key_and_on_a_cascade(db):
    db.execute(f"{FAMILY} CREATE TABLE keyless AS TABLE t")
    db.cli("run", "DELETE FROM keyless WHERE n > 0", "--canary", 2, *KEEP)
    db.cli("run", "DELETE FROM t WHERE n > 0", "--cascade", "--canary", 2, *KEEP)
    for operation in (1, 2):
        shown = db.show(operation)
        assert (shown["status"], bool(shown["canary_keys"])) == ("paused", True)
        assert undo(db, operation) == []
    assert rows(db, "keyless") == rows(db)
    assert len(rows(db, "grandchild")) == 6


@pytest.mark.parametrize("options", [(), KEEP, ("--method", "list"), ("--method", "snapshot", *KEEP)])
def test_a_canary_names_the_keys_that_it_changed(db, options):
    result = db.cli("run", f"{counters.create(db, rows=40)} WHERE id % 2 = 0", "--canary", 2, *options)
    changed = [str(key) for key, n in rows(db) if n]
    assert sorted(db.show(1)["canary_keys"], key=int) == changed
    assert "keys: 2, 4" in result.stdout + result.stderr
