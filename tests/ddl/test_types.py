"""A change of type gives what ALTER TABLE gives, apart from the order of the columns."""

import json

import pytest

from tests.support import files, wait_until
from tests.support.counters import ok
from tests.support.triggers import trigger

MOVE = ("--allow", "move-column")
SWAP = ["transaction", "batches", "index", "validate", "transaction"]
SWAP_OF_TWO = ["transaction", "batches", *SWAP[1:]]
LINKED = """ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers ON DELETE CASCADE;
CREATE INDEX ON invoices (customer);"""
WIDEN = """ALTER TABLE customers ALTER id TYPE bigint; ALTER SEQUENCE customers_id_seq AS bigint;
ALTER TABLE invoices ALTER customer TYPE bigint;"""
STAMP = trigger("stamp", "BEFORE UPDATE ON invoices", "NEW.state := 'edited'; RETURN NEW")
VIEW = "CREATE VIEW owing AS SELECT id, amount FROM invoices;"
TO_CENTS = "ALTER TABLE invoices ALTER amount TYPE bigint USING amount * 100;"
TO_NUMBER = "ALTER TABLE customers ALTER email TYPE int USING substr(email, 2)::int;"

# Each has the file, what is there before it, and the kinds of its steps.
RUN = {
    "a key and what refers to it": (WIDEN, LINKED, SWAP_OF_TWO),
    "with a view that is made again": (f"DROP VIEW owing; {TO_CENTS} {VIEW}", VIEW + STAMP, SWAP),
    "to a new enum, as Prisma writes it": (
        """CREATE TYPE new AS ENUM ('open', 'paid'); ALTER TABLE invoices ALTER state DROP DEFAULT;
        ALTER TABLE invoices ALTER state TYPE new USING state::text::new; ALTER TYPE state RENAME TO old;
        ALTER TYPE new RENAME TO state; DROP TYPE old; ALTER TABLE invoices ALTER state SET DEFAULT 'paid'""",
        """CREATE TYPE state AS ENUM ('open', 'void', 'paid');
        ALTER TABLE invoices ALTER state TYPE state USING state::state, ALTER state SET DEFAULT 'open'""",
        ["transaction", *SWAP],
    ),
    "with keys that are dropped and made again": (
        """ALTER TABLE invoices DROP CONSTRAINT payer;
        ALTER TABLE customers DROP CONSTRAINT customers_pkey, ALTER id DROP DEFAULT, ALTER id TYPE text,
            ADD CONSTRAINT customers_pkey PRIMARY KEY (id);
        DROP SEQUENCE customers_id_seq; ALTER TABLE invoices ALTER customer TYPE text;
        ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers""",
        LINKED,
        SWAP_OF_TWO,
    ),
    "of a small table that a large one refers to": (
        "ALTER TABLE tiers ALTER id TYPE bigint",
        "ALTER TABLE customers ADD FOREIGN KEY (tier) REFERENCES tiers",
        SWAP,
    ),
    "that a partitioned table refers to": (
        "ALTER TABLE customers ALTER id TYPE bigint",
        """CREATE TABLE events (customer int REFERENCES customers) PARTITION BY HASH (customer);
        CREATE TABLE all_events PARTITION OF events FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        INSERT INTO events SELECT id FROM customers""",
        SWAP,
    ),
    "with a new sequence, as Django 3 writes it": (
        """ALTER TABLE invoices DROP CONSTRAINT payer; ALTER TABLE customers ALTER id TYPE bigint USING id::bigint;
        DROP SEQUENCE customers_id_seq CASCADE; CREATE SEQUENCE customers_id_seq;
        ALTER TABLE customers ALTER id SET DEFAULT nextval('customers_id_seq');
        SELECT setval('customers_id_seq', max(id)) FROM customers; ALTER TABLE invoices ALTER customer TYPE bigint;
        ALTER TABLE invoices ADD CONSTRAINT client FOREIGN KEY (customer) REFERENCES customers DEFERRABLE""",
        LINKED,
        SWAP_OF_TWO,
    ),
    "before a write to a table that it reads": (
        f"ALTER TABLE customers ALTER tier TYPE text USING name_of(tier); DELETE FROM tiers; {TO_CENTS}",
        "CREATE FUNCTION name_of(int) RETURNS text LANGUAGE sql AS 'SELECT name FROM tiers WHERE id = $1'",
        SWAP_OF_TWO,
    ),
    "after a change that rewrites nothing": (
        (
            "SET timezone = UTC; ALTER TABLE invoices ALTER at TYPE timestamptz; "
            "ALTER TABLE invoices ALTER state TYPE text USING at"
        ),
        "ALTER TABLE invoices ADD at timestamp DEFAULT '2020-01-01'",
        ["transaction", *SWAP],
    ),
    "after a change to a function that it leads to": (
        (
            "CREATE OR REPLACE FUNCTION rate() RETURNS int LANGUAGE sql AS 'SELECT 100'; "
            "ALTER TABLE invoices ALTER amount TYPE int USING scaled(amount)"
        ),
        (
            "CREATE FUNCTION rate() RETURNS int LANGUAGE sql AS 'SELECT 1'; "
            "CREATE FUNCTION scaled(numeric) RETURNS int LANGUAGE sql AS 'SELECT $1 * rate()'"
        ),
        ["transaction", *SWAP],
    ),
    "after a drop that takes its index along": (
        "ALTER TABLE invoices DROP state, ALTER amount TYPE int",
        "CREATE UNIQUE INDEX ON invoices (amount, state)",
        SWAP,
    ),
    "twice": (f"{TO_CENTS} ALTER TABLE invoices ALTER amount TYPE text", "", SWAP * 2),
    "of two columns that change places": (
        "ALTER TABLE invoices ALTER amount TYPE int USING customer, ALTER customer TYPE numeric USING amount",
        "",
        SWAP,
    ),
    "to a domain with a default": (
        "ALTER TABLE invoices ALTER amount TYPE whole",
        "CREATE DOMAIN whole AS int DEFAULT 5; UPDATE invoices SET amount = NULL WHERE id = 3",
        SWAP,
    ),
    "with no key": (
        "ALTER TABLE invoices ALTER id TYPE bigint",
        "ALTER TABLE invoices DROP CONSTRAINT invoices_pkey",
        SWAP,
    ),
    "a volatile default": (
        "ALTER TABLE invoices ADD n five NOT NULL DEFAULT floor(random()) CHECK (n = 0)",
        f"{STAMP} CREATE DOMAIN five AS float8 DEFAULT 5",
        ["transaction", "batches", "transaction", "validate", "validate", "transaction"],
    ),
    "a serial column": (
        "ALTER TABLE invoices ADD n bigserial UNIQUE",
        "",
        ["transaction", "batches", "transaction", "validate", "index", "transaction"],
    ),
}
REFUSED = {
    "a view": (TO_CENTS, VIEW, "view owing"),
    "a policy": (TO_CENTS, "CREATE POLICY few ON invoices USING (amount < 5)", "policy few"),
    "a rule": (TO_CENTS, "CREATE RULE still AS ON UPDATE TO invoices DO INSTEAD NOTHING", "rule still"),
    "a deferrable key": (
        TO_CENTS,
        "ALTER TABLE invoices ADD CONSTRAINT one UNIQUE (amount) DEFERRABLE",
        "constraint one",
    ),
    "a history of whole rows": (
        TO_CENTS,
        trigger("keep", "AFTER UPDATE ON invoices", "INSERT INTO history SELECT OLD.*; RETURN NULL"),
        "trigger keep",
    ),
    "inheritance": (TO_CENTS, "CREATE TABLE heir () INHERITS (invoices)", "inheritance"),
    "a view that the file makes": (VIEW + TO_CENTS, "", "view owing"),
    "no cast": ("ALTER TABLE customers ALTER email TYPE int", "", "cannot be cast"),
    "a key that would not fit": ("ALTER TABLE invoices ALTER customer TYPE text", LINKED, "payer"),
    "a domain with a check": (
        "ALTER TABLE invoices ALTER amount TYPE positive",
        "CREATE DOMAIN positive AS numeric CHECK (VALUE > 0)",
        "domain",
    ),
}


