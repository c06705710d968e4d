"""The scheduler's pick, on the data of GitLab's published benchmark."""

from collections.abc import Iterator

from benchmarks.explain.plans import Plan, analyze
from benchmarks.harness import Figure, require
from bgops.db.session import Connection
from bgops.store import slots
from tests.support import Cluster, Database

PICKED = 5
PARTITIONS = 11
OPERATIONS = "bgops.background_operation_workers"

# Five tables in equal shares. Of each one's rows a tenth has a hold that ended two days ago, a tenth has one
# that ends in two days, and the rest go round statuses 0 to 4. A hold always has an end here, so those of the
# rest that are held get one that is over.
PUBLISHED = """
    SELECT CASE WHEN n / 5 % 10 < 2 THEN 2 ELSE n / 50 % 5 END AS status, NULL::bigint AS blocked_by,
           CASE n / 5 % 10 WHEN 0 THEN now() - interval '2 days' WHEN 1 THEN now() + interval '2 days'
                           ELSE created_at END AS hold"""
ALL_HELD = "SELECT 2 AS status, NULL::bigint AS blocked_by, created_at + interval '32 days' AS hold"
ALL_BLOCKED = "SELECT 0 AS status, n::bigint AS blocked_by, NULL::timestamptz AS hold"


def _load(database: Database, partitions: int, rows: int, kinds: str) -> None:
    with database.connect() as connection:
        connection.execute("UPDATE bgops.control SET partition_age = '0'; SELECT setseed(0)")
        for partition in range(1, partitions + 1):
            connection.execute("SELECT bgops.open_partition()")
            connection.execute(f"""
                INSERT INTO {OPERATIONS} (
                    partition, status, created_at, due_at, on_hold_until, blocked_by, finished_at, error,
                    table_name, relation, family, settings, ordered)
                SELECT {partition}, status, created_at,
                       CASE WHEN status = 2 THEN hold WHEN status = 0 AND blocked_by IS NULL THEN created_at END,
                       CASE status WHEN 2 THEN hold END, blocked_by, CASE status WHEN 3 THEN now() END,
                       CASE status WHEN 4 THEN 'failed' END, 'table_' || n % 5, 0, '{{}}', '{{}}', false
                FROM (SELECT n, now() - random() * interval '30 days' AS created_at
                      FROM generate_series(1, {rows}) AS n) AS made, LATERAL ({kinds}) AS kind""")
        connection.execute(f"VACUUM (ANALYZE) {OPERATIONS}")


def _warm(connection: Connection, sql: str) -> Plan:
    connection.run(sql)
    return analyze(connection, sql)


def _ours(connection: Connection, expected: int) -> Plan:
    partitions = slots.survey(connection).partitions
    plain = f"SELECT id FROM {OPERATIONS} WHERE due_at <= now() ORDER BY due_at, id LIMIT {PICKED}"
    right = [row["id"] for row in connection.run(plain).rows]
    require(slots.pick(connection, partitions, PICKED) == right and len(right) == expected, "the longest due")
    return _warm(connection, slots.pick_query(partitions, PICKED))


def _rivals(connection: Connection) -> Iterator[tuple[str, Plan]]:
    plain = f"SELECT id FROM {OPERATIONS} WHERE due_at <= now() ORDER BY due_at LIMIT {PICKED}"
    yield "one query on the parent, on the same index", _warm(connection, plain)
    arms = (
        f"(SELECT id, partition, created_at FROM {OPERATIONS} WHERE partition = {partition} AND status IN (0, 2) "
        f"AND (on_hold_until IS NULL OR on_hold_until < now()) ORDER BY created_at LIMIT {PICKED})"
        for partition in range(1, PARTITIONS + 1)
    )
    theirs = f"SELECT id FROM ({' UNION ALL '.join(arms)}) due ORDER BY partition, created_at LIMIT {PICKED}"
    connection.run(
        f"CREATE INDEX ON {OPERATIONS} (created_at) INCLUDE (id, partition, on_hold_until) WHERE status IN (0, 2)"
    )
    yield "GitLab's query, on a partial covering index", _warm(connection, theirs)


def figures(cluster: Cluster, rows: int, *, plans: bool) -> Iterator[Figure]:
    cases = (
        (f"the pick of {PICKED}", PARTITIONS, rows, PUBLISHED, 50),
        ("the pick with every operation held", PARTITIONS, rows, ALL_HELD, 60),
        ("the pick with every operation behind another", PARTITIONS, rows, ALL_BLOCKED, 60),
        ("the pick with ten times the rows", PARTITIONS, rows * 10, PUBLISHED, 60),
        ("the pick with 50 partitions", 50, rows, PUBLISHED, 5 * 50),
    )
    for place, (name, partitions, size, kinds, ceiling) in enumerate(cases):
        with cluster.database() as database:
            _load(database, partitions, size, kinds)
            with Connection(database.url) as connection:
                plan = _ours(connection, PICKED if kinds is PUBLISHED else 0)
                rivals = list(_rivals(connection)) if place < 2 else []
        if plans:
            for title, shown in [(name, plan), *rivals]:
                shown.show(title)
        yield Figure(name, plan.buffers, "buffers", at_most=ceiling, note=plan.times)
        yield from (
            Figure(f"  {title}", rival.buffers, "buffers", note=rival.times) for title, rival in rivals
        )
