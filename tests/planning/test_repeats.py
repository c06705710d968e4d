"""What makes two requests the same operation, and what repeating one does."""

import json

import pytest

from tests.support import Database, wait_until
from tests.support.oracle import refusal

BUMP = "UPDATE t SET n = n + 1 WHERE id > 0"
NAMED = (BUMP, "--name", "bump")


@pytest.fixture
def db(db: Database) -> Database:
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0, note text);
        INSERT INTO t SELECT generate_series(1, 6)""")
    return db


def enqueue(db: Database, *arguments: object, **options: dict[str, str]) -> int:
    result = db.cli("enqueue", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def run(db: Database, *arguments: object) -> int:
    result = db.cli("run", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["id"]


def counters(db: Database) -> list[int]:
    return db.value("SELECT array_agg(n ORDER BY id) FROM t")


def test_unfinished_work_is_the_same_operation_with_the_pacing_given_last(db: Database) -> None:
    first = enqueue(db, BUMP, "--batch-size", 1, "--lock-timeout", "1s")
    assert enqueue(db, BUMP, "--again") == first
    assert run(db, BUMP, "--batch-size", 3) == first
    report = db.show(first)
    assert (report["batches"], report["options"]) == (2, {"batch_size": "3", "lock_timeout": "1s"})
    assert counters(db) == [1] * 6


def test_run_continues_a_failed_operation_and_repeats_no_batch(db: Database) -> None:
    db.execute("ALTER TABLE t ADD CONSTRAINT stop CHECK (id <> 4 OR n = 0)")
    failed = json.loads(db.cli("run", BUMP, "--batch-size", 1, "--json").stdout)
    assert (failed["status"], counters(db)[:4]) == ("failed", [1, 1, 1, 0])
    assert enqueue(db, BUMP) == failed["id"]
    db.execute("ALTER TABLE t DROP CONSTRAINT stop")
    assert run(db, BUMP) == failed["id"]
    assert counters(db) == [1] * 6


def test_finished_named_work_succeeds_and_does_nothing_until_again(db: Database) -> None:
    first = run(db, *NAMED)
    assert (run(db, *NAMED), enqueue(db, *NAMED), counters(db)) == (first, first, [1] * 6)
    second = run(db, *NAMED, "--again")
    assert (db.show("bump")["id"], counters(db)) == (second, [2] * 6)


def test_finished_named_work_succeeds_after_its_column_is_gone(db: Database) -> None:
    first = run(db, *NAMED)
    db.execute("ALTER TABLE t DROP n")
    assert run(db, *NAMED) == first


def test_finished_unnamed_work_is_refused_until_again(db: Database) -> None:
    first = run(db, BUMP)
    for command in ("run", "enqueue"):
        assert f"finished as operation {first}; to do it all once more, give --again" in refusal(
            db, command, BUMP
        )
    run(db, BUMP, "--again")
    assert counters(db) == [2] * 6


@pytest.mark.parametrize("arguments", [(BUMP,), NAMED], ids=["unnamed", "named"])
def test_cancelled_work_is_refused_until_again(db: Database, arguments: tuple[str, ...]) -> None:
    db.cli("cancel", enqueue(db, *arguments))
    assert "was cancelled" in refusal(db, "run", *arguments)
    run(db, *arguments, "--again")
    assert counters(db) == [1] * 6


def test_a_name_is_never_given_to_other_work(db: Database) -> None:
    first = enqueue(db, *NAMED)
    others = [(f"{BUMP}0 + 1", "--name", "bump", "--again"), (*NAMED, "--set", "app.tenant=8")]
    for ending in ("show", "finalize"):
        assert db.cli(ending, first).returncode == 0
        for other in others:
            assert f"the name bump is taken by operation {first}" in refusal(db, "enqueue", *other)


def test_a_name_cannot_read_as_an_id(db: Database) -> None:
    for name in ("12", " 12", "ci:fill", "", "two\nlines"):
        assert "name" in refusal(db, "enqueue", BUMP, "--name", name)


def test_spelling_is_no_part_of_an_identity(db: Database) -> None:
    first = enqueue(db, BUMP)
    assert enqueue(db, 'update PUBLIC."t"\r\n set N=(n+1) /* once */ where (id>0);') == first
    assert enqueue(db, "UPDATE t SET n = n + 1 WHERE :batch AND id > 0", "--table", "t") == first


def test_constants_tables_settings_and_names_are_part_of_an_identity(db: Database) -> None:
    db.execute("CREATE SCHEMA twin; CREATE TABLE twin.t (LIKE t INCLUDING ALL)")
    ids = [
        enqueue(db, BUMP),
        enqueue(db, f"{BUMP}.0"),
        enqueue(db, "UPDATE t SET n = n + 1 WHERE id > -1"),
        enqueue(db, "UPDATE t SET n = n + 1 WHERE id > -2"),
        enqueue(db, "UPDATE ONLY t SET n = n + 1 WHERE id > 0"),
        *(enqueue(db, f"UPDATE t SET note = {note}") for note in ("'a'", "'A'", "''", "NULL", "0", "false")),
        enqueue(db, BUMP, env={"PGOPTIONS": "-c search_path=twin"}),
        enqueue(db, BUMP, "--set", "app.tenant=8"),
        *(enqueue(db, f"{BUMP} + 1", "--name", name) for name in ("one", "two")),
    ]
    assert len(set(ids)) == len(ids)


def test_an_identity_outlives_a_restore_of_its_table(db: Database) -> None:
    run(db, BUMP)
    db.execute("ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)")
    assert "already finished" in refusal(db, "run", BUMP)


def test_fingerprints_are_those_that_earlier_versions_stored(db: Database) -> None:
    """If a new parser changes these, finished work would run again: map its tree back to the old one."""
    enqueue(db, BUMP)
    enqueue(
        db,
        """WITH gone AS (
               DELETE FROM t a USING (VALUES (1, 'x'), (-2, NULL)) v (id, note)
               WHERE a.id = v.id AND (n IN (1, 2.5) OR a.note LIKE 'a%' OR n = ANY (ARRAY[3]::int[]))
                 AND NOT EXISTS (SELECT FROM pg_am m LEFT JOIN pg_proc p ON true WHERE m.oid IS NULL)
                 AND now() - interval '1 day' BETWEEN current_date AND 'infinity'
               RETURNING a.*)
           SELECT CASE WHEN n > 0 THEN coalesce(note, '') END FROM gone""",
        "--set",
        "work_mem=8MB",
    )
    assert db.value("SELECT array_agg(fingerprint ORDER BY operation_id) FROM bgops.identities") == [
        "eb69648e7f72d3ab660c201c0ed45f09ba6f4616d896e7b1ce5dc7610c5aa792",
        "781e7671ccd1f42bc9057867ed6b96aed0c93cfc3e07004419001c80177d84d9",
    ]


def test_another_runner_works_under_the_settings_of_the_enqueue(db: Database) -> None:
    db.execute("CREATE SCHEMA twin; CREATE TABLE twin.t (LIKE t INCLUDING ALL); INSERT INTO twin.t TABLE t")
    statement = """
        UPDATE t SET note = concat_ws(' | ', timestamptz '03/04/2024 12:00+00', interval '26 hours',
                                      current_setting('work_mem'), current_setting('shop.reason'))"""
    mine = {
        "PGOPTIONS": "-c search_path=twin -c IntervalStyle=iso_8601",
        "PGTZ": "Asia/Tokyo",
        "PGDATESTYLE": "German",
    }
    enqueue(
        db, statement, "--batch-size", 2, "--set", "WORK_MEM = '9MB'", "--set", "shop.reason=a=b", env=mine
    )
    assert db.cli("schedule", env={"PGTZ": "America/Lima", "PGDATESTYLE": "SQL, MDY"}).returncode == 0
    assert db.rows("SELECT DISTINCT note FROM twin.t") == [("03.04.2024 21:00:00 JST | PT26H | 9MB | a=b",)]
    assert db.value("SELECT count(note) FROM public.t") == 0


def test_racing_enqueues_make_one_operation(db: Database) -> None:
    # None can have queued the work by the time that all three are waiting.
    gate = db.connect(autocommit=False)
    gate.execute("LOCK bgops.background_operation_workers IN SHARE MODE")
    racers = [db.start("enqueue", BUMP) for _ in range(3)]
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    wait_until(lambda: db.value(waiting) == 3, "all three to reach the lock")
    gate.rollback()
    assert [racer.wait(30) for racer in racers] == [0, 0, 0]
    assert [(int(racer.stdout_text),) for racer in racers] == db.rows("SELECT id FROM bgops.operations") * 3


def test_long_lists_that_differ_only_far_along_are_different_work(db):
    db.execute(
        "CREATE TABLE ids (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO ids SELECT generate_series(1, 600)"
    )

    def run(last, separator=","):
        listed = separator.join(map(str, [*range(1, 500), last]))
        return db.cli("run", f"UPDATE ids SET n = n + 1 WHERE id IN ({listed}) AND '($001)' <> ''").returncode

    assert [run(550), run(551), run(550, ", ")] == [0, 0, 2]
    assert db.rows("SELECT n, count(*) FROM ids GROUP BY n ORDER BY n") == [(0, 99), (1, 2), (2, 499)]