def finish(db):
    ok(db, "resume", 1)
    return db.cli("finalize", 1)


@pytest.mark.parametrize(("text", "setup", "kinds"), RUN.values(), ids=RUN)
def test_it_gives_what_alter_table_gives(db, text, setup, kinds):
    assert files.run_file(db, text, *MOVE, setup=setup) == kinds
    assert db.value("SELECT count(*) FROM pg_attribute WHERE attname ~ '^bgops_'") == 0


@pytest.mark.parametrize(("text", "setup", "words"), REFUSED.values(), ids=REFUSED)
@pytest.mark.usefixtures("unhurried")
def test_what_cannot_be_carried_over_is_named(db, text, setup, words):
    assert words in files.refused(db, text, *MOVE, setup=setup)


def test_it_needs_leave_to_move_the_column_or_to_block(db):
    assert "--allow move-column" in files.refused(db, TO_CENTS)
    ok(db, "run", TO_CENTS, *files.ONLINE, "--allow", "blocking")
    assert db.rows("SELECT * FROM invoices WHERE id = 1") == [(1, 2, 25, "paid")]


def test_the_application_writes_and_fires_its_triggers_meanwhile(db):
    reference = files.prepare(db, LINKED + STAMP)
    files.stop_in_batches(db, WIDEN + TO_CENTS, *MOVE)
    writes = """UPDATE invoices SET amount = 3, customer = 7 WHERE id IN (1, 80); DELETE FROM customers WHERE id = 9;
        INSERT INTO customers (email) VALUES ('new'); INSERT INTO invoices (customer, amount) VALUES (51, 2);
        UPDATE invoices SET id = -id WHERE id = 85;"""
    db.execute(writes)
    assert finish(db).returncode == 0
    files.require_same(db, reference, writes + WIDEN + TO_CENTS)


