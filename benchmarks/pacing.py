"""Whether the limits hold: heap growth, bad rows, rates, and the deadline at a cliff."""

import time
from collections.abc import Iterator

from benchmarks.data import REVERIFY, Task, bgops_run, items, on_a_copy, one_statement
from benchmarks.harness import Figure, durable_cluster, interleaved, require, seconds
from tests.support import Database, wait_until

ROWS = 1_000_000
BAD = [row * 22_003 for row in range(1, 45) if row % 10]
WATCHED_SECONDS = 30
RATE, WAL_RATE = 5000, 2 * 1024**2
DEADLINE_MS = 500

HEAP = "SELECT pg_relation_size('items')"
WAL = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"
CHANGED = "SELECT coalesce(sum(rows_changed), 0)::bigint FROM bgops.operations"


def _heap(template: Database) -> Figure:
    before = template.value(HEAP)
    works = {"statement": one_statement(REVERIFY), "bgops": bgops_run(REVERIFY, "--vacuum-every", "10%")}
    ways = {
        name: on_a_copy(template, REVERIFY, lambda copy, work=work: work(copy) and copy.value(HEAP) / before)
        for name, work in works.items()
    }
    growth = interleaved(ways, rounds=1)
    note = f"one statement: {growth['statement']:.2f}"
    return Figure("heap growth under --vacuum-every 10%", growth["bgops"], "times", at_most=1.2, note=note)


def _bad_rows(template: Database) -> Figure:
    def dirty(copy: Database) -> float:
        took = seconds(lambda: copy.bgops("run", REVERIFY.sql, "--skip-errors", 100, timeout=600))
        require(
            sorted(int(key) for (key,) in copy.show(1)["bad_keys"]) == BAD, f"exactly the {len(BAD)} bad keys"
        )
        return took

    with template.clone() as clean, template.clone() as spoiled:
        for database in (clean, spoiled):
            database.execute("ALTER TABLE items ADD CHECK (verification_state <> 0 OR checksum IS NOT NULL)")
        spoiled.execute("UPDATE items SET checksum = NULL WHERE id = ANY (%s)", [BAD])
        all_but_bad = Task(REVERIFY.sql, f"SELECT ({REVERIFY.left}) - {len(BAD)}")
        took = interleaved(
            {
                "clean": on_a_copy(clean, REVERIFY, bgops_run(REVERIFY)),
                "dirty": on_a_copy(spoiled, all_but_bad, dirty),
            }
        )
    note = f"{took['dirty']:.1f} s against {took['clean']:.1f} s"
    name = f"{len(BAD)} bad rows in a million, against none"
    return Figure(name, took["dirty"] / took["clean"], "times", at_most=1.5, note=note)


def _limit(template: Database, option: str, text: str, limit: int, counter: str) -> Figure:
    with template.clone() as copy:
        copy.start("run", REVERIFY.sql, option, text, "--parallel", 2)
        wait_until(lambda: copy.value(CHANGED), "the first batch")
        began, before = time.perf_counter(), copy.value(counter)
        time.sleep(WATCHED_SECONDS)
        rate = (copy.value(counter) - before) / (time.perf_counter() - began)
        require(copy.show(1)["status"] in ("active", "held"), "the operation to be under way throughout")
    name = f"{option} {text} with two slots, over {WATCHED_SECONDS} s"
    return Figure(name, rate / limit, "of the limit", at_most=1.1, at_least=0.9)


def _cliff(template: Database) -> Figure:
    """No row matches until the last tenth. There all do, and a trigger makes each ten times as costly."""
    longest = (
        "SELECT coalesce(max(extract(epoch FROM clock_timestamp() - xact_start)), 0)::float8 * 1000 "
        "FROM pg_stat_activity WHERE application_name LIKE 'bgops operation %'"
    )
    task = Task(
        f"UPDATE items SET verification_state = 0 WHERE file_id + 0 > {ROWS * 0.9:.0f}",
        f"SELECT count(*) FROM items WHERE (file_id > {ROWS * 0.9:.0f}) <> (verification_state = 0)",
    )

    def watch(copy: Database) -> float:
        copy.execute("""
            CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN NEW.checksum := md5(repeat(NEW.checksum, 1000)); RETURN NEW; END';
            CREATE TRIGGER slow BEFORE UPDATE ON items FOR EACH ROW EXECUTE FUNCTION slow()""")
        process, connection, seen = copy.start("run", task.sql), copy.connect(), [0.0]
        while process.poll() is None:
            seen += connection.execute(longest).fetchone() or ()
            time.sleep(0.003)
        return max(seen)

    note = f"the deadline is {DEADLINE_MS} ms, and a cancelled batch takes a moment to roll back"
    worst = on_a_copy(template, task, watch)()
    return Figure("the longest transaction at a cliff", worst, "ms", at_most=DEADLINE_MS * 1.05, note=note)


def measure() -> Iterator[Figure]:
    with durable_cluster() as cluster, items(cluster, ROWS) as template:
        yield _heap(template)
        yield _bad_rows(template)
        yield _limit(template, "--rate", str(RATE), RATE, CHANGED)
        yield _limit(template, "--max-wal-rate", "2MB", WAL_RATE, WAL)
        yield _cliff(template)
