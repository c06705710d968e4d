"""What the dashboard's tests and benchmark share."""

from tests.support.commands import Process
from tests.support.database import Database
from tests.support.waiting import wait_until

TABLE = (
    "CREATE TABLE t AS SELECT id, 0 AS n FROM generate_series(1, 50) id; ALTER TABLE t ADD PRIMARY KEY (id)"
)

_COPIES = """
    WITH copies AS (
        INSERT INTO bgops.background_operation_workers (
            partition, status, due_at, started_at, finished_at, error, paused_by,
            table_name, relation, family, settings, ordered, estimated_rows)
        SELECT partition, s.status, CASE s.status WHEN 0 THEN now() END, now(),
               CASE WHEN s.status IN (3, 6) THEN now() END, CASE s.status WHEN 4 THEN 'it went wrong' END,
               CASE s.status WHEN 5 THEN 'person' END,
               table_name, relation, family, settings, false, 50
        FROM bgops.background_operation_workers, bgops.statuses s, generate_series(1, %s)
        WHERE id = 1 AND s.name = %s
        RETURNING partition, id
    ), steps AS (
        INSERT INTO bgops.steps
        SELECT copy.* FROM copies, bgops.steps s, jsonb_populate_record(s, jsonb_build_object('operation_id', id)) copy
        WHERE s.operation_id = 1
    )
    INSERT INTO bgops.background_operation_jobs (
        partition, operation_id, last_key, rows_examined, rows_changed, batches)
    SELECT partition, id, '{50}', 10, 10, 1 FROM copies"""


def enqueue(db: Database, name: str, *options: object, sql: str = "UPDATE t SET n = n + 1") -> int:
    result = db.cli("enqueue", sql, "--name", name, "--unordered", *options)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def copy_first_operation(db: Database, **counts: int) -> None:
    """Adds so many operations of each status, far faster than they could be queued."""
    for status, count in counts.items():
        db.execute(_COPIES, [count, status])


def start_web(
    db: Database, *options: object, token: str | None = None, fork: bool = True
) -> tuple[Process, str]:
    """The real command on a free port, and its address."""
    process = db.start("web", "--port", 0, *options, env={"BGOPS_WEB_TOKEN": token}, fork=fork)
    wait_until(
        lambda: process.stdout_text.endswith("\n") or process.poll() is not None, "bgops web to listen"
    )
    assert process.poll() is None, process.stderr_text
    return process, process.stdout_text.strip()
