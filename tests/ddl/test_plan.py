"""`plan` says how each line will run, and can check a pull request."""

import json

from tests.support import files
from tests.support.counters import ok


def test_it_gives_each_line_its_form_and_its_lock_while_a_writer_is_open(db):
    files.prepare(db)
    text = f"{files.CENTS}ALTER TABLE customers DROP email"
    with db.connect(autocommit=False) as writer:
        writer.execute("UPDATE invoices SET amount = 1; UPDATE customers SET tier = 1")
        rows = ok(db, "plan", text, *files.ONLINE).splitlines()[1:]
        steps = json.loads(ok(db, "plan", text, *files.ONLINE, "--json"))["steps"]
    assert [row.split()[0] for row in rows] == list("123456")
    assert "concurrently" in rows[3]
    assert "none that blocks" in rows[3]
    assert "customers.email" in rows[5]
    assert [(each["line"], each["kind"], each["method"]) for each in steps] == [
        (1, "transaction", None),
        (2, "batches", None),
        (3, "validate", None),
        (4, "index", None),
        (5, "validate", None),
        (6, "transaction", None),
    ]


def test_it_exits_2_for_a_file_that_would_be_refused(db):
    files.prepare(db)
    for last in ("UPDATE invoices SET cent = 1", "CLUSTER invoices USING invoices_pkey"):
        done = db.cli("plan", files.CENTS + last, *files.ONLINE)
        assert (done.returncode, "line 6" in done.stderr) == (2, True)


def test_it_warns_when_old_code_is_broken_before_a_long_step(db):
    files.prepare(db)
    found = json.loads(
        ok(db, "plan", f"ALTER TABLE customers DROP email; {files.CENTS}", *files.ONLINE, "--json")
    )
    assert ["customers.email is broken from line 1" in each for each in found["warnings"]] == [True]


def test_a_dry_run_changes_nothing(db):
    files.prepare(db)
    before = files.dump(db)
    ok(db, "run", files.CENTS, *files.ONLINE, "--dry-run")
    assert files.dump(db) == before
