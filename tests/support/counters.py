"""Tables of counters. Work on them is `SET n = n + 1`, so a repeated row ends at 2 and a missed one at 0."""

from collections.abc import Iterator
from contextlib import contextmanager

from tests.support.commands import Process
from tests.support.database import Database
from tests.support.waiting import wait_until

# The columns of each kind of key, as expressions of the row's number.
KEYS = {
    "bigint": {"id": "i::bigint"},
    "sparse": {"id": "(i - 100) * 1000000000000"},
    "uuid": {"id": "md5(i::text)::uuid"},
    "text": {"id": "md5(i::text) || ' é'"},
    "timestamp": {"id": "timestamptz '2020-03-04' + i * interval '61.000001 seconds'"},
    "composite": {"tenant": "i % 7", "id": "md5(i::text)"},
}

ROWS = 5000
# At this pace ROWS take 25 seconds, so the operation is still going when a test acts on it.
SLOW = ("--batch-size", 10, "--sleep", "50ms")
# A batch that meets a locked row stays in flight until the test lets go.
PATIENT = ("--batch-size", 1000, "--lock-timeout", "50s", "--batch-timeout", "50s")

_RECORDER = """
CREATE TABLE batches (target text, began timestamptz, ended timestamptz);
CREATE FUNCTION record_batch() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    began timestamptz := clock_timestamp();
BEGIN
    PERFORM pg_sleep(TG_ARGV[0]::float8);
    INSERT INTO batches VALUES (TG_TABLE_NAME, began, clock_timestamp());
    RETURN NULL;
END $$"""

_MOST_AT_ONCE = """
SELECT coalesce(max(open), 0) FROM (
    SELECT sum(step) OVER (ORDER BY moment, step) AS open
    FROM batches, LATERAL (VALUES (began, 1), (ended, -1)) AS edges (moment, step)) AS counted"""

# A batch may also wait briefly for another of bgops's transactions, before it has changed anything.
_BLOCKED_BATCH = """
SELECT batch.pid FROM pg_stat_activity batch, pg_stat_activity blocker
WHERE batch.datname = current_database() AND batch.application_name LIKE 'bgops operation%'
  AND batch.wait_event = 'transactionid'
  AND blocker.pid = ANY (pg_blocking_pids(batch.pid)) AND blocker.application_name NOT LIKE 'bgops%'"""

_OPEN_TRANSACTIONS = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND application_name LIKE 'bgops%' AND state <> 'idle'"""


def create(db: Database, table: str = "t", rows: int = ROWS, key: str = "bigint") -> str:
    """Returns the statement that adds one to every counter."""
    columns = ", ".join(f"{expression} AS {name}" for name, expression in KEYS[key].items())
    db.execute(
        f"CREATE TABLE {table} AS SELECT {columns}, 0 AS n FROM generate_series(1, {rows}) AS i;"
        f"ALTER TABLE {table} ADD PRIMARY KEY ({', '.join(KEYS[key])}); ANALYZE {table}"
    )
    return f"UPDATE {table} SET n = n + 1"


def counts(db: Database, table: str = "t") -> dict[int, int]:
    """How many rows have each value."""
    return dict(db.rows(f"SELECT n, count(*) FROM {table} GROUP BY n"))


def record_batches(db: Database, *tables: str, seconds: float = 0) -> None:
    """The server notes in `batches` when it ran each statement that commits, and makes it last that long."""
    if not db.value("SELECT to_regclass('batches')"):
        db.execute(_RECORDER)
    for table in tables:
        db.execute(
            f"CREATE TRIGGER record AFTER UPDATE OF n ON {table} EXECUTE FUNCTION record_batch('{seconds}')"
        )


def most_batches_at_once(db: Database) -> int:
    """By the server's record, which owes nothing to bgops's tables."""
    return db.value(_MOST_AT_ONCE)


def ok(db: Database, *args: object) -> str:
    result = db.cli(*args)
    assert result.returncode == 0, f"{args} exited {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def enqueue(db: Database, *args: object) -> int:
    return int(ok(db, "enqueue", *args))


def hurry(db: Database, operation: int) -> None:
    """Undoes SLOW."""
    ok(db, "tune", operation, "--batch-size", 1000, "--sleep", "off")


def field(db: Database, operation: int, name: str) -> object:
    return db.value(f"SELECT {name} FROM bgops.operations WHERE id = %s", [operation])


def statuses(db: Database) -> list[str]:
    return [status for (status,) in db.rows("SELECT status FROM bgops.operations ORDER BY id")]


def slots(db: Database) -> int:
    return db.value("SELECT count(*) FROM bgops.slots")


def await_status(db: Database, operation: int, status: str) -> None:
    wait_until(lambda: field(db, operation, "status") == status, f"operation {operation} to be {status}")


def await_batch(db: Database, operation: int) -> None:
    """Returns when one more batch has committed."""
    before = field(db, operation, "batches") or 0
    wait_until(lambda: (field(db, operation, "batches") or 0) > before, f"a batch of operation {operation}")


def expire_leases(db: Database) -> None:
    db.execute("UPDATE bgops.slots SET expires_at = now() - interval '1 second'")


@contextmanager
def row_locked(db: Database, table: str = "t", key: int = 2500) -> Iterator[None]:
    with db.connect(autocommit=False) as application:
        application.execute(f"SELECT FROM {table} WHERE id = {key} FOR UPDATE")
        yield
        application.close()


def await_blocked_batch(db: Database) -> int:
    """Returns the backend of a batch that has changed some rows and waits for a locked one."""
    return wait_until(lambda: db.value(_BLOCKED_BATCH), "a batch to reach the locked row")


def freeze_between_transactions(db: Database, runner: Process) -> None:
    """Freezes the only runner at a moment when it has no transaction open, and so holds no lock."""

    def froze_at_rest() -> bool:
        runner.freeze()
        if is_busy := db.value(_OPEN_TRANSACTIONS):
            runner.thaw()
        return not is_busy

    wait_until(froze_at_rest, "the runner to be between transactions")


def configure(db: Database, text: str = "", **stored: object) -> None:
    """Writes the bgops.toml that commands find in their folder."""
    lines = ["[databases.main]", *(f"{name} = {value!r}" for name, value in stored.items()), text]
    (db.folder / "bgops.toml").write_text("\n".join(lines))
