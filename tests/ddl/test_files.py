"""A migration file leaves what psql leaves, or is refused with nothing changed."""

import pytest

from tests.support import files
from tests.support.triggers import trigger

T, B, INDEX, V = "transaction", "batches", "index", "validate"
EVENTS = """CREATE TABLE events (id int, day int, customer int) PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (5); CREATE TABLE late PARTITION OF events DEFAULT;
INSERT INTO events SELECT n, n % 10, 1 + n % 50 FROM generate_series(1, 100) n"""
LINKED = (
    "ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers ON DELETE CASCADE"
)
MOVED = trigger("moved", "BEFORE UPDATE ON events", "NEW.customer := 0; RETURN NEW")
STAMP = trigger("stamp", "BEFORE UPDATE ON invoices", "NEW.state := 'edited'; RETURN NEW")

# Each has the file, what is there before it, and the kinds of its steps.
RUN = {
    "a backfill": (files.CENTS, "", [T, B, V, INDEX, V, T]),
    "constraints inside ADD COLUMN": (
        (
            "ALTER TABLE invoices ADD payer int DEFAULT 1 NOT NULL CHECK (payer > 0) REFERENCES customers DEFERRABLE, "
            'ADD "Code" text UNIQUE'
        ),
        "",
        [T, V, V, T, INDEX],
    ),
    "names that are taken": (
        "CREATE INDEX ON invoices (state); ALTER TABLE invoices ADD CHECK (amount > 0), ADD UNIQUE (amount)",
        "CREATE INDEX ON invoices (state); ALTER TABLE invoices ADD CHECK (amount < 99), ADD UNIQUE (amount)",
        [INDEX, INDEX, V],
    ),
    "what the user left NOT VALID": (
        (
            "ALTER TABLE invoices ADD CONSTRAINT low CHECK (amount < 1) NOT VALID, "
            "ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers NOT VALID; "
            "ALTER TABLE invoices VALIDATE CONSTRAINT payer"
        ),
        "",
        [T, V],
    ),
    "a partitioned table": (
        (
            "CREATE INDEX ON events (customer); ALTER TABLE events ADD PRIMARY KEY (id, day); "
            "ALTER TABLE events ADD FOREIGN KEY (customer) REFERENCES customers, ADD CHECK (id > 0)"
        ),
        EVENTS,
        [INDEX, INDEX, V, V],
    ),
    "a new value of an enum": (
        "ALTER TYPE mood ADD VALUE 'sad'; UPDATE customers SET mood = 'sad' WHERE tier = 0",
        "CREATE TYPE mood AS ENUM ('glad'); ALTER TABLE customers ADD mood mood",
        [T, B],
    ),
    "a function that the file makes": (
        (
            "CREATE FUNCTION twice(numeric) RETURNS numeric LANGUAGE sql BEGIN ATOMIC SELECT 2 * $1; END; "
            "UPDATE invoices SET amount = twice(amount)"
        ),
        "",
        [T, B],
    ),
    "settings, and the file's own transaction": (
        (
            "BEGIN; SET lock_timeout = 0; SET timezone = 'Asia/Tokyo'; ALTER TABLE customers ADD since text; "
            "UPDATE customers SET since = to_timestamp(id)::text; COMMIT"
        ),
        "",
        [T, B, T],
    ),
    "small tables": (
        (
            "ALTER TABLE tiers ADD rank int; UPDATE tiers SET rank = id; ALTER TABLE tiers ALTER rank TYPE text; "
            "CREATE UNIQUE INDEX ON tiers (rank); INSERT INTO tiers VALUES (7)"
        ),
        "",
        [T],
    ),
    "a new table that is filled from a large one": (
        (
            "CREATE TABLE emails (id int PRIMARY KEY, email text); INSERT INTO emails SELECT id, email FROM customers; "
            "CREATE INDEX ON emails (email)"
        ),
        "",
        [T, B, INDEX],
    ),
    "a key that is dropped and made again": (
        (
            "ALTER TABLE invoices DROP CONSTRAINT payer; CREATE INDEX ON invoices (customer); "
            "ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers"
        ),
        LINKED,
        [INDEX, V],
    ),
    "a trigger that is dropped around a backfill": (
        (
            "DROP TRIGGER stamp ON invoices; UPDATE invoices SET amount = amount + 1; "
            "CREATE TRIGGER stamp BEFORE UPDATE ON invoices FOR EACH ROW EXECUTE FUNCTION stamp()"
        ),
        STAMP,
        [T, B, T],
    ),
    "a trigger and its function, dropped around a backfill": (
        "DROP TRIGGER stamp ON invoices; DROP FUNCTION stamp; UPDATE invoices SET amount = 1;" + STAMP,
        STAMP,
        [T, B, T],
    ),
    "a trigger that is dropped for good, while an index is made again": (
        "DROP INDEX i; DROP TRIGGER stamp ON invoices; UPDATE invoices SET amount = 1; CREATE INDEX i ON invoices (id)",
        f"{STAMP} CREATE INDEX i ON invoices (state)",
        [T, B, INDEX],
    ),
    "a trigger that is dropped from a partition's parent": (
        f"DROP TRIGGER moved ON events; DROP FUNCTION moved; UPDATE early SET id = 0; {MOVED}",
        f"{EVENTS}; {MOVED}",
        [T, B, T],
    ),
    "two indexes that are made again, one concurrently": (
        (
            "DROP INDEX i, j; CREATE INDEX i ON invoices (id); CREATE INDEX j ON invoices (id); "
            "DROP INDEX CONCURRENTLY k; CREATE INDEX CONCURRENTLY k ON invoices (id)"
        ),
        "".join(f"CREATE INDEX {name} ON invoices (state);" for name in "ijk"),
        [INDEX, INDEX, INDEX],
    ),
    "a key that is made again on a renamed column of a renamed table": (
        (
            "ALTER TABLE invoices DROP CONSTRAINT payer; ALTER TABLE invoices RENAME customer TO client; "
            "ALTER TABLE invoices RENAME TO bills; "
            "ALTER TABLE bills ADD CONSTRAINT payer FOREIGN KEY (client) REFERENCES customers"
        ),
        LINKED,
        [T, V],
    ),
    "another primary key": (
        (
            "ALTER TABLE invoices DROP CONSTRAINT invoices_pkey; ALTER TABLE invoices ALTER id DROP NOT NULL; "
            "ALTER TABLE invoices ADD PRIMARY KEY (amount)"
        ),
        "",
        [INDEX],
    ),
    "a key on ONLY a partitioned table": (
        (
            "ALTER TABLE events ALTER id SET NOT NULL, ALTER day SET NOT NULL; "
            "ALTER TABLE ONLY events ADD PRIMARY KEY (id, day); ALTER TABLE ONLY early ADD PRIMARY KEY (id, day); "
            "ALTER TABLE ONLY late ADD PRIMARY KEY (id, day); ALTER INDEX events_pkey ATTACH PARTITION early_pkey; "
            "ALTER INDEX events_pkey ATTACH PARTITION late_pkey"
        ),
        EVENTS,
        [V, V, T, INDEX, INDEX, T],
    ),
    "a copy and its delete": (
        (
            "CREATE TABLE old (LIKE invoices); INSERT INTO old SELECT * FROM invoices WHERE state = 'paid'; "
            "DELETE FROM invoices WHERE state = 'paid'"
        ),
        "",
        [T, B],
    ),
    "statements that can have no transaction": (
        "CREATE INDEX CONCURRENTLY names ON tiers (name); VACUUM tiers; DROP INDEX CONCURRENTLY names",
        "",
        [INDEX, T, T],
    ),
    "a temporary table": (
        (
            "CREATE TEMP TABLE best AS SELECT max(id) AS id FROM tiers; UPDATE tiers SET name = 'top' FROM best "
            "WHERE best.id = tiers.id; CREATE INDEX ON invoices (state)"
        ),
        "",
        [T, INDEX],
    ),
}
# Each has the file, what is there before it, and words of the refusal.
REFUSED = {
    "a mistake in the last line": (f"{files.CENTS}CREATE INDEX ON invoices (cent)", "", "line 6"),
    "a mistake in a late UPDATE": (f"{files.CENTS}UPDATE invoices SET cents = state", "", "line 6"),
    "no online form": ("SELECT 1;\nCLUSTER invoices USING invoices_pkey", "", "--allow blocking"),
    "a stored column": (
        "ALTER TABLE invoices ADD tax numeric GENERATED ALWAYS AS (amount / 5) STORED",
        "",
        "--allow blocking",
    ),
    "a lock around a backfill": (
        "BEGIN; LOCK invoices; UPDATE invoices SET amount = 1; COMMIT",
        "",
        "blocking",
    ),
    "a copy whose source is dropped": (
        (
            "CREATE TABLE emails (email text); INSERT INTO emails SELECT email FROM customers; "
            "ALTER TABLE customers DROP email"
        ),
        "",
        "--allow late-writes",
    ),
    "a key that is missing during a write": (
        f"ALTER TABLE invoices DROP CONSTRAINT payer; DELETE FROM customers WHERE id < 0; {LINKED}",
        LINKED,
        "--allow late-writes",
    ),
    "a trigger that goes with its function": (
        f"DROP FUNCTION stamp CASCADE; UPDATE invoices SET amount = 1; {STAMP}",
        STAMP,
        "--allow late-writes",
    ),
    "a rollback": ("BEGIN; ALTER TABLE tiers ADD rank int; ROLLBACK", "", "ROLLBACK"),
    "a command of psql's": ("ALTER TABLE tiers ADD rank int;\n\\echo done", "", "psql"),
    "only a SELECT": ("SELECT setval('customers_id_seq', 7)", "", "only selects"),
}


