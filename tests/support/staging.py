"""Keeps an operation in its staging statement for as long as a test wants."""

from collections.abc import Iterator
from contextlib import contextmanager

from tests.support.database import Database
from tests.support.waiting import wait_until

# A term for a statement's filter. It is always true, and only staging waits in it.
GATE = "(SELECT gate())"

_FUNCTION = """
CREATE OR REPLACE FUNCTION gate() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF current_query() LIKE '%bgops.stage(%' THEN
        PERFORM pg_sleep({seconds});
        WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP
            PERFORM pg_sleep(0.02);
        END LOOP;
    END IF;
    RETURN true;
END $$"""

# The sessions that are in the middle of a staging statement.
AT_THE_GATE = """
SELECT pid, application_name FROM pg_stat_activity
WHERE datname = current_database() AND state = 'active' AND query LIKE '%bgops.stage(%' AND pid <> pg_backend_pid()"""


def create_gate(db: Database, seconds: float = 0) -> None:
    """Staging takes that long to pass it, even while it is open."""
    db.execute(_FUNCTION.format(seconds=seconds))


@contextmanager
def gate_closed(db: Database) -> Iterator[None]:
    with db.connect() as keeper:
        keeper.execute("SELECT pg_advisory_lock(1)")
        yield


def await_staging(db: Database) -> int:
    """Returns the backend that stages."""
    return wait_until(lambda: db.value(AT_THE_GATE), "staging to begin")


def staged_chunks(db: Database, role: str = "app") -> int:
    return db.value("SELECT count(*) FROM bgops.staged_rows", role=role)
