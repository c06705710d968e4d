"""A batch takes a few round trips and a bounded amount of memory, and reads only what it needs."""

import json
import statistics

import pytest

from tests.cost import measuring
from tests.support import Proxy, counters, wait_until
from tests.support.undoing import KEEP, rows, run, undo

FAMILY = """
CREATE TABLE parent (id int PRIMARY KEY, slug text UNIQUE); INSERT INTO parent SELECT g, g
    FROM generate_series(1, 2000) g;
CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent ON DELETE CASCADE); CREATE INDEX ON child (parent);
INSERT INTO child SELECT id, id FROM parent"""
CHAIN = """
CREATE TABLE t (id int PRIMARY KEY, parent int REFERENCES t ON DELETE CASCADE); CREATE INDEX ON t (parent);
INSERT INTO t SELECT g, nullif(g - 1, 0) FROM generate_series(1, 600) g"""


def many_tables(count):
    """Each tenant has a row in each table, and another below that."""
    return (
        "CREATE TABLE tenants (id int PRIMARY KEY); INSERT INTO tenants SELECT generate_series(1, 40);"
        + "".join(
            f"""CREATE TABLE a{n} (id int PRIMARY KEY REFERENCES tenants ON DELETE CASCADE);
                INSERT INTO a{n} TABLE tenants;
            CREATE TABLE b{n} (id int PRIMARY KEY REFERENCES a{n} ON DELETE CASCADE); INSERT INTO b{n} TABLE tenants;"""
            for n in range(count)
        )
    )


def test_a_batch_of_a_cascade_or_its_undo_averages_at_most_eight_round_trips(db):
    """Each batch moves its cursor once. Only its own connection counts, as the scheduler polls by the clock."""
    db.execute(many_tables(5))
    for command in [("run", "DELETE FROM tenants WHERE id > 0", "--cascade", *KEEP), ("undo", 1)]:
        with Proxy(db.port) as proxy:
            trips = proxy.round_trips_between("AS has_moved")
            shown = json.loads(counters.ok(db.via(proxy.port), *command, "--batch-size", 11, "--json"))
        assert 30 < len(trips) <= shown["batches"]
        assert round(statistics.mean(trips)) <= 8


@pytest.mark.parametrize(
    ("parent", "batches"), [("nullif(g - 1, 0)", 10), ("nullif(g + 1, 101)", 10), ("g % 100 + 1", 1)]
)
@pytest.mark.parametrize("statement", ["DELETE FROM t WHERE id > 0", "INSERT INTO t TABLE source"])
def test_an_undo_splits_rows_that_refer_to_each_other_unless_they_form_a_cycle(
    db, statement, parent, batches
):
    db.execute(f"""CREATE TABLE t (id int PRIMARY KEY, parent int REFERENCES t);
        CREATE TABLE source AS SELECT g AS id, {parent} AS parent FROM generate_series(1, 100) g;
        INSERT INTO t SELECT * FROM source WHERE {statement.startswith("DELETE")}""")
    before = rows(db)
    assert undo(db, run(db, statement, "--batch-size", 100), "--batch-size", 10) == []
    assert (rows(db), db.show(2)["batches"]) == (before, batches)


def test_an_undo_looks_its_conflicts_up_and_does_not_scan_an_emptied_parent(icu_server):
    with icu_server.database() as db:
        db.execute(FAMILY)
        run(db, "DELETE FROM parent WHERE id > 2", "--cascade", "--batch-size", 200)
        db.execute("VACUUM ANALYZE parent, child")
        db.execute("INSERT INTO parent SELECT -g, g FROM generate_series(3, 2000, 2) g")
        measuring.of(db, "undo", 1, "--batch-size", 50, code=1)
        read = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables WHERE relname ~ 'parent|conflicts'"
        assert db.value(read) < 50_000


def test_wide_rows_are_saved_and_undone_a_few_megabytes_at_a_time(db):
    db.execute("CREATE TABLE t AS SELECT g AS id, repeat('wide', 250000) AS n FROM generate_series(1, 20) g")
    assert (
        undo(db, run(db, "DELETE FROM t WHERE id > 0", "--batch-timeout", "20s"), "--batch-timeout", "20s")
        == []
    )
    assert db.value("SELECT max(bytes) FROM bgops.saved_chunks") < 3_100_000
    assert (db.value("SELECT sum(length(n)) FROM t"), db.show(2)["batches"] > 2) == (20_000_000, True)


def test_a_small_index_that_matches_the_filter_spares_the_table(icu_server):
    with icu_server.database() as db:
        counters.create(db, rows=60_000)
        db.execute("UPDATE t SET n = 1 WHERE id % 1000 = 0; CREATE INDEX ON t (n) WHERE n > 0; ANALYZE t")
        assert measuring.of(db, "run", "DELETE FROM t WHERE n > 0").rows < 10_000


def test_a_subtree_that_is_cut_from_a_long_chain_keeps_what_it_has_left(db):
    db.execute(CHAIN)
    command = ("run", "DELETE FROM t WHERE id = 1", "--cascade", "--batch-size", 50)
    db.cli(*command, "--canary", 100)
    db.execute("UPDATE t SET parent = NULL WHERE id = 5")
    left = db.value("SELECT count(*) FROM t")
    db.cli("resume", 1)
    assert (db.cli(*command).returncode, db.value("SELECT count(*) FROM t")) == (0, left - 4)


def test_a_running_cascade_follows_a_long_chain_to_its_root_again_after_a_second(db):
    db.execute(CHAIN)
    runner = db.start("run", "DELETE FROM t WHERE id = 1", "--cascade", "--batch-size", 50, "--sleep", "1h")
    wait_until(lambda: len(rows(db)) == 550, "the first batch")
    db.execute("UPDATE t SET parent = NULL WHERE id = 5; SELECT pg_sleep(1)")
    counters.ok(db, "tune", 1, "--sleep", "0s")
    assert (runner.wait(30), len(rows(db))) == (0, 550 - 4)


def test_an_undo_notices_that_another_table_has_taken_a_childs_name(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE log (id int REFERENCES t ON DELETE CASCADE)"
    )
    operation = run(db, "INSERT INTO t SELECT generate_series(1, 4)")
    db.execute("INSERT INTO log VALUES (1)")
    runner = db.start("undo", operation, "--batch-size", 2, "--sleep", "1h")
    wait_until(lambda: len(rows(db)) == 2, "the first batch")
    db.execute("ALTER TABLE log RENAME TO old_log; CREATE TABLE log (id int)")
    counters.ok(db, "tune", 2, "--sleep", "0s")
    assert (runner.wait(30), rows(db, "old_log")) == (1, [(1,)])


def test_links_whose_columns_cannot_be_hashed_alike(db):
    db.execute("""CREATE TABLE t (id text COLLATE "C" PRIMARY KEY, up text COLLATE "POSIX" REFERENCES t,
        at timestamp UNIQUE);
        INSERT INTO t VALUES ('a', NULL, '2020-01-01'); CREATE TABLE notes AS SELECT date '2020-01-01'
            AS day, 'x' AS kind""")
    operation = run(db, "DELETE FROM t WHERE id = 'a'", "--follow", "notes.day=t.at WHERE kind = 'x'")
    assert (rows(db, "notes"), undo(db, operation), len(rows(db, "notes"))) == ([], [], 1)