@pytest.mark.parametrize(("text", "setup", "kinds"), RUN.values(), ids=RUN)
def test_it_leaves_what_psql_leaves(db, text, setup, kinds):
    assert files.run_file(db, text, setup=setup) == kinds


@pytest.mark.parametrize("before", ["", "SET search_path = public, pg_catalog; SET work_mem = '7MB';"])
def test_a_function_captures_the_users_settings_and_not_those_of_bgops(db, before):
    names = ("search_path", "lock_timeout", "jit", "work_mem", "row_security")
    clauses = " ".join(f"SET {name} FROM CURRENT" for name in names)
    files.run_file(db, f"{before} CREATE FUNCTION one() RETURNS int LANGUAGE sql {clauses} AS 'SELECT 1'")


@pytest.mark.parametrize(("text", "setup", "words"), REFUSED.values(), ids=REFUSED)
@pytest.mark.usefixtures("unhurried")
def test_it_is_refused_with_nothing_changed(db, text, setup, words):
    assert words in files.refused(db, text, setup=setup)


@pytest.mark.parametrize(
    ("name", "guard"), [("no online form", "blocking"), ("a copy whose source is dropped", "late-writes")]
)
def test_the_way_out_of_a_refusal_works(db, name, guard):
    assert files.run_file(db, REFUSED[name][0], "--allow", guard)


