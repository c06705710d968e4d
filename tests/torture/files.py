"""Runs migration files beside an application that knows only the old columns, with faults in every step.

The application makes each write twice, in one transaction: in the schema `live`, and in `truth`. At the end psql runs
the file on `truth`, and the two must be equal.
"""

import argparse
import random
import sys
import threading
import time
from collections import Counter

import psycopg

from tests.support import Database, LocalCluster, counters, files, local_cluster

_TABLES = f"""{files.BILLING}
INSERT INTO customers (email, tier) SELECT 'c' || n, n % 2 FROM generate_series(51, 2000) n;
INSERT INTO invoices (customer, amount, state) SELECT 1 + n % 2000, n, 'open' FROM generate_series(1, 4000) n;
ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers; CREATE INDEX
    ON invoices (customer);"""
# The application stops when it sees this, as new code would take over then.
_LAST_LINE = "COMMENT ON TABLE invoices IS 'done';"
_IS_DONE = "SELECT obj_description('live.invoices'::regclass, 'pg_class') IS NOT NULL"
FILES = {
    "a backfill": """ALTER TABLE invoices ADD cents bigint; UPDATE invoices SET cents = amount * 100;
        ALTER TABLE invoices ALTER cents SET NOT NULL; CREATE INDEX ON invoices (cents);
        ALTER TABLE invoices ADD CHECK (cents >= 0), ADD UNIQUE (id, cents); ALTER TABLE invoices DROP amount;""",
    "a lookup": """ALTER TABLE invoices DROP CONSTRAINT payer, ADD tier int REFERENCES tiers;
        ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers ON DELETE CASCADE;
        UPDATE invoices i SET tier = c.tier FROM customers c WHERE c.id = i.customer;
        CREATE INDEX ON invoices (tier);""",
}
_WRITES = (
    "UPDATE {0}.invoices SET amount = amount + 1 WHERE id = {1}",
    "UPDATE {0}.invoices SET customer = 1 + {1} % 2000 WHERE id = {1} + 1",
    "DELETE FROM {0}.invoices WHERE id = {1}",
    """WITH new AS (INSERT INTO live.customers (email, tier) VALUES ('new', {1} % 2) RETURNING id, email, tier),
            bill AS (INSERT INTO live.invoices (customer, amount) SELECT id, {1} FROM new RETURNING id, customer),
            copy AS (INSERT INTO truth.customers TABLE new)
       INSERT INTO truth.invoices (id, customer, amount) SELECT id, customer, {1} FROM bill""",
)
# Without this, a transaction would be over before a fault could strike it.
_SLOW_DDL = """
CREATE SCHEMA bgops_test; GRANT USAGE ON SCHEMA bgops_test TO app;
CREATE FUNCTION bgops_test.linger() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_sleep(0.004) WHERE current_setting('application_name') LIKE 'bgops%';
END $$;
CREATE EVENT TRIGGER linger ON ddl_command_end EXECUTE FUNCTION bgops_test.linger()"""
_AT_WORK = """
SELECT number, CASE WHEN method IS NULL THEN kind ELSE 'batches' END, pid
FROM bgops.background_operation_workers w JOIN bgops.steps ON (operation_id, number) = (w.id, w.step), pg_stat_activity
WHERE datname = current_database() AND application_name LIKE 'bgops operation%' AND state <> 'idle'
    AND kind <> 'pending'"""
_ROWS = "SELECT to_jsonb(whole) FROM {}.{} whole"
_LEFT = """
SELECT name FROM (SELECT relname FROM pg_class WHERE relnamespace = 'live'::regnamespace
    UNION ALL SELECT attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        WHERE relnamespace = 'live'::regnamespace
    UNION ALL SELECT conname FROM pg_constraint WHERE connamespace = 'live'::regnamespace
    UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = 'live'::regnamespace
    UNION ALL SELECT name FROM bgops.leftovers) AS found (name) WHERE name ~ 'bgops'"""
_MOST_SECONDS = 180


