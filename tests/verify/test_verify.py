"""Looking before and after: --canary and `bgops verify`."""

import json

import pytest

from tests.support import wait_until

WORK = "UPDATE t SET n = id * 2 WHERE n IS NULL"


def fill(db, rows=3000, done=0):
    db.execute(f"""
        CREATE TABLE t (id int PRIMARY KEY, n int);
        INSERT INTO t SELECT id, CASE WHEN id <= {done} THEN id * 2 END FROM generate_series(1, {rows}) id;
        ANALYZE t""")


def verify(db, *options):
    result = db.cli("verify", 1, "--json", *options)
    verdict = json.loads(result.stdout)
    return result.returncode, verdict["rows_matching"], verdict["rows_examined"]


def is_recorded_clean(db):
    return db.value("SELECT verified_at IS NOT NULL FROM bgops.identities")


@pytest.mark.parametrize(
    ("done", "options"),
    [
        pytest.param(0, [], id="plain"),
        pytest.param(30_000, [], id="at a cliff"),
        pytest.param(0, ["--parallel", 4], id="parallel"),
        pytest.param(0, ["--batch-size", 2000], id="large batches"),
    ],
)
def test_a_canary_pauses_near_its_mark_until_a_person_resumes(db, done, options):
    fill(db, done + 3000, done)
    command = ["run", WORK, "--canary", 200, *options]
    result = db.cli(*command)
    assert (result.returncode, "bgops resume 1" in result.stderr) == (1, True)
    changed = db.value("SELECT count(n) FROM t") - done
    assert 200 <= changed <= 300

    assert db.cli(*command).returncode == 1
    assert (db.show(1)["status"], db.show(1)["rows_changed"]) == ("paused", changed)
    assert db.cli("resume", 1).returncode == 0
    assert db.cli(*command).returncode == 0
    assert (db.show(1)["rows_changed"], db.value("SELECT count(n) FROM t")) == (3000, done + 3000)


def test_verify_finds_late_rows_anywhere_and_records_only_a_clean_result(db):
    fill(db)
    db.cli("run", WORK)
    assert not is_recorded_clean(db)
    assert (verify(db), is_recorded_clean(db)) == ((0, 0, 3000), True)

    db.execute("INSERT INTO t VALUES (-5), (9000); UPDATE t SET n = NULL WHERE id IN (1000, 1001)")
    assert (verify(db), is_recorded_clean(db)) == ((1, 4, 3002), False)
    assert db.cli("verify", 1).stdout == "operation 1: 4 rows still matching, of 3,002 examined\n"
    assert [event["event"] for event in db.show(1)["history"]][-3:-1] == ["verified", "verification failed"]
    assert db.value("SELECT count(*) FROM t WHERE n IS NULL") == 4


def test_an_unfinished_operation_is_never_recorded_as_clean(db):
    fill(db, 10, done=10)
    db.cli("enqueue", WORK)
    assert (verify(db), is_recorded_clean(db)) == ((0, 0, 10), False)


def test_verify_asks_for_a_condition_where_changed_rows_would_match_anyway(db):
    fill(db)
    db.cli("run", "UPDATE t AS mine SET n = id * 2 WHERE id <= 2990")
    result = db.cli("verify", 1)
    assert (result.returncode, "--where" in result.stderr) == (2, True)
    assert verify(db, "--where", "mine.n IS NULL OR n <> id * 2 -- wrong") == (1, 10, 3000)
    assert verify(db, "--where", "n % 2 = 1") == (0, 0, 3000)


def test_verify_follows_a_deletes_join(db):
    fill(db, 100)
    db.execute("CREATE TABLE doomed AS SELECT generate_series(1, 10) AS id")
    db.cli("run", "DELETE FROM t USING doomed WHERE doomed.id = t.id")
    db.execute("INSERT INTO doomed VALUES (50), (50)")
    assert verify(db) == (1, 1, 90)


def test_a_mistaken_condition_is_refused_and_neither_writes_nor_is_recorded(db):
    fill(db, 10)
    db.execute("CREATE SEQUENCE tickets")
    db.cli("run", WORK)
    for condition in (
        "",
        "missing > 0",
        "n",
        "true) OR (true",
        "true; DELETE FROM t",
        "nextval('tickets') < 0",
    ):
        result = db.cli("verify", 1, "--where", condition)
        assert (result.returncode, result.stdout) == (2, ""), (condition, result.stderr)
    assert db.rows("SELECT is_called, (SELECT count(*) FROM t) FROM tickets") == [(False, 10)]
    assert not is_recorded_clean(db)


def test_an_operation_that_changed_no_rows_says_so(db):
    fill(db, 50, done=50)
    result = db.cli("run", WORK)
    assert result.returncode == 0
    assert "finished: no rows changed, 50 examined" in result.stdout
    assert "no rows changed" in db.cli("show", 1).stdout


def test_verify_is_paced_like_any_other_work(db):
    db.execute("""
        CREATE TABLE paced AS SELECT id, 0 AS n FROM generate_series(1, 50) id; ALTER TABLE paced ADD PRIMARY KEY (id);
        CREATE TABLE alarms AS SELECT 1 AS id""")
    db.ok("enqueue", "UPDATE paced SET n = 1 WHERE n = 0")
    verifying = db.start("verify", 1, "--hold-while", "TABLE alarms", "--batch-size", 7, "--sleep", "1ms")
    wait_until(lambda: "--hold-while" in verifying.stderr_text, "verify to hold")
    db.execute("UPDATE paced SET n = 1 WHERE id > 20; DELETE FROM alarms")
    assert verifying.wait(30) == 1
    assert "20 rows still matching, of 50 examined" in verifying.stdout_text
