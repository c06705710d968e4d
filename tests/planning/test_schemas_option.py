"""One operation over every schema that matches `--schemas`."""

import pytest

from tests.planning.test_scripts import steps
from tests.runner.test_recurring import miss_ticks, recur
from tests.support import counters
from tests.support.counters import counts, enqueue, ok, statuses

BUMP = ("UPDATE t SET n = n + 1", "--schemas", "s_*")
HANDLER = """
import bgops

@bgops.handler(table="t")
def bump(batch):
    return batch.execute("UPDATE t SET n = n + 1 WHERE :batch")
"""


def create(db, *schemas):
    for schema in schemas:
        db.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        counters.create(db, f"{schema}.t", 10)


def done(db, *schemas):
    return [counts(db, f"{schema}.t") for schema in schemas]


def test_each_schema_gets_the_whole_script_whatever_its_name(db):
    odd = ['"s_A b"', '"s_a,public"', '"s_é""%s\'"', '"s_$user.x"']
    create(db, "public", *odd)
    result = db.cli("run", "UPDATE t SET n = n + 1; DELETE FROM t WHERE id > 4", *BUMP[1:])
    assert (result.returncode, result.stderr) == (0, "")
    assert done(db, "public", *odd) == [{0: 10}] + [{1: 4}] * 4
    assert steps(db, "rows_changed") == [10, 6] * 4
    assert len(db.show(1)["tables"]) == len(set(steps(db, "table"))) == 4


def test_a_write_outside_the_schema_or_an_idle_pattern_queues_nothing(db):
    create(db, "public", "s_1")
    db.execute("CREATE SCHEMA s_2")
    for statement, pattern, says in [
        (BUMP[0], "s_*", "in the schema s_2"),
        (BUMP[0], "nope*", "matches no schema"),
        ("UPDATE public.t SET n = 1", "s_1", "not in that schema"),
        ("INSERT INTO public.t SELECT id + 10, n FROM t", "s_1", "not in that schema"),
    ]:
        result = db.cli("enqueue", statement, "--schemas", pattern)
        assert (result.returncode, says in result.stderr) == (2, True), result.stderr
    assert statuses(db) == []


@pytest.mark.parametrize("before", [["s_2"], ["s_2", "s_3"]], ids=["one", "two"])
def test_a_repeat_does_nothing_twice_and_names_a_schema_that_came_later(db, before):
    create(db, *before)
    assert db.cli("run", *BUMP, "--canary", 5).returncode == 1
    create(db, "s_1")
    ok(db, "resume", 1)
    result = db.cli("run", *BUMP)
    assert (result.returncode, "does not cover s_1," in result.stderr) == (0, True), result.stderr
    assert db.cli("run", *BUMP).returncode == 2
    assert done(db, "s_1", *before) == [{0: 10}] + [{1: 10}] * len(before)


@pytest.mark.parametrize("method", ["range", "snapshot"])
def test_dropped_schemas_are_skipped(db, method):
    create(db, "public", "s_1", "s_2", "s_3", "s_4")
    enqueue(db, f"{BUMP[0]} WHERE n = 0", *BUMP[1:], "--method", method, "--canary", 5)
    ok(db, "schedule")
    db.execute("DROP SCHEMA s_1, s_2, s_4 CASCADE")
    ok(db, "resume", 1)
    ok(db, "finalize", 1)
    assert done(db, "public", "s_3") == [{0: 10}, {1: 10}]
    assert steps(db, "rows_changed") == [5, 0, 10, 0]
    assert [event["event"] for event in db.show(1)["history"]].count("step skipped") == 3
    ok(db, "verify", 1)


@pytest.mark.parametrize("schema", ["s_1", "s_2"])
@pytest.mark.parametrize("statement", [BUMP[0], "INSERT INTO t SELECT id + 10, 1 FROM source"])
def test_a_dropped_table_does_not_send_the_writes_to_another_schema(db, statement, schema):
    create(db, "public", "s_1", "s_2")
    counters.create(db, "source", 5)
    enqueue(db, statement, *BUMP[1:])
    db.execute(f"DROP TABLE {schema}.t")
    ok(db, "schedule")
    assert (done(db, "public"), statuses(db)) == ([{0: 10}], ["failed"])
    assert f"{schema}.t" in db.show(1)["error"]


def test_a_handler_runs_in_each_schema(db):
    create(db, "public", "s_1", "s_2")
    (db.folder / "handlers.py").write_text(HANDLER)
    ok(db, "run", "--import", "handlers", "--handler", "bump", *BUMP[1:])
    assert done(db, "public", "s_1", "s_2") == [{0: 10}, {1: 10}, {1: 10}]


def test_a_recurring_entry_finds_the_schemas_anew_each_time(db):
    create(db, "s_1")
    recur(db, BUMP[0], 'schemas = "s_*"')
    miss_ticks(db)
    create(db, "s_2")
    miss_ticks(db)
    assert done(db, "s_1", "s_2") == [{2: 10}, {1: 10}]
