"""`bgops plan`, and the warnings that it shares with `run` and `enqueue`."""

import json

import pytest

ORDERS = """
    CREATE TABLE orders (id int PRIMARY KEY, code int NOT NULL, n int DEFAULT 0);
    INSERT INTO orders SELECT id, id FROM generate_series(1, 2000) id;
    ANALYZE orders"""
UPDATE = "UPDATE orders SET n = abs(n) + 1 WHERE n = 0"
DELETE = "DELETE FROM orders WHERE n = 0"
TRIGGER = """
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER touched BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION touch()"""
RATES = "CREATE TABLE rates AS SELECT code, 2 AS n FROM generate_series(1, 8000) code; ANALYZE rates"
JOIN = "UPDATE orders SET n = rates.n FROM rates WHERE rates.code = orders.code"


def plan(db, *arguments):
    result = db.cli("plan", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_plan_shows_the_batch_and_its_estimates_and_writes_nothing(db):
    db.execute(f"{ORDERS}; CREATE SEQUENCE tickets")
    statement = "UPDATE orders SET n = nextval('tickets') WHERE id > 1000 AND code <= 1000000"
    shown, text = plan(db, statement, "--batch-size", 250), db.cli("plan", statement).stdout

    assert (shown["table"], shown["key"], shown["index"]) == ("orders", ["id"], "orders_pkey")
    assert shown["bounds"] == {"first": ["1001"], "last": ["2000"]}
    assert (shown["estimated_rows"], shown["estimated_batches"]) == (1000, 4)
    assert shown["explain"][0].startswith("Update on orders")
    for part in (
        "id, by the index orders_pkey",
        "1001 to 2000",
        "about 1,000 to examine",
        "Update on orders",
    ):
        assert part in text
    assert db.rows("SELECT is_called, (SELECT max(n) FROM orders) FROM tickets") == [(False, 0)]
    assert db.rows("SELECT is_called FROM bgops.operation_ids") == [(False,)]

    (batch,) = shown["batch_sql"]
    db.execute(batch)
    assert db.rows("SELECT min(id), max(id) FROM orders WHERE n > 0") == [(1001, 1250)]


def test_a_plan_needs_no_install_and_says_when_no_row_is_in_range(bare_db):
    bare_db.execute(ORDERS)
    assert "no row is in range" in bare_db.cli("plan", "DELETE FROM orders WHERE id < 0").stdout
    assert bare_db.value("SELECT to_regnamespace('bgops')") is None


def test_a_plan_is_refused_as_the_statement_would_be(bare_db):
    bare_db.execute(ORDERS)
    result = bare_db.cli("plan", "DELETE FROM orders")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--allow no-where" in result.stderr


@pytest.mark.parametrize(
    ("setup", "arguments", "expected"),
    [
        pytest.param(
            "CREATE TABLE lines (order_id int REFERENCES orders); INSERT INTO lines SELECT id FROM orders",
            [DELETE],
            "create an index on lines (order_id)",
            id="unindexed foreign key",
        ),
        pytest.param(RATES, [JOIN], "scans the whole table rates", id="whole scan"),
        pytest.param(
            "CREATE INDEX ON orders (code)",
            [UPDATE, "--key", "code"],
            "(code) is not the primary",
            id="mutable key",
        ),
        pytest.param(
            "ALTER TABLE orders ADD CONSTRAINT large CHECK (code > 5) NOT VALID",
            [UPDATE],
            "large on orders is NOT VALID",
            id="not valid",
        ),
        pytest.param("", [UPDATE, "--batch-timeout", "1s"], "may lose a deadlock", id="long deadline"),
    ],
)
def test_each_surprise_gives_its_one_warning(bare_db, setup, arguments, expected):
    bare_db.execute(f"{ORDERS}; {setup}")
    (warning,) = plan(bare_db, *arguments)["warnings"]
    assert expected in warning


def test_a_published_table_with_no_replica_identity_is_named(bare_db):
    """The server rejects even the EXPLAIN, so this one is a refusal."""
    bare_db.execute(
        f"{ORDERS}; ALTER TABLE orders REPLICA IDENTITY NOTHING; CREATE PUBLICATION p FOR TABLE orders"
    )
    result = bare_db.cli("plan", UPDATE)
    assert (result.returncode, "set REPLICA IDENTITY" in result.stderr) == (2, True)


def test_an_innocent_statement_gives_no_warning(bare_db):
    bare_db.execute(f"""{ORDERS}; {RATES}; {TRIGGER.replace("BEFORE UPDATE", "BEFORE INSERT")};
        CREATE INDEX ON rates (code);
        CREATE TABLE lines (order_id int PRIMARY KEY REFERENCES orders);
        CREATE PUBLICATION feed FOR TABLE orders""")
    for statement in (UPDATE, DELETE, JOIN):
        assert plan(bare_db, statement)["warnings"] == []


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("CREATE TABLE lines (order_id int PRIMARY KEY REFERENCES orders ON DELETE CASCADE)", []),
        ("CREATE TABLE lines (order_id int REFERENCES orders)", []),
        ("ALTER TABLE orders ADD parent int UNIQUE REFERENCES orders", []),
        ("CREATE INDEX ON orders (code)", ["--key", "code"]),
    ],
    ids=["small cascade", "empty unindexed child", "self-referencing key", "other key"],
)
def test_a_delete_with_nothing_to_act_on_gives_no_warning(bare_db, setup, options):
    bare_db.execute(f"{ORDERS}; {setup}")
    assert plan(bare_db, DELETE, *options)["warnings"] == []


def test_a_trigger_a_function_and_a_subquery_need_no_warning(bare_db):
    bare_db.execute(f"{ORDERS}; {TRIGGER}; CREATE TABLE limits (n int)")
    statement = "UPDATE orders SET n = extract(day FROM now()) + random() WHERE n IN (SELECT n FROM limits)"
    assert plan(bare_db, statement)["warnings"] == []


def test_run_and_enqueue_print_the_plans_warnings(db):
    db.execute(ORDERS)
    arguments = ["UPDATE orders SET n = 1 WHERE id <= 10 RETURNING id", "--batch-timeout", "5s"]
    warnings = plan(db, *arguments)["warnings"]
    assert len(warnings) == 2
    assert [line for line in warnings if line not in db.cli("plan", *arguments).stdout] == []
    for command in ("enqueue", "run"):
        result = db.cli(command, *arguments, "--name", command, "--again")
        assert result.returncode == 0
        printed = [line for line in result.stderr.splitlines() if line.startswith("warning: ")]
        assert printed == [f"warning: {warning}" for warning in warnings]
