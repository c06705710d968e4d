"""Deletes through foreign keys with awkward keys, names and shapes."""

import pytest

from tests.support import tenants
from tests.support.counters import ok
from tests.support.tenants import begin, deleted, go_on

KEYS = {
    "text": """(ARRAY['', 'NULL', 'a "b'' \\ {c,} %s'])[g]""",
    "char(5)": "g::text",
    "timestamptz": "timestamptz '2020-03-04 01:02:03.456789+00' + g * interval '1 day'",
    "interval": "g * interval '-1 day 1 second'",
    "float8": "g / 7.0",
    "bytea": "int4send(g)",
    "int[]": "ARRAY[g, 0]",
    "mood": "(enum_range(NULL::mood))[g]",
    "positive": "g",
    'text COLLATE "POSIX"': "g || ' x'",
}


@pytest.mark.parametrize("kind", KEYS)
def test_awkward_keys_and_names_survive_a_change_of_settings(db, kind):
    db.execute(
        f"""CREATE TYPE mood AS ENUM ('z z', 'a', 'm'); CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE TABLE "R.%s" (c {kind} PRIMARY KEY, n int);
        CREATE TABLE p (other {kind.split()[0]} REFERENCES "R.%s", "a""b" int, PRIMARY KEY (other, "a""b"));
        CREATE TABLE c (p {kind}, "order" int, FOREIGN KEY (p, "order") REFERENCES p);
        INSERT INTO "R.%s" SELECT {KEYS[kind]}, g FROM generate_series(1, 3) g;
        INSERT INTO p SELECT c, g FROM "R.%s", generate_series(1, 2) g;
        INSERT INTO c SELECT p.* FROM p, generate_series(1, 2)"""
    )
    settings = [
        "datestyle=ISO,DMY",
        "timezone=Asia/Kolkata",
        "intervalstyle=sql_standard",
    ]
    options = [f"--set={each}" for each in settings]
    begin(db, 'DELETE FROM "R.%s" WHERE n <> 2', "--follow", "all", *options)
    ok(db, "resume", 1)
    db.ok("finalize", 1, env={"PGOPTIONS": "-c bytea_output=escape -c timezone=Asia/Tokyo"})
    assert (db.rows('SELECT n FROM "R.%s"'), sorted(deleted(db).values())) == ([(2,)], [2, 4, 8])


@pytest.mark.parametrize("setting", ["datestyle=SQL,DMY", "extra_float_digits=0"])
def test_keys_that_would_not_be_printed_exactly_are_refused(db, setting):
    db.execute(
        "CREATE TABLE r (c float8 PRIMARY KEY); CREATE TABLE c (r float8 PRIMARY KEY REFERENCES r ON DELETE CASCADE)"
    )
    result = db.cli("run", "DELETE FROM r WHERE c > 0", "--cascade", "--set", setting)
    assert (result.returncode, "would not print them exactly" in result.stderr) == (2, True), result.stderr


def test_a_filter_sees_dates_in_the_style_that_was_asked_for(db):
    tenants.create(db)
    db.execute("ALTER TABLE tenants ADD day date; UPDATE tenants SET day = date '2020-03-03' + id")
    statement = "DELETE FROM tenants WHERE day::text <> '05/03/2020'"
    ok(db, "run", statement, "--cascade", "--set", "datestyle=SQL,DMY")
    assert db.rows("SELECT id FROM tenants") == [(2,)]


LINKS = {
    "up": "nullif(g - 1, 0)",
    "down": "nullif(g + 1, 31)",
    "rings": "CASE WHEN g % 10 = 0 THEN g - 9 ELSE g + 1 END",
}


@pytest.mark.parametrize("archives", [False, True])
@pytest.mark.parametrize("shape", LINKS)
def test_rows_that_refer_to_each_other_go_without_cascade(db, shape, archives):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t); CREATE TABLE archive (LIKE t);"
        f"INSERT INTO t SELECT g, {LINKS[shape]} FROM generate_series(1, 30) g UNION ALL SELECT 99, NULL"
    )
    statement = "DELETE FROM t WHERE id < 99"
    if archives:
        statement = f"WITH gone AS ({statement} RETURNING *) INSERT INTO archive SELECT * FROM gone"
    ok(db, "run", statement, "--batch-size", 4)
    assert (db.rows("SELECT id FROM t"), db.value("SELECT count(*) FROM archive")) == ([(99,)], 30 * archives)


def test_a_deep_chain_goes_from_its_end(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t ON DELETE CASCADE); CREATE INDEX ON t (up);"
        "INSERT INTO t SELECT g, nullif(g - 1, 0) FROM generate_series(1, 2000) g; ANALYZE t"
    )
    ok(db, "run", "DELETE FROM t WHERE id = 2", "--cascade", "--batch-size", 400)
    assert (db.rows("SELECT id FROM t"), deleted(db)) == ([(1,)], {"t": 1999})


def test_a_large_cycle_through_set_null_goes_in_batches(db):
    db.execute(
        "CREATE TABLE teams (id int PRIMARY KEY, owner int); INSERT INTO teams VALUES (1, 1);"
        "CREATE TABLE users (id int PRIMARY KEY, team int REFERENCES teams ON DELETE CASCADE, "
        "buddy int REFERENCES users ON DELETE SET NULL); CREATE INDEX ON users (team); CREATE INDEX ON users (buddy);"
        "INSERT INTO users SELECT g, 1, g % 1200 + 1 FROM generate_series(1, 1200) g; CREATE TABLE log (xact xid8);"
        "ALTER TABLE teams ADD FOREIGN KEY (owner) REFERENCES users ON DELETE SET NULL; ANALYZE"
    )
    tenants.trigger(db, "AFTER DELETE", "users", "INSERT INTO log VALUES (pg_current_xact_id())")
    ok(db, "run", "DELETE FROM teams WHERE id = 1", "--cascade", "--batch-size", 300)
    assert deleted(db) == {"teams": 1, "users": 1200}
    assert db.value("SELECT count(*) FROM log GROUP BY xact ORDER BY 1 DESC") <= 300


def test_many_roots_go_with_few_of_them_partly_deleted_at_a_time(db):
    tenants.create(db)
    db.execute(
        "INSERT INTO tenants SELECT generate_series(101, 2100);"
        "INSERT INTO projects SELECT id, id FROM tenants WHERE id > 100;"
        "INSERT INTO tasks SELECT id, id FROM tenants WHERE id > 100; ANALYZE"
    )
    db.cli("run", "DELETE FROM tenants WHERE id > 100", "--cascade", "--canary", 1000)
    assert db.value("SELECT count(*) FROM tenants WHERE id NOT IN (SELECT tenant FROM projects)") <= 1
    assert (go_on(db)["rows_changed"], tenants.sizes(db)) == (2000, tenants.WHOLE)