def test_a_trigger_that_the_file_disables_still_fires_for_the_application(db):
    files.prepare(db, STAMP)
    files.stop_in_batches(
        db,
        "ALTER TABLE invoices DISABLE TRIGGER stamp; UPDATE invoices SET amount = 1; "
        "ALTER TABLE invoices ENABLE TRIGGER stamp",
    )
    db.execute("UPDATE invoices SET customer = 1 WHERE id = 70")
    assert finish(db).returncode == 0
    assert db.rows("SELECT id FROM invoices WHERE state = 'edited'") == [(70,)]


@pytest.mark.parametrize("when", ["before", "set aside", "meanwhile"])
def test_the_swap_waits_for_a_value_that_does_not_convert(db, when):
    spoil, mend = (f"UPDATE customers SET email = '{value}' WHERE id = 5;" for value in ("cx", "c7"))
    reference = files.prepare(db)
    if when == "meanwhile":
        files.stop_in_batches(db, TO_NUMBER, *MOVE)
        db.execute(spoil)
        failed = finish(db)
    else:
        db.execute(spoil)
        failed = db.cli("run", TO_NUMBER, *files.ONLINE, *MOVE, "--skip-errors", int(when == "set aside"))
    assert (failed.returncode, db.value("SELECT email FROM customers WHERE id = 5")) == (1, "cx")
    db.execute(mend)
    ok(db, "run", TO_NUMBER, *MOVE)
    files.require_same(db, reference, mend + TO_NUMBER)


def test_a_corrected_change_begins_again(db):
    reference = files.prepare(db)
    text = (
        "ALTER TABLE invoices ADD note text; UPDATE invoices SET state = 'a'; "
        "ALTER TABLE invoices ALTER amount TYPE int USING 90 / ({})"
    )
    assert db.cli("run", text.format("id - 70"), *files.ONLINE, *MOVE).returncode == 1
    ok(db, "run", text.format("id"), *files.ONLINE, *MOVE)
    files.require_same(db, reference, text.format("id"))


def test_it_does_not_swap_if_its_trigger_was_switched_off(db):
    files.prepare(db)
    files.stop_in_batches(db, TO_CENTS, *MOVE)
    db.execute("""ALTER TABLE invoices DISABLE TRIGGER USER; UPDATE invoices SET amount = 7 WHERE id = 1;
        ALTER TABLE invoices ENABLE TRIGGER USER""")
    assert "was disabled" in finish(db).stderr
    assert db.value("SELECT amount FROM invoices WHERE id = 1") == 7


