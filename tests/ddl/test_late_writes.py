"""The application writes while a file is paused. The result is as if the file had run at its end."""

import pytest

from tests.support import files
from tests.support.counters import ok
from tests.support.triggers import trigger

OLD_CODE = """UPDATE invoices SET amount = 7 WHERE id IN (1, 80); UPDATE invoices SET state = 'open' WHERE id = 2;
UPDATE invoices SET state = 'paid', customer = 9 WHERE id = 3; DELETE FROM invoices WHERE id = 4;
INSERT INTO invoices (customer, amount, state) VALUES (1, 5, 'open'), (2, 6, 'paid');"""
FILES = {
    "from the row": files.CENTS,
    "for some rows": (
        "ALTER TABLE invoices ADD due int DEFAULT 0; UPDATE invoices SET due = amount WHERE state = 'open'"
    ),
    "only where it is null": "ALTER TABLE invoices ADD due int; UPDATE invoices SET due = amount WHERE due IS NULL",
    "by a lookup": "ALTER TABLE invoices ADD email text; "
    "UPDATE invoices i SET email = c.email FROM customers c WHERE c.id = i.customer",
    "by two statements": "ALTER TABLE invoices ADD due int; UPDATE invoices SET due = amount WHERE state = 'open'; "
    "UPDATE invoices SET due = 0 WHERE due IS NULL; ALTER TABLE invoices ALTER due SET NOT NULL",
    "several at once": "ALTER TABLE invoices ADD a int, ADD b text; UPDATE invoices SET (a, b) = (amount, state)",
    "that its filter reads": (
        "ALTER TABLE invoices ADD paid boolean DEFAULT false; "
        "UPDATE invoices SET paid = true WHERE state = 'paid' AND NOT paid"
    ),
    "of a domain with a default": (
        "CREATE DOMAIN five AS int DEFAULT 5; ALTER TABLE invoices ADD n five; "
        "UPDATE invoices SET n = amount WHERE state = 'open'"
    ),
    "whose source is dropped": f"{files.CENTS} ALTER TABLE invoices DROP amount",
}


def finish(db):
    ok(db, "resume", 1)
    return db.cli("finalize", 1)


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_a_new_column_is_kept_filled(db, text):
    reference = files.prepare(db)
    files.stop_in_batches(db, text)
    db.execute(OLD_CODE)
    assert finish(db).returncode == 0
    files.require_same(db, reference, OLD_CODE + text)


def test_a_value_that_new_code_has_written_stays(db):
    files.prepare(db)
    files.stop_in_batches(db, files.CENTS)
    db.execute(
        "UPDATE invoices SET amount = 2, cents = 3 WHERE id = 1; INSERT INTO invoices VALUES (200, 1, 2, '', 3)"
    )
    assert finish(db).returncode == 0
    assert db.rows("SELECT cents FROM invoices WHERE id IN (1, 200)") == [(3,), (3,)]


@pytest.mark.parametrize(
    ("column", "amount"), [("numeric(9, 2) DEFAULT 0", "0"), ("numeric NOT NULL DEFAULT 0", "NULL")]
)
def test_a_write_that_cannot_be_filled_succeeds_and_keeps_the_source_from_being_dropped(db, column, amount):
    reference = files.prepare(db)
    text = f"""ALTER TABLE invoices ADD share {column}; UPDATE invoices SET share = 1 / amount;
        ALTER TABLE invoices DROP amount"""
    files.stop_in_batches(db, text)
    db.execute(f"UPDATE invoices SET amount = {amount} WHERE id = 5")
    failed = finish(db)
    assert (failed.returncode, "(id) = (5)" in failed.stderr) == (1, True)
    mend = "UPDATE invoices SET amount = 4 WHERE id = 5;"
    db.execute(mend)
    ok(db, "run", text)
    files.require_same(db, reference, mend + text)


def test_the_trigger_fires_after_all_of_the_users(db):
    reference = files.prepare(
        db, trigger("über", "BEFORE UPDATE OF state ON invoices", "NEW.amount := 9; RETURN NEW")
    )
    files.stop_in_batches(db, files.CENTS)
    db.execute(OLD_CODE)
    assert finish(db).returncode == 0
    files.require_same(db, reference, OLD_CODE + files.CENTS)


def test_late_rows_are_repaired_before_a_constraint(db):
    reference = files.prepare(db, "UPDATE invoices SET state = NULL")
    text = """UPDATE invoices SET state = 'open' WHERE state IS NULL; UPDATE invoices SET customer = 1
        WHERE customer IS NULL;
        ALTER TABLE invoices ALTER state SET NOT NULL, ALTER customer SET NOT NULL"""
    files.stop_in_batches(db, text)
    late = "INSERT INTO invoices (amount) VALUES (1); UPDATE invoices SET state = NULL WHERE id = 1;"
    db.execute(late)
    assert finish(db).returncode == 0
    files.require_same(db, reference, late + text)


def test_a_statement_that_is_not_safe_to_repeat_repairs_nothing(db):
    files.prepare(db)
    files.stop_in_batches(
        db, "UPDATE invoices SET amount = amount + 1; ALTER TABLE invoices ADD CHECK (amount > 1)"
    )
    db.execute("INSERT INTO invoices (amount) VALUES (0.5)")
    assert "(id) = (91)" in finish(db).stderr
    assert db.value("SELECT amount::float FROM invoices WHERE id = 91") == 0.5


def test_a_key_that_is_made_again_is_never_missing(db):
    files.prepare(db, "ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers")
    files.stop_in_batches(
        db,
        "ALTER TABLE invoices DROP CONSTRAINT payer; CREATE TABLE copy (id int); INSERT INTO copy SELECT id "
        "FROM invoices; "
        "ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers ON DELETE CASCADE",
    )
    assert "payer" in files.psql(db, "INSERT INTO invoices (customer) VALUES (999)").stderr


def test_a_cancel_removes_the_trigger_and_keeps_the_finished_statements(db):
    reference = files.prepare(db)
    files.stop_in_batches(db, files.CENTS)
    ok(db, "cancel", 1)
    files.require_same(db, reference, files.CENTS.splitlines()[0], with_rows=False)


def test_a_trigger_that_a_cancel_could_not_remove_is_logged_and_left_to_a_runner(db):
    reference = files.prepare(db)
    files.stop_in_batches(db, files.CENTS)
    with db.connect(autocommit=False) as reader:
        reader.execute("SELECT FROM invoices")
        ok(db, "cancel", 1)
        assert db.cli("schedule").stderr.count("upkeep postponed: what a cancelled file added") == 1
    assert "postponed" not in db.cli("schedule").stderr
    files.require_same(db, reference, files.CENTS.splitlines()[0], with_rows=False)


def test_a_forced_uninstall_removes_the_trigger(db):
    files.prepare(db)
    files.stop_in_batches(db, files.CENTS)
    ok(db, "uninstall", "--force")
    assert db.value("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal") == 0
