"""Runs a migration file with psql on one database and with bgops on another, and compares the two."""

import difflib
import subprocess
from pathlib import Path

from tests.support.cluster import LocalCluster
from tests.support.database import Database
from tests.support.servers import local_binaries

# With these options, `tiers` is small and the other tables are large.
BATCH = 20
ONLINE = ("--batch-size", BATCH)
BILLING = """
CREATE TABLE tiers (id int PRIMARY KEY, name text); INSERT INTO tiers VALUES (0, 'basic'), (1, 'gold');
CREATE TABLE customers (id serial PRIMARY KEY, email text, tier int);
INSERT INTO customers (email, tier) SELECT 'c' || n, n % 2 FROM generate_series(1, 50) n;
CREATE TABLE invoices (id serial PRIMARY KEY, customer int, amount numeric, state text);
INSERT INTO invoices (customer, amount, state)
SELECT 1 + n % 50, n * 0.25, CASE n % 3 WHEN 0 THEN 'open' ELSE 'paid' END FROM generate_series(1, 90) n;
"""
CENTS = """ALTER TABLE invoices ADD cents bigint;
UPDATE invoices SET cents = amount * 100;
ALTER TABLE invoices ALTER cents SET NOT NULL;
CREATE INDEX ON invoices (cents);
ALTER TABLE invoices ADD FOREIGN KEY (customer) REFERENCES customers;
"""

# The server itself rejects DDL that reads a large table while it holds a lock that keeps writers out.
_FORBID_BLOCKING = f"""
CREATE SCHEMA IF NOT EXISTS bgops_test;
CREATE OR REPLACE FUNCTION bgops_test.forbid() RETURNS event_trigger LANGUAGE plpgsql AS $$
DECLARE
    rows_read bigint := (SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE oid = ANY ({{0}}));
BEGIN
    IF TG_EVENT = 'ddl_command_end' AND rows_read > current_setting('test.rows_read')::bigint + {BATCH} AND EXISTS (
        SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND relation = ANY ({{0}})
        AND mode ~ '^(Share|ShareRowExclusive|Exclusive|AccessExclusive)Lock$')
    THEN
        RAISE 'this % has read a large table while it kept writers out', TG_TAG;
    END IF;
    PERFORM set_config('test.rows_read', coalesce(rows_read, 0)::text, false);
END $$;
DROP EVENT TRIGGER IF EXISTS forbid_start; DROP EVENT TRIGGER IF EXISTS forbid_end;
CREATE EVENT TRIGGER forbid_start ON ddl_command_start EXECUTE FUNCTION bgops_test.forbid();
CREATE EVENT TRIGGER forbid_end ON ddl_command_end EXECUTE FUNCTION bgops_test.forbid()"""


def _program(db: Database, name: str) -> Path:
    return (db.cluster.server.bin if isinstance(db.cluster, LocalCluster) else local_binaries()) / name


def psql(db: Database, text: str) -> subprocess.CompletedProcess[str]:
    command = [_program(db, "psql"), "--no-psqlrc", "--quiet", "--set", "ON_ERROR_STOP=1", db.url]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


def dump(db: Database, *, with_rows: bool = True) -> list[str]:
    """It is sorted, so the order of columns and rows makes no difference."""
    command = [_program(db, "pg_dump"), "--schema-only", "--exclude-schema=bgops*", db.url_for("postgres")]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = [line.rstrip(",") for line in text.splitlines() if line and not line.startswith(("--", "\\"))]
    with db.session() as connection:
        lines += [name for (name,) in connection.execute(_INVALID_INDEXES)]
        for (table,) in connection.execute(_TABLES).fetchall() if with_rows else ():
            lines += [f"{table} {row}" for (row,) in connection.execute(_ROWS.format(table))]
        lines += [line for (line,) in connection.execute(_SEQUENCES)] if with_rows else []
    return sorted(line for line in lines if "forbid" not in line)


_INVALID_INDEXES = "SELECT 'invalid ' || indexrelid::regclass FROM pg_index WHERE NOT indisvalid"
_TABLES = "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname !~ '^(pg_|bgops|information_)'"
_ROWS = "SELECT to_jsonb(whole)::text FROM ONLY {} whole"
_SEQUENCES = (
    "SELECT concat(sequencename, ' is at ', last_value) FROM pg_sequences WHERE schemaname !~ '^bgops'"
)


def differences(wanted: list[str], found: list[str]) -> list[str]:
    return [line for line in list(difflib.unified_diff(wanted, found, n=0))[2:] if not line.startswith("@@")]


def forbid_blocking(db: Database) -> None:
    large = db.value(
        f"SELECT ARRAY(SELECT oid FROM pg_class WHERE relkind = 'r' AND reltuples > {BATCH} AND "
        "relnamespace::regnamespace::text !~ '^(pg_|bgops|information_)')::text"
    )
    db.execute(_FORBID_BLOCKING.format(f"'{large}'::oid[]"), role="postgres")


def prepare(db: Database, setup: str = "") -> Database:
    """Makes the billing tables, and returns a copy of the database for psql."""
    db.execute(f"{BILLING} {setup}")
    analyze(db)
    return db.clone()


def analyze(db: Database) -> None:
    db.execute("ANALYZE " + ", ".join(name for (name,) in db.rows(_TABLES)))


def require_same(db: Database, reference: Database, text: str, *, with_rows: bool = True) -> None:
    """Runs the text on the reference, which must then equal the database."""
    done = psql(reference, text)
    assert done.returncode == 0, done.stderr
    assert differences(dump(reference, with_rows=with_rows), dump(db, with_rows=with_rows)) == []
    assert db.value("SELECT count(*) FROM bgops.leftovers") == 0


def run_file(db: Database, text: str, *options: object, setup: str = "") -> list[str]:
    """Requires psql's result, with no large table blocked. Returns the kinds of its steps."""
    reference = prepare(db, setup)
    if "blocking" not in options:
        forbid_blocking(db)
    done = db.cli("run", "-f", "-", *ONLINE, *options, input=text)
    assert done.returncode == 0, done.stderr
    require_same(db, reference, text)
    return [step["kind"] for step in db.show(1)["steps"]]


def refused(db: Database, text: str, *options: object, setup: str = "") -> str:
    """Requires exit 2, with nothing changed and nothing queued. Returns the message."""
    db.execute(f"{BILLING} {setup}")
    before = dump(db)
    done = db.cli("run", "-f", "-", *ONLINE, *options, input=text)
    assert done.returncode == 2, done.stderr
    assert (differences(before, dump(db)), db.value("SELECT count(*) FROM bgops.operations")) == ([], 0)
    return done.stderr


def stop_in_batches(db: Database, text: str, *options: object) -> None:
    """Starts the file, and leaves it paused after its first batch."""
    done = db.cli("run", text, *ONLINE, "--canary", BATCH, *options)
    assert (done.returncode, db.show(1)["status"]) == (1, "paused"), done.stderr