def test_a_twin_that_fails_rejects_no_write_and_a_cancel_leaves_no_trace(db):
    reference = files.prepare(db, f"{LINKED}{STAMP} ALTER TABLE invoices ADD UNIQUE (amount)")
    failed = db.cli("run", f"{WIDEN} ALTER TABLE invoices ALTER amount TYPE int", *files.ONLINE, *MOVE)
    assert (failed.returncode, "must be unique" in failed.stderr) == (1, True)
    assert db.value("SELECT count(*) FROM pg_class WHERE relname ~ '^bgops_1_'") == 0
    ok(db, "cancel", 1)
    files.require_same(db, reference, "")


def test_a_key_that_fails_on_its_twin_can_be_retried_and_deferred_meanwhile(db):
    reference = files.prepare(
        db, "ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers DEFERRABLE"
    )
    text = "ALTER TABLE customers ALTER id TYPE bigint USING CASE WHEN email = 'c7' THEN -7 ELSE id END;"
    assert "which breaks FOREIGN KEY" in db.cli("run", text, *files.ONLINE, *MOVE).stderr
    mend = "UPDATE customers SET email = 'seven' WHERE id = 7;"
    db.execute(mend)
    late = (
        "BEGIN; SET CONSTRAINTS payer DEFERRED; INSERT INTO invoices VALUES (99, 77); "
        "INSERT INTO customers VALUES (77); COMMIT;"
    )
    with db.connect(autocommit=False) as reader:
        reader.execute("SELECT FROM invoices")
        run = db.start("run", text, *MOVE)
        wait_until(
            lambda: db.value("SELECT step = step_count FROM bgops.background_operation_workers"), "the swap"
        )
        db.execute(late)
    assert run.wait(30) == 0
    files.require_same(db, reference, mend + late + text)


def test_a_cancel_removes_a_column_whose_default_is_not_yet_filled_in(db):
    reference = files.prepare(db)
    files.stop_in_batches(db, "ALTER TABLE invoices ADD token uuid NOT NULL DEFAULT gen_random_uuid()")
    ok(db, "cancel", 1)
    files.require_same(db, reference, "")


def test_a_default_that_is_set_again_stays_until_the_swap(db):
    files.prepare(db, "ALTER TABLE invoices ALTER amount SET DEFAULT 2")
    files.stop_in_batches(
        db,
        f"ALTER TABLE invoices ALTER amount DROP DEFAULT; UPDATE invoices SET state = 'a'; {TO_CENTS} "
        "ALTER TABLE invoices ALTER amount SET DEFAULT 200",
        *MOVE,
    )
    assert db.value("INSERT INTO invoices DEFAULT VALUES RETURNING amount") == 2


def test_it_names_what_a_file_leaves_narrow(db):
    files.prepare(db, LINKED)
    partly, wholly = (
        json.loads(ok(db, "plan", text, *MOVE, "--json"))["warnings"]
        for text in (WIDEN.partition(";")[0], WIDEN)
    )
    lines = "ALTER TABLE invoices ALTER customer TYPE bigint; ALTER SEQUENCE customers_id_seq AS bigint;"
    assert ([each.endswith(lines) for each in partly], wholly) == ([True], [])


@pytest.mark.parametrize(
    "setup",
    [
        "SELECT setval('customers_id_seq', 1100000000)",
        (
            "ALTER TABLE customers ALTER id DROP DEFAULT; DROP SEQUENCE customers_id_seq; "
            "INSERT INTO customers VALUES (2e9)"
        ),
        f"{WIDEN} ALTER TABLE invoices ALTER customer TYPE int2; SELECT setval('customers_id_seq', 20000)",
        "CREATE SEQUENCE numbers INCREMENT -1 MINVALUE -99; SELECT setval('numbers', -50)",
    ],
    ids=["sequence", "no sequence", "referring column", "no column"],
)
@pytest.mark.usefixtures("unhurried")
def test_check_prints_the_file_that_widens_a_key(db, setup):
    def warnings():
        findings = json.loads(ok(db, "check", "--json"))["findings"]
        return [
            each["message"] for each in findings if (each["subject"], each["level"]) == ("keys", "warning")
        ]

    files.prepare(db, LINKED + setup)
    (warning,) = warnings()
    done = db.cli("run", warning.partition("move-column: ")[2], *files.ONLINE, *MOVE)
    assert (done.returncode, "warning" in done.stderr, warnings()) == (0, False, []), done.stderr
