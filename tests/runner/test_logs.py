import json
import re
from datetime import datetime

import pytest

from tests.support import counters
from tests.support.counters import PATIENT, await_blocked_batch, enqueue, row_locked, statuses


def log_of(db, *options):
    result = db.cli("schedule", *options)
    assert (result.returncode, result.stdout) == (0, "")
    return result.stderr.splitlines()


def test_the_text_log_has_one_line_for_each_event(db):
    enqueue(db, counters.create(db, rows=100), "--batch-size", 10)

    stamps, events = zip(*(line.split(" ", 1) for line in log_of(db)), strict=True)

    assert events == ("INFO main:1 active", "INFO main:1 finished rows_examined=100 rows_changed=100")
    assert all(datetime.fromisoformat(stamp).tzinfo for stamp in stamps)


def test_the_json_log_has_one_object_for_each_event(db):
    enqueue(db, counters.create(db, rows=100))

    lines = [json.loads(line) for line in log_of(db, "--log-format", "json")]

    assert all(datetime.fromisoformat(line.pop("time")).tzinfo for line in lines)
    common = {"level": "info", "database": "main", "operation": 1}
    assert lines == [
        {**common, "event": "active"},
        {**common, "event": "finished", "rows_examined": 100, "rows_changed": 100},
    ]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_log_has_a_rows_key_or_values(db, log_format):
    db.execute("""
        CREATE TABLE t (email text PRIMARY KEY, card text, n int CHECK (n < 5));
        INSERT INTO t VALUES ('secret@example.org', 'secret-card', 0);
        CREATE FUNCTION reject(value text, code text) RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN RAISE 'cannot take %', value USING ERRCODE = code; END $$""")
    for value in ("card::int", "9", "reject(card, 'P0001')", "reject(card, 'AB123')", "card::regclass::int"):
        enqueue(db, f"UPDATE t SET n = {value}", "--unordered")

    log = "\n".join(log_of(db, "--log-format", log_format))

    assert statuses(db) == ["failed"] * 5
    assert "secret" not in log
    assert set(re.findall(r"SQLSTATE (\w+)", log)) == {"22P02", "23514", "P0001", "AB123", "42P01"}
    assert "secret-card" in db.show(1)["error"]


def test_a_batch_shows_its_operations_id_in_pg_stat_activity(db):
    db.execute("ALTER SEQUENCE bgops.operation_ids RESTART 4711")
    enqueue(db, counters.create(db), *PATIENT)

    with row_locked(db):
        db.start("schedule")
        backend = await_blocked_batch(db)
        name = db.value("SELECT application_name FROM pg_stat_activity WHERE pid = %s", [backend])

    assert name.startswith("bgops operation 4711 ")
