"""Once retention has ended, bgops's tables no longer hold the values that a statement held."""

import pytest

import bgops
from tests.alembic.test_migrations import VERIFIED, Project
from tests.store.test_partitions import upkeep_after
from tests.support.counters import enqueue, ok
from tests.support.fixtures.releases import only
from tests.support.oracle import refusal

EMAIL = "ann@example.com"
ERASE = f"DELETE FROM people WHERE email = '{EMAIL}'"
PEOPLE = f"CREATE TABLE people (email text PRIMARY KEY); INSERT INTO people VALUES ('{EMAIL}'), ('bo')"
HANDLER = f"""
import bgops

@bgops.handler(table="people", where="email <= '{EMAIL}'")
def erase(batch, *, email: str):
    return batch.execute("DELETE FROM people WHERE :batch AND email = %s", [email])
"""


def tables_with_the_email(db):
    tables = db.rows("SELECT tablename::text FROM pg_tables WHERE schemaname = 'bgops'")
    holds = "SELECT count(*) FROM ONLY bgops.{} whole WHERE strpos(whole::text, %s) > 0"
    return [table for (table,) in tables if db.value(holds.format(table), [EMAIL])]


def end_retention(db):
    upkeep_after(db, 15)
    assert 1 not in upkeep_after(db, 15)


def gate(db):
    alembic = Project(db, (VERIFIED, "pass"))
    alembic("upgrade", "head")
    alembic("downgrade", "base")


@pytest.mark.parametrize(
    "work",
    [
        (ERASE, "--set", f"app.user={EMAIL}", "--hold-while", f"SELECT '{EMAIL}' = ''"),
        ("--import", "handlers", "--handler", "erase", "--arg", f"email={EMAIL}"),
    ],
    ids=["statement", "handler"],
)
def test_unnamed_work_is_erased_and_keeps_its_identity_and_counts(db, work):
    db.execute(PEOPLE)
    (db.folder / "handlers.py").write_text(HANDLER)
    ok(db, "run", *work)
    assert tables_with_the_email(db)
    end_retention(db)

    assert tables_with_the_email(db) == []
    assert (db.show(1)["status"], db.show(1)["rows_changed"]) == ("finished", 1)
    assert "erased" in ok(db, "show", 1)
    assert "has already finished" in refusal(db, "run", *work)
    assert "--where" in refusal(db, "verify", 1)
    ok(db, "verify", 1, "--where", "email LIKE 'ann%'")


def test_the_bad_keys_and_the_error_of_cancelled_work_are_erased(db):
    db.execute(PEOPLE)
    assert db.cli("run", "DELETE FROM people WHERE email::int = 1").returncode == 1
    ok(db, "cancel", 1)
    end_retention(db)
    assert tables_with_the_email(db) == []
    assert db.show(1)["status"] == "cancelled"


@pytest.mark.parametrize("is_verified_first", [True, False])
def test_named_work_is_erased_once_it_is_verified_and_its_gate_still_passes(db, is_verified_first):
    db.execute(PEOPLE)
    ok(db, "run", ERASE, "--name", "fill")
    if is_verified_first:
        ok(db, "verify", "fill")
    end_retention(db)
    assert tables_with_the_email(db) == ([] if is_verified_first else ["identities", "steps"])

    gate(db)
    assert tables_with_the_email(db) == []
    gate(db)
    assert enqueue(db, ERASE, "--name", "fill") == 1
    assert enqueue(db, ERASE, "--name", "fill", "--again") == 2


def test_the_gate_still_finds_rows_after_retention(db):
    db.execute(PEOPLE)
    ok(db, "run", ERASE, "--name", "fill")
    end_retention(db)
    db.execute(f"INSERT INTO people VALUES ('{EMAIL}')")
    with pytest.raises(bgops.NotFinished, match="still matches 1 row"):
        gate(db)


@only("0001")
def test_an_upgrade_erases_what_the_first_release_has_kept(old, old_db):
    db = old_db
    db.execute(PEOPLE)
    old.ok(db, "run", ERASE)
    db.execute("UPDATE bgops.control SET partition_age = '0', retention = '0'")
    db.execute("SELECT bgops.open_partition()")
    db.execute("SELECT bgops.drop_partition()")
    assert tables_with_the_email(db) == ["identities"]
    ok(db, "install")
    assert tables_with_the_email(db) == []
    assert "has already finished" in refusal(db, "run", ERASE)