class Application(threading.Thread):
    def __init__(self, db: Database, chance: random.Random) -> None:
        super().__init__(daemon=True)
        self._db, self._chance = db, chance
        self.commits, self.errors, self.stop = 0, list[str](), threading.Event()

    def run(self) -> None:
        while not self.stop.is_set():
            try:
                with psycopg.connect(self._db.url, prepare_threshold=None) as connection:
                    while not self.stop.wait(0.003):
                        self._write(connection)
            except psycopg.Error as error:
                if error.sqlstate is None or error.sqlstate.startswith("57P"):
                    time.sleep(0.05)
                elif self._db.value(_IS_DONE):
                    return
                else:
                    self.errors.append(str(error))

    def _write(self, connection: psycopg.Connection) -> None:
        write, number = self._chance.choice(_WRITES), self._chance.randint(1, 4000)
        for text in dict.fromkeys(write.format(schema, number) for schema in ("live", "truth")):
            connection.execute(text)
        if connection.execute(_IS_DONE).fetchone() == (True,):
            connection.rollback()
            self.stop.set()
        else:
            connection.commit()
            self.commits += 1


def _strike_every_step(cluster: LocalCluster, db: Database, text: str, chance: random.Random) -> Counter[str]:
    """Returns the faults, by kind of step."""
    command = ("run", f"SET search_path = live; {text}", "--batch-size", 100, "--sleep", "10ms")
    run, struck, kinds = db.start(*command), Counter[int](), Counter[str]()
    deadline = time.monotonic() + _MOST_SECONDS
    while run.poll() is None and time.monotonic() < deadline:
        for number, kind, backend in db.rows(_AT_WORK):
            if struck[number] >= 2 or chance.random() < (0.97 if kind == "batches" else 0.6):
                continue
            struck[number] += 1
            kinds[kind] += 1
            fault = chance.choices(["kill", "terminate", "crash"], [5, 3, 1])[0]
            if fault == "terminate":
                db.execute("SELECT pg_terminate_backend(%s)", [backend])
                break
            run.kill()
            if fault == "crash":
                cluster.crash()
                cluster.start()
            counters.expire_leases(db)
            run = db.start(*command)
            break
    assert run.poll() == 0, f"the file has not finished: {run.stderr_text[-800:]}"
    return kinds


def _round(cluster: LocalCluster, text: str, chance: random.Random) -> tuple[Counter[str], list[str]]:
    """Returns what it has counted, and what is wrong."""
    with cluster.database() as db:
        db.execute(
            "".join(
                f"CREATE SCHEMA {each}; SET search_path = {each}; {_TABLES}" for each in ("live", "truth")
            )
        )
        db.execute(_SLOW_DDL, role="postgres")
        application = Application(db, random.Random(chance.random()))
        application.start()
        try:
            counted = _strike_every_step(cluster, db, text + _LAST_LINE, chance)
        finally:
            application.stop.set()
            application.join()
        problems = [*application.errors[:3], *(f"{name} is left" for (name,) in db.rows(_LEFT))]
        db.execute(f"SET search_path = truth; {text}")
        for table in ("customers", "invoices"):
            live, truth = (_ROWS.format(schema, table) for schema in ("live", "truth"))
            counted["rows"] += db.value(f"SELECT count(*) FROM truth.{table}")
            wrong = db.rows(f"({live} EXCEPT ALL {truth}) UNION ALL ({truth} EXCEPT ALL {live})")
            problems += [f"{len(wrong)} rows of {table} differ, such as {wrong[0]}"] if wrong else []
        counted["writes"] = application.commits
        return counted, problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.torture.files", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance, total, problems = random.Random(options.seed), Counter[str](), list[str]()
    with local_cluster() as cluster:
        for name, text in list(FILES.items()) * options.rounds:
            counted, found = _round(cluster, text, chance)
            total += counted
            problems += [f"{name}: {each}" for each in found]
    for kind in ("transaction", "batches", "index", "validate"):
        print(f"{total[kind]:>6}  faults in a step of the kind {kind}")
        problems += [] if total[kind] else [f"no fault struck a step of the kind {kind}"]
    print(f"{total['rows']:,} rows compared, after {total['writes']:,} of the application's transactions")
    print(
        "\n".join(f"FAILED: {each}" for each in problems) or "Every file gave psql's rows, and left nothing."
    )
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
