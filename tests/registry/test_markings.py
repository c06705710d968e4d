"""`bgops registry resync` and `reverify`: one forward pass over any table with the columns that they name."""

import json

import pytest

from tests.support import Database
from tests.support.oracle import refusal

# Every pair of states, with ids far apart.
REGISTRY = """
    CREATE SCHEMA geo;
    CREATE TABLE geo."Files" (id bigint PRIMARY KEY, state smallint, verification_state smallint, last_synced_at date);
    INSERT INTO geo."Files" SELECT g * 1000000000000, g / 5, g % 5, '2024-05-06' FROM generate_series(0, 19) g"""
FILES = 'geo."Files"'
ROWS = f"SELECT state, verification_state, last_synced_at IS NULL FROM {FILES} ORDER BY id"


def mark(db: Database, *arguments: object) -> dict[str, object]:
    queued = db.cli("registry", *arguments)
    assert db.cli("schedule").returncode == 0
    return db.show(int(queued.stdout))


def test_resync_makes_every_item_pending_and_leaves_those_that_are(db: Database) -> None:
    db.execute(REGISTRY)
    report = mark(db, "resync", FILES, "--batch-size", 4)
    assert (report["status"], report["rows_changed"], report["batches"]) == ("finished", 15, 5)
    assert db.rows(ROWS) == [(0, g % 5, g >= 5) for g in range(20)]


def test_reverify_touches_only_synced_items(db: Database) -> None:
    db.execute(REGISTRY)
    assert mark(db, "reverify", FILES, "--batch-size", 3)["rows_changed"] == 4
    assert db.rows(ROWS) == [(g // 5, 0 if g // 5 == 2 else g % 5, False) for g in range(20)]


def test_a_marking_ends_although_its_rows_are_put_back(db: Database) -> None:
    db.execute(f"""
        {REGISTRY};
        CREATE FUNCTION put_back() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END';
        CREATE TRIGGER put_back BEFORE UPDATE ON {FILES} FOR EACH ROW EXECUTE FUNCTION put_back()""")
    report = mark(db, "resync", FILES, "--batch-size", 4)
    assert (report["status"], report["rows_examined"]) == ("finished", 20)


def test_a_marking_is_always_new_and_waits_for_no_other_operation(db: Database) -> None:
    db.execute(REGISTRY)
    db.cli("pause", int(db.cli("enqueue", f"DELETE FROM {FILES} WHERE state = 3").stdout))
    first = json.loads(db.cli("registry", "resync", FILES, "--json").stdout)
    reports = [mark(db, "resync", FILES), mark(db, "resync", FILES)]
    assert [(report["id"] - first["id"], report["status"]) for report in reports] == [
        (1, "finished"),
        (2, "finished"),
    ]
    assert db.value("SELECT count(*) FROM bgops.identities") == 1


@pytest.mark.parametrize(
    ("kind", "table", "cause"),
    [
        ("resync", "plain", "plain has no column last_synced_at"),
        ("reverify", "plain", "plain has no column verification_state"),
        ("resync", "absent", "absent does not exist"),
        ("resync", "plain; DROP TABLE plain", "cannot look up the table|does not exist"),
    ],
)
def test_a_table_that_is_no_registry_is_refused(db: Database, kind: str, table: str, cause: str) -> None:
    db.execute("CREATE TABLE plain (id int PRIMARY KEY, state int)")
    message = refusal(db, "registry", kind, table)
    assert any(wording in message for wording in cause.split("|")), message
