"""UPDATE and DELETE as people write them, by every method that accepts them."""

import pytest

from bgops.statement import shape, tree
from tests.support.methods import run_by_every_method
from tests.support.oracle import refusal, run_and_compare, start_over

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, g int, n int, s text);
    INSERT INTO t SELECT i, i % 4, nullif(i % 5, 0), 's' || i % 3 FROM generate_series(1, 12) i;
    CREATE TABLE o AS SELECT i AS id, i % 9 AS t_id FROM generate_series(1, 20) i;
    CREATE TABLE keyless AS SELECT g, n FROM t"""
SURPLUS = "DELETE FROM t USING (SELECT g, min(id) AS kept FROM t GROUP BY g) q WHERE q.g = t.g AND id > kept"
IDS = ", ".join(map(str, [5, 6, *range(100, 700), 1, 12, *range(800, 1500), 7]))

SELF_READS = {
    "a subquery that COALESCE skips": (
        "UPDATE t SET n = coalesce(n, (SELECT x.n FROM t x WHERE x.id = t.id - 1 OR t.n = 1))"
    ),
    "a subquery that CASE skips": (
        "UPDATE t SET n = 1 + CASE WHEN g > 0 THEN CASE g WHEN 1 THEN 9 END + (SELECT max(n) / t.g FROM t x) END"
    ),
    "a row compared with a subquery": (
        "DELETE FROM t WHERE (g, id) < (SELECT g, max(id) FROM t x WHERE x.g = t.g GROUP BY g)"
    ),
    "several columns from one subquery": (
        "UPDATE t SET (n, s) = (SELECT n, s FROM t x WHERE x.id < t.id ORDER BY id DESC LIMIT 1), g = DEFAULT"
    ),
    "whole rows in functions": (
        "UPDATE t SET s = to_jsonb(q)::text || to_jsonb(q.*)::text "
        "FROM (SELECT g, count(*) FROM t GROUP BY g) q WHERE q.g = t.g"
    ),
    "a dedupe by ctid": "DELETE FROM keyless a USING keyless b WHERE a.ctid < b.ctid AND a.g = b.g",
    "the body of a loop": "DELETE FROM t WHERE id IN (SELECT id FROM t ORDER BY id LIMIT 5 FOR UPDATE SKIP LOCKED)",
    "a dedupe that keeps its rows": f"WITH gone AS ({SURPLUS} RETURNING t.*) INSERT INTO o SELECT id, g FROM gone",
}


@pytest.mark.parametrize("statement", SELF_READS.values(), ids=SELF_READS)
def test_a_self_read_runs_only_by_snapshot(shared, statement):
    assert run_by_every_method(shared, TABLES, statement, "--batch-size", 5) == ["snapshot"]


def test_staged_values_keep_their_type_and_their_spelling(shared):
    values = [
        "'ab'::char(4)",
        "'101'::bit(3)",
        "'[0:1]={b,NULL}'::mood[]",
        "1::positive",
        "(NULL, NULL)::pair",
    ]
    values += ["'{\"a\":  1}'::json", "0.1::float8 + 0.2", "'1.2.3.4'::inet", "'B' COLLATE \"C\""]
    names = [f"v{n}" for n in range(len(values))]
    setup = f"""
        CREATE TYPE mood AS ENUM ('a', 'b');
        CREATE TYPE pair AS (x int, y text);
        CREATE DOMAIN positive AS int NOT NULL CHECK (VALUE > 0);
        CREATE TABLE t (id, s, {", ".join(names)}) AS SELECT generate_series(1, 3), '', {", ".join(values)};
        ALTER TABLE t ADD PRIMARY KEY (id)"""
    copied = ", ".join(f"{name} = x.{name}" for name in names)
    printed = ", ".join(f"x.{name}" for name in names)
    statement = f"UPDATE t SET {copied}, s = concat({printed}, x.v8 < 'a') FROM t x WHERE x.id = t.id + 1"
    assert run_by_every_method(shared, setup, statement) == ["snapshot"]


def test_tables_of_one_name_in_two_schemas_are_told_apart(shared):
    setup = f"{TABLES}; CREATE SCHEMA other; CREATE TABLE other.t AS SELECT id, n * 7 AS n FROM t"
    statement = "UPDATE public.t SET n = other.t.n FROM other.t WHERE other.t.id = public.t.id"
    assert run_by_every_method(shared, setup, statement) == ["range", "list", "snapshot"]
    shared.execute("DROP SCHEMA other CASCADE")


def test_a_key_on_partitions_only_is_completed_by_the_partition_key(shared):
    setup = """
        CREATE TABLE t (id int, p int, n int) PARTITION BY LIST (p);
        CREATE TABLE t0 PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN (0);
        CREATE TABLE t1 PARTITION OF t (PRIMARY KEY (id)) DEFAULT;
        INSERT INTO t SELECT i / 2, nullif(i % 2, 1), 0 FROM generate_series(1, 8) i"""
    ran = run_by_every_method(shared, setup, "UPDATE t SET n = n + 1", "--batch-size", 3)
    assert ran == ["list", "snapshot"]


def test_every_id_of_a_long_list_counts(shared):
    ran = run_by_every_method(shared, TABLES, f"UPDATE t SET n = -1 WHERE id IN ({IDS})")
    assert ran == ["list", "range", "snapshot"]


@pytest.mark.parametrize(
    ("values", "released"),
    [
        ([str(n) for n in range(-700, 1500)], "ea9dc1e7f151"),
        ([f"{n}000000000000" for n in range(1, 1500)], "916b40a11922"),
        ([f"'é \"{n}'" for n in range(1500)], "73b66a84c72c"),
        ([f"'{{{n}}}'" for n in range(1500)], "c0a6bd6ca7b9"),
        ([f"{n}::int8" for n in range(300)], "6478b23cdc6c"),
    ],
)
def test_a_long_list_has_the_fingerprint_that_the_first_release_stored(values, released):
    listed = ", ".join(values)
    found = shape.read(f"DELETE FROM t WHERE id IN ({listed}) OR x = ANY (ARRAY[{listed}])")
    assert found.fingerprint(found.scope.relation).startswith(released)


def test_an_id_in_the_middle_of_a_long_list_is_part_of_the_fingerprint():
    def fingerprint(ids):
        text = f"DELETE FROM t WHERE id IN ({ids})"
        assert tree.abridged(text) != text
        found = shape.read(text)
        return found.fingerprint(found.scope.relation)

    assert fingerprint(IDS) == fingerprint(IDS.replace(" ", "")) != fingerprint(IDS.replace("650", "651"))


@pytest.mark.parametrize(
    ("statement", "cause", "way_out"),
    [
        # Listing again after a row has moved would map the mapped rows once more.
        ("UPDATE keyless SET g = o.id FROM o WHERE o.id = g + 1", "--method snapshot", "--method=snapshot"),
        ("UPDATE keyless SET n = n + 1", "--method snapshot", "--method=snapshot"),
        (
            "DELETE FROM t WHERE g IN (SELECT g FROM o WHERE t_id = t.id)",
            "as with EXISTS",
            "--allow=no-where",
        ),
        ("UPDATE t SET n = 0 WHERE g IN (SELECT g FROM o)", "every row matches itself", "--allow=no-where"),
    ],
)
def test_a_refusal_names_an_option_that_works(shared, statement, cause, way_out):
    assert cause in refusal(start_over(shared, TABLES), "run", statement)
    run_and_compare(shared, statement, way_out)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        (f"WITH gone AS ({SURPLUS} RETURNING id, kept) INSERT INTO o TABLE gone", "such as t.*"),
        (f"{SURPLUS} RETURNING pg_notify('gone', s)", "RETURNING clause; leave it out"),
        (
            "WITH kept AS (INSERT INTO o SELECT id, g FROM t RETURNING id) DELETE FROM t WHERE id IN (TABLE kept)",
            "WITH moved AS (DELETE",
        ),
    ],
)
def test_what_cannot_be_staged_is_refused_with_advice(shared, statement, advice):
    assert advice in refusal(start_over(shared, TABLES), "run", statement)
