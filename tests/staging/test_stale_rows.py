"""What was read once is checked again before a write destroys something."""

import pytest

from tests.support import counters
from tests.support.counters import counts, field, ok
from tests.support.oracle import run_and_compare

SHOP = """
CREATE TABLE customers (id int PRIMARY KEY, plan text DEFAULT 'free');
CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE,
    is_paid boolean DEFAULT false);
CREATE INDEX ON orders (customer); INSERT INTO customers SELECT generate_series(1, 30);"""
ORDERS = "INSERT INTO orders SELECT id, id FROM customers"


def around(db, statement, meanwhile, *options):
    """Runs a few rows, lets the application write, and runs the rest."""
    db.cli("run", statement, "--batch-size", 5, "--canary", 5, *options)
    assert field(db, 1, "status") == "paused"
    db.execute(meanwhile)
    ok(db, "resume", 1)
    db.cli("finalize", 1)
    return db.show(1)


@pytest.mark.parametrize(
    ("setup", "where", "meanwhile"),
    [
        (
            "",
            "WHERE NOT EXISTS (SELECT FROM orders o WHERE o.customer = c.id)",
            "INSERT INTO orders VALUES (30, 30)",
        ),
        ("", "WHERE id NOT IN (SELECT customer FROM orders)", "INSERT INTO orders VALUES (30, 30)"),
        (
            ORDERS,
            "WHERE (SELECT count(*) FROM orders WHERE customer = c.id) = 1",
            "INSERT INTO orders VALUES (31, 30)",
        ),
        (
            ORDERS,
            "USING orders o WHERE o.customer = c.id AND NOT is_paid",
            "UPDATE orders SET is_paid = true WHERE id = 30",
        ),
    ],
)
def test_a_cascade_spares_a_root_that_no_longer_matches(db, setup, where, meanwhile):
    db.execute(SHOP + setup)
    assert around(db, f"DELETE FROM customers c {where}", meanwhile, "--cascade")["status"] == "finished"
    assert db.rows("SELECT DISTINCT customer FROM orders") == db.rows("SELECT id FROM customers") == [(30,)]


def test_a_delete_that_finds_its_own_row_again_through_a_join_rechecks_that_join(db):
    db.execute(SHOP + ORDERS)
    statement = """DELETE FROM orders WHERE id IN (
        SELECT o.id FROM orders o JOIN customers c ON c.id = o.customer WHERE c.plan = 'free')"""
    assert around(db, statement, "UPDATE customers SET plan = 'pro' WHERE id = 30")["status"] == "finished"
    assert db.rows("SELECT id FROM orders") == [(30,)]


def test_a_limit_on_a_cascading_child_applies_once(db):
    db.execute(SHOP + ORDERS)
    run_and_compare(
        db,
        "DELETE FROM customers WHERE id IN (SELECT customer FROM orders ORDER BY id LIMIT 7)",
        "--batch-size",
        2,
    )


def test_a_row_that_changes_in_a_column_that_a_foreign_key_clears_is_left_alone(db):
    db.execute("""CREATE TABLE staff (id int PRIMARY KEY, boss int REFERENCES staff ON DELETE SET NULL);
                  INSERT INTO staff SELECT i, 1 FROM generate_series(1, 30) i; INSERT INTO staff VALUES (31)""")
    around(db, "DELETE FROM staff WHERE boss = 1", "UPDATE staff SET boss = 31 WHERE id = 30")
    assert db.rows("SELECT id FROM staff ORDER BY 1") == [(30,), (31,)]


def test_a_staged_value_does_not_overwrite_a_newer_one_and_retry_counts_again(db):
    counters.create(db, rows=30)
    db.execute("ALTER TABLE t ADD parent int")
    recount = "UPDATE t SET n = (SELECT count(*) FROM t r WHERE r.parent = t.id)"
    shown = around(db, recount, "INSERT INTO t VALUES (31, 0, 30); UPDATE t SET n = 1 WHERE id = 30")
    assert (shown["bad_keys"], counts(db)) == ([["30"]], {0: 30, 1: 1})
    ok(db, "run", recount)
    assert counts(db) == {0: 30, 1: 1}


def test_retry_does_not_compute_from_rows_that_are_already_converted(db):
    counters.create(db, rows=30)
    shown = around(db, "UPDATE t SET n = 1 + (SELECT sum(n) FROM t)", "UPDATE t SET n = 7 WHERE id = 30")
    assert "bgops cancel 1" in shown["error"]
    ok(db, "retry", 1)
    assert (db.cli("finalize", 1).returncode, counts(db)) == (1, {1: 29, 7: 1})


@pytest.mark.parametrize("rest", ["ON CONFLICT DO NOTHING", "ORDER BY id % 7, id ON CONFLICT DO NOTHING"])
def test_a_copy_reads_its_rows_in_their_batch(db, rest):
    counters.create(db, rows=30)
    counters.create(db, "mirror", rows=0)
    around(
        db,
        f"INSERT INTO mirror SELECT * FROM t {rest}",
        "DELETE FROM t WHERE id = 27; UPDATE t SET n = 1 WHERE id = 20",
    )
    assert counts(db, "mirror") == {0: 28, 1: 1}


def test_a_row_with_no_key_is_not_written_twice(db):
    db.execute("CREATE TABLE t AS SELECT id, 0 AS n FROM generate_series(1, 30) id")
    shown = around(
        db,
        "UPDATE t SET n = 1 WHERE n <> 1",
        "UPDATE t SET n = 9 WHERE id = 1; UPDATE t SET n = 0 WHERE id = 30",
    )
    ok(db, "retry", 1)
    db.cli("finalize", 1)
    assert (shown["status"], counts(db)) == ("failed", {0: 1, 1: 28, 9: 1})


@pytest.mark.parametrize("key", ["status, id", "id, status"])
def test_rows_that_change_partition_are_updated_once(db, key):
    db.execute(f"""CREATE TABLE t (status text, id int, n int DEFAULT 0,
        PRIMARY KEY ({key})) PARTITION BY LIST (status);
        CREATE TABLE a PARTITION OF t FOR VALUES IN ('active'); CREATE TABLE others PARTITION OF t DEFAULT;
        INSERT INTO t SELECT CASE WHEN i <= 15 THEN 'active' ELSE 'closed' END, i FROM generate_series(1, 30) i""")
    moving = (
        "UPDATE t SET status = 'new' WHERE id IN (1, 5, 14); UPDATE t SET status = 'active' WHERE id = 30"
    )
    assert (around(db, "UPDATE t SET n = n + 1", moving)["status"], counts(db)) == ("finished", {1: 30})


def test_a_root_whose_key_changes_when_it_is_partly_deleted_is_reported(db):
    db.execute("""CREATE TABLE teams (slug text PRIMARY KEY, closed boolean); INSERT INTO teams VALUES ('acme', true);
        CREATE TABLE docs (id int PRIMARY KEY, slug text REFERENCES teams ON DELETE CASCADE ON UPDATE CASCADE);
        CREATE INDEX ON docs (slug); INSERT INTO docs SELECT generate_series(1, 30), 'acme'""")
    shown = around(db, "DELETE FROM teams WHERE closed", "UPDATE teams SET slug = 'acme-old'", "--cascade")
    assert (shown["status"], shown["bad_keys"]) == ("failed", [["acme"]])
    ok(db, "retry", 1)
    ok(db, "finalize", 1)
