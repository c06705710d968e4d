"""What an operation costs, counted in rows read, locks and batches."""

import pytest

from bgops.pacing.sizing import BatchStats, Sizing
from tests.support import counters, wait_until
from tests.support.counters import counts, enqueue, field, ok

_READS = """
SELECT coalesce(sum(seq_tup_read), 0) + coalesce(sum((
    SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid)), 0)
FROM pg_stat_user_tables t WHERE schemaname = 'public' AND relname ~ %s"""
_SESSIONS = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND application_name LIKE 'bgops%'"""
_PROBE = """
CREATE TABLE seen (locks bigint, bytes int);
CREATE FUNCTION probe() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO seen SELECT count(*), length(current_query()) FROM pg_locks WHERE pid = pg_backend_pid();
    RETURN NULL;
END $$;
CREATE TRIGGER probe AFTER UPDATE ON t EXECUTE FUNCTION probe()"""
TABLE = "CREATE TABLE t ({}, n int DEFAULT 0) WITH (autovacuum_enabled = off)"
BUMP = "UPDATE t SET n = n + 1"


def reads_of_running(db, *args, tables="^t$"):
    """The rows and index entries that the runner reads. A session publishes its counts when it ends."""

    def reads():
        db.cluster.connections.close(db.name)
        wait_until(lambda: not db.value(_SESSIONS), "bgops's sessions to end")
        return db.value(_READS, [tables])

    operation = enqueue(db, *args)
    before = reads()
    ok(db, "finalize", operation)
    return reads() - before


def partitioned(db, key, rows, partitions=60):
    db.execute(
        f"CREATE TABLE t (id int, day int, n int DEFAULT 0, PRIMARY KEY ({key})) PARTITION BY LIST (day)"
    )
    db.execute(";".join(f"CREATE TABLE p{d} PARTITION OF t FOR VALUES IN ({d})" for d in range(partitions)))
    db.execute(
        f"INSERT INTO t SELECT i, i * {partitions} / {rows} FROM generate_series(0, {rows - 1}) i; ANALYZE t"
    )


def test_batches_stay_on_the_keys_index_when_statistics_are_stale(db):
    db.execute(TABLE.format("id int PRIMARY KEY, tenant int") + "; CREATE INDEX ON t (tenant)")
    db.execute("INSERT INTO t SELECT i, i % 50 FROM generate_series(1, 5000) i; ANALYZE t")
    db.execute("INSERT INTO t SELECT i, 99 FROM generate_series(5001, 10000) i")
    assert reads_of_running(db, f"{BUMP} WHERE tenant = 99", "--batch-size", 250) < 40_000
    assert counts(db) == {0: 5000, 1: 5000}


def test_a_stretch_of_dead_index_entries_is_crossed(db):
    """The policy makes the stretch slow to cross, as millions of dead entries would."""
    counters.create(db, rows=40)
    db.execute("""
        CREATE FUNCTION is_live(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM pg_sleep(0.02) WHERE id BETWEEN 11 AND 30;
            RETURN id NOT BETWEEN 11 AND 30;
        END $$;
        ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY slow ON t USING (is_live(id))""")
    enqueue(db, BUMP, "--allow", "row-security", "--batch-timeout", "200ms", "--batch-size", 8)
    ok(db, "schedule")
    assert (field(db, 1, "status"), field(db, 1, "rows_changed")) == ("finished", 20)


def test_rows_that_tie_on_the_given_key_are_split_into_batches(db):
    db.execute(TABLE.format("id int PRIMARY KEY, day int NOT NULL") + "; CREATE INDEX ON t (day)")
    db.execute("INSERT INTO t SELECT i, i / 2900 FROM generate_series(1, 3000) i; ANALYZE t")
    ok(db, "run", BUMP, "--key", "day", "--batch-size", 500)
    assert counts(db) == {1: 3000}
    assert db.value("SELECT count(*) FROM t GROUP BY xmin::text ORDER BY 1 DESC") <= 500


def test_a_snapshots_batch_of_one_row_does_not_read_the_joined_table_again(db):
    db.execute(f"""
        {TABLE.format("id int PRIMARY KEY, code int")}; INSERT INTO t SELECT i, i FROM generate_series(1, 5001) i;
        CREATE TABLE src AS SELECT i AS code FROM generate_series(1, 30000) i; ANALYZE t, src""")
    statement = f"{BUMP} FROM src WHERE src.code = t.code"
    assert reads_of_running(db, statement, "--batch-size", 500, tables="^src$") == 30_000
    assert (field(db, 1, "method"), counts(db)) == ("snapshot", {1: 5001})


def test_a_long_list_of_ids_is_not_sent_in_each_batch(db):
    counters.create(db, rows=12_000)
    db.execute(_PROBE)
    ok(db, "run", f"{BUMP} WHERE id IN ({', '.join(map(str, range(1, 24_000, 2)))})", "--batch-size", 1000)
    assert counts(db) == {0: 6000, 1: 6000}
    assert db.value("SELECT max(bytes) FROM seen") < 2000


def test_partitions_that_the_filter_rules_out_are_not_read(db):
    partitioned(db, "id, day", rows=6000, partitions=10)
    assert reads_of_running(db, f"{BUMP} WHERE day = 3", "--batch-size", 100, tables="^p[^3]") < 200
    assert counts(db) == {0: 5400, 1: 600}


@pytest.mark.parametrize(("key", "options"), [("day, id", []), ("id, day", ["--method", "list"])])
def test_a_batch_locks_only_the_partitions_of_its_rows(db, key, options):
    partitioned(db, key, rows=600)
    db.execute(_PROBE)
    ok(db, "run", BUMP, "--batch-size", 30, *options)
    assert counts(db) == {1: 600}
    assert db.value("SELECT max(locks) FROM seen") < 100


def test_a_partial_index_that_matches_the_filter_is_used(db):
    db.execute(TABLE.format("id int PRIMARY KEY, is_due boolean"))
    db.execute("INSERT INTO t SELECT i, i % 600 = 0 FROM generate_series(1, 60000) i")
    db.execute("CREATE INDEX ON t (id) WHERE is_due; ANALYZE t")
    assert reads_of_running(db, f"{BUMP} WHERE is_due") < 1000
    assert counts(db)[1] == 100


def test_an_or_of_two_upper_bounds_ends_the_walk(db):
    counters.create(db, rows=5000)
    ok(db, "run", f"{BUMP} WHERE id < 100 OR (id <= 200 AND n = 0)")
    assert (field(db, 1, "rows_examined"), counts(db)[1]) == (200, 200)


def test_batches_do_not_shrink_because_of_a_slow_network():
    """With four columns in the key, a batch takes between 8 and 20 round trips of 5 ms."""
    sizing, sizes = Sizing(), []
    for number in range(200):
        sizes.append(rows := sizing.next_size())
        trips = 0.005 * (8 if rows == 1 else 12 + number * 5 % 9)
        batch = BatchStats(rows, rows, trips + rows * 1e-5, network=trips)
        sizing = sizing.after(batch, batch_time=0.05, deadline=0.5)
    assert min(sizes[100:]) > 1000


def test_batches_do_not_collapse_under_a_fixed_cost_that_grows():
    sizing, sizes = Sizing(), []
    for number in range(300):
        sizes.append(rows := sizing.next_size())
        batch = BatchStats(rows, rows, number * 0.001 + rows * 1e-5)
        sizing = sizing.after(batch, batch_time=0.05, deadline=0.5)
    assert min(sizes[150:]) > 500


def test_a_walk_over_many_partitions_crosses_gaps_in_the_key(db):
    db.execute("CREATE TABLE t (id bigint PRIMARY KEY, n int DEFAULT 0) PARTITION BY HASH (id)")
    db.execute(
        ";".join(
            f"CREATE TABLE p{n} PARTITION OF t FOR VALUES WITH (MODULUS 20, REMAINDER {n})" for n in range(20)
        )
    )
    db.execute("INSERT INTO t SELECT i + i / 40 * 4e18::bigint FROM generate_series(-100, 100) i")
    ok(db, "run", BUMP, "--batch-size", 25, "--parallel", 2)
    assert (counts(db), field(db, 1, "rows_examined")) == ({1: 201}, 201)
