"""What is printed is true, and short."""

import json

from bgops import Registry
from bgops.cli import bgops as group
from bgops.cli.help import COMMAND_GROUPS
from tests.support import counters, tenants
from tests.support.counters import ok


def test_the_help_has_every_command_in_one_group(db):
    grouped = [name for names in COMMAND_GROUPS.values() for name in names]
    assert sorted(grouped) == sorted(group.commands)
    text = ok(db, "--help")
    assert text.index("Start here:") < text.index("\n  run ") < text.index("\n  registry ")


def test_a_cascade_leads_with_all_its_rows(db):
    tenants.create(db)
    done = db.cli("run", tenants.DELETE, "--cascade")
    assert ("53 rows changed in 3 tables, for 1 that matched" in done.stdout, done.stderr) == (True, "")
    assert ok(db, "list").split()[-1] == "53"


def test_a_plan_has_five_warnings_at_most_and_leaves_out_tables_with_no_rows(db):
    tenants.create(db)
    for number in range(20):
        db.execute(f"""CREATE TABLE child{number} (tenant int REFERENCES tenants ON DELETE CASCADE);
            INSERT INTO child{number} SELECT 1 FROM generate_series(1, {100 if number < 8 else 0})""")
    short, whole = (ok(db, "plan", tenants.DELETE, "--cascade", *more) for more in ((), ["--explain"]))
    assert (short.count("Warning"), "there are 4 more" in short, whole.count("Warning")) == (5, True, 8)
    assert ("child19" in short, "12 links with no rows" in short, "child19" in whole) == (False, True, True)
    assert db.cli("enqueue", tenants.DELETE, "--cascade").stderr.count("warning:") == 5


def test_verify_counts_rows_that_a_join_has_left_null(db):
    counters.create(db, rows=10)
    db.execute(
        "ALTER TABLE t ADD name text; CREATE TABLE names AS SELECT id, 'a' AS name, id > 1 AS is_good "
        "FROM t WHERE id < 8"
    )
    ok(
        db,
        "run",
        "UPDATE t SET name = n.name FROM names n WHERE n.id = t.id AND n.is_good AND t.name IS NULL",
    )
    done = db.cli("verify", 1, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["rows_matching"], found["rows_examined"]) == (1, 3, 10)
    assert "no partner in the join" in done.stderr


def test_a_registrys_status_masks_a_password(db):
    with db.session() as connection:
        Registry("files").create(connection)
    db.execute(
        "INSERT INTO files (id, state, last_sync_failure) VALUES (1, 3, 'cannot reach https://me:hunter2@host')"
    )
    assert "me:***@host" in ok(db, "registry", "status", "files")


def test_a_file_with_no_table_is_listed_and_shown(db):
    ok(db, "run", "CREATE TYPE mood AS ENUM ('glad')")
    assert ("finished" in ok(db, "list"), "transaction" in ok(db, "show", 1)) == (True, True)