COPY = "CREATE TABLE copy (LIKE invoices); INSERT INTO copy SELECT * FROM invoices;"
UNKEPT = "ALTER TABLE invoices ADD n numeric DEFAULT 0; UPDATE invoices SET n = n + amount;"


@pytest.mark.parametrize(
    "text",
    [
        f"{COPY} DELETE FROM invoices WHERE id IN (SELECT id FROM copy)",
        f"{COPY} ALTER TABLE invoices RENAME TO old; ALTER TABLE copy RENAME TO invoices",
        f"{UNKEPT} ALTER TABLE invoices RENAME amount TO old; ALTER TABLE invoices DROP old",
        f"{UNKEPT} DO 'BEGIN ALTER TABLE invoices DROP COLUMN amount; END'",
        "ALTER TABLE invoices ADD status text; UPDATE invoices SET status = state; UPDATE invoices SET state = NULL",
        (
            "ALTER TABLE invoices ADD doc jsonb; UPDATE invoices SET doc = to_jsonb(invoices); "
            "ALTER TABLE invoices DROP state"
        ),
        f"{files.CENTS} UPDATE invoices SET state = cents; ALTER TABLE invoices DROP amount",
        (
            "CREATE FUNCTION owed(int) RETURNS numeric LANGUAGE sql AS 'SELECT amount FROM invoices WHERE id = $1'; "
            "ALTER TABLE invoices ADD n numeric; UPDATE invoices SET n = owed(id); ALTER TABLE invoices DROP amount"
        ),
    ],
    ids=["by the copy", "swap", "rename", "DO", "overwrite", "whole row", "chain", "function"],
)
def test_every_way_to_destroy_what_was_copied_is_refused(db, text):
    assert "--allow late-writes" in files.refused(db, text)


def test_a_file_cannot_keep_an_undo(db):
    assert "--keep-undo" in files.refused(db, files.CENTS, "--keep-undo", "1h")


def test_a_rehearsal_draws_no_number(db):
    text = "SELECT nextval('customers_id_seq'); INSERT INTO customers DEFAULT VALUES; CREATE INDEX ON invoices (state)"
    assert files.run_file(db, text) == [T, INDEX]


def test_the_oracle_notices_a_statement_that_blocks(db):
    files.prepare(db)
    files.forbid_blocking(db)
    assert "kept writers out" in files.psql(db, "ALTER TABLE invoices ALTER amount SET NOT NULL").stderr


def test_it_runs_through_pgbouncer(db, pgbouncer):
    reference = files.prepare(db)
    pgbouncer(db).ok("run", files.CENTS, *files.ONLINE)
    files.require_same(db, reference, files.CENTS)


def test_it_runs_in_every_schema(db):
    db.execute(
        "".join(f"CREATE SCHEMA {each}; SET search_path = {each}; {files.BILLING}" for each in ("t1", "t2"))
    )
    reference = db.clone()
    assert db.cli("run", files.CENTS, *files.ONLINE, "--schemas", "t*").returncode == 0
    files.require_same(
        db, reference, "".join(f"SET search_path = {each}; {files.CENTS}" for each in ("t1", "t2"))
    )


def test_files_that_are_queued_together_run_in_order(db):
    reference, texts = (
        files.prepare(db),
        [files.CENTS, "UPDATE invoices SET cents = 0; COMMENT ON COLUMN invoices.cents IS 'a'"],
    )
    for text in texts:
        assert db.cli("enqueue", text, *files.ONLINE).returncode == 0
    assert db.cli("schedule").returncode == 0
    files.require_same(db, reference, "".join(texts))
