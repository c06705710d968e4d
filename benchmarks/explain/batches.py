"""A batch: finding its end, and changing its rows."""

import statistics
from collections.abc import Iterator

from benchmarks.data import fill_items
from benchmarks.explain.plans import Plan, Recording, analyze
from benchmarks.harness import Figure, require
from bgops.db.keys import Range
from bgops.db.session import Connection
from bgops.planning import kinds
from bgops.planning.requests import MARKINGS
from bgops.ranges.step import RangeStep
from bgops.steps.key_walk import WALKING
from bgops.store import jobs, operations
from bgops.store.operations import Record
from tests.support import Cluster, Database

SIZE = 1000

# Each kind of key: the table's columns, its n-th row among `rows`, and its primary key.
KEYS = {
    "integer": ("id bigint", "n * 3", "id"),
    "uuid": ("id uuid", "md5(n::text)::uuid", "id"),
    "composite": ("tenant int, id bigint", "(n - 1) * 2 / {rows}, n", "tenant, id"),
    "partitioned": ("id bigint", "n", "id"),
}


def _queued(database: Database, connection: Connection, *command: str) -> tuple[Record, RangeStep, Range]:
    record = operations.load(connection, int(database.ok(*command)))
    (whole,) = jobs.ranges_left(connection, record)
    return record, kinds.load(record), whole


def _after(connection: Connection, step: RangeStep, whole: Range, rows: int) -> Range:
    return Range(step.walker.next_chunk(connection, whole, rows).span.high, whole.high)


def _changing(connection: Connection, sql: str, pending: str) -> tuple[Plan, float]:
    before = connection.run(pending).rows[0]["count"]
    plan = analyze(connection, sql)
    changed = before - connection.run(pending).rows[0]["count"]
    require(changed >= SIZE * 0.9, "a full batch")
    return plan, plan.buffers / changed


def _marking(cluster: Cluster, kind: str, rows: int, plans: bool) -> Iterator[Figure]:
    _, change, condition = MARKINGS[kind]
    costs: dict[str, list[float]] = {"ours": [], "theirs": []}
    with cluster.database() as database, Connection(database.url) as connection:
        for name in costs:
            fill_items(database, rows, name=name)
        _, step, whole = _queued(database, connection, "registry", kind, "ours")
        # The first of these only warms up: it is the one that makes the table's free space map.
        for position in (SIZE * 20, SIZE, rows - SIZE * 2):
            span = step.walker.next_chunk(connection, _after(connection, step, whole, position), SIZE).span
            (in_range,) = step.walker.conditions(connection, span)
            ours = step.sql(in_range)
            window = f"id > {span.low[0]} AND id <= {span.low[0]} + 10000"
            first = f"SELECT id FROM theirs WHERE {condition} AND {window} ORDER BY id LIMIT {SIZE}"
            theirs = f"UPDATE theirs SET {change} WHERE id IN ({first})"
            for name, sql in (("ours", ours), ("theirs", theirs)):
                plan, cost = _changing(connection, sql, f"SELECT count(*) FROM {name} WHERE {condition}")
                costs[name].append(cost)
                if plans and position == SIZE:
                    plan.show(f"a {kind} batch, {name}")
    (_, start, end), theirs_cost = costs["ours"], statistics.mean(costs["theirs"][1:])
    name = f"a {kind} batch, for each row changed"
    yield Figure(
        name, (start + end) / 2, "buffers", at_most=round(theirs_cost, 2), note="the ceiling is GitLab's form"
    )
    yield Figure("  at the table's end, against its start", end / start, "times", at_most=1.05)


def _finding(database: Database, kind: str, rows: int, plans: bool) -> Iterator[float]:
    columns, values, key = KEYS[kind]
    table = f"{kind}_{rows}"
    if kind == "partitioned":
        database.execute(f"CREATE TABLE {table} ({columns}, v int) PARTITION BY RANGE (id)")
        for part in range(2):
            ends = f"FROM ({part * rows // 2 + 1}) TO ({(part + 1) * rows // 2 + 1})"
            database.execute(f"CREATE TABLE {table}_{part} PARTITION OF {table} FOR VALUES {ends}")
    else:
        database.execute(f"CREATE TABLE {table} ({columns}, v int)")
    database.execute(
        f"INSERT INTO {table} SELECT {values.format(rows=rows)} FROM generate_series(1, {rows}) n"
    )
    database.execute(f"ALTER TABLE {table} ADD PRIMARY KEY ({key})")
    database.execute(f"VACUUM (ANALYZE) {table}")
    with Connection(database.url) as connection:
        record, step, whole = _queued(database, connection, "enqueue", f"UPDATE {table} SET v = 1")
        for position in (2, rows // 2 + 2, rows - SIZE * 2 - 10):
            with connection.transaction(record.settings, WALKING):
                recording, costs, rest = (
                    Recording(connection),
                    [],
                    _after(connection, step, whole, position),
                )
                # Where a batch begins on a leaf page decides whether it needs one more, so several are averaged.
                for shift in range(0, SIZE, 47):
                    span = _after(connection, step, rest, shift + 1)
                    require(step.walker.next_chunk(recording, span, SIZE).rows == SIZE, "a full batch")
                    costs.append(sum(plan.buffers for plan in recording.plans) - sum(costs))
            if plans and position == 2:
                recording.plans[0].show(f"finding a batch's end, {kind} key, {rows:,} rows")
            yield statistics.mean(costs)


def figures(cluster: Cluster, rows: int, *, plans: bool) -> Iterator[Figure]:
    for kind in MARKINGS:
        yield from _marking(cluster, kind, rows, plans)
    with cluster.database() as database:
        for kind in KEYS:
            costs = [cost for size in (rows // 10, rows) for cost in _finding(database, kind, size, plans)]
            note = f"{min(costs):.1f} to {max(costs):.1f} buffers for {SIZE:,} rows"
            name = f"finding a batch's end, {kind} key: spread over positions and sizes"
            yield Figure(name, round(max(costs) - min(costs)), "buffers", at_most=1, note=note)
