"""Schemas with foreign key actions, functions and triggers give PostgreSQL's result, or stop with nothing changed.

`TRIGGER_EXAMPLES=5000 pytest -s` runs more cases, and prints how many were refused, and why.
"""

import json
import os
import re
from collections import Counter

import psycopg
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support import triggers
from tests.support.oracle import start_over
from tests.support.triggers import trigger

EXAMPLES = int(os.environ.get("TRIGGER_EXAMPLES", "25"))
SEED = int(os.environ.get("TRIGGER_SEED", "1"))
COLUMNS = """id int PRIMARY KEY, v int NOT NULL, children int NOT NULL DEFAULT 0, note text,
             is_deleted boolean NOT NULL DEFAULT false, at timestamptz, touched timestamptz"""
PARENTS = {"posts": "users", "comments": "posts"}
TABLES = ["users", *PARENTS]
FUNCTIONS = (
    "".join(
        f"""CREATE FUNCTION mean_{table}() RETURNS numeric STABLE LANGUAGE sql AS 'SELECT avg(v) FROM {table}';
        CREATE FUNCTION below_{table}(int) RETURNS bigint STABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN (SELECT count(*) FROM {table} WHERE v < $1); END';"""
        for table in TABLES
    )
    + "CREATE FUNCTION twice(int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 2 * $1; END';"
)
TRIGGERS = [
    *(make(table) for table in TABLES for make in (triggers.touch, triggers.audit)),
    *(triggers.counter(child, "parent", parent) for child, parent in PARENTS.items()),
    triggers.counter("comments", "reply_to", "comments"),
    triggers.soft_delete("posts"),
    triggers.soft_delete("comments"),
    trigger("welcome", "AFTER INSERT ON users", "INSERT INTO profiles VALUES (NEW.id, ''); RETURN NULL"),
    trigger("clear", "BEFORE UPDATE ON posts", "IF NEW.v > 9 THEN NEW.note := NULL; END IF; RETURN NEW"),
    trigger("hash", "BEFORE INSERT ON comments", "NEW.note := md5(NEW.note); RETURN NEW"),
    trigger(
        "refund",
        "AFTER DELETE ON comments",
        "INSERT INTO refunds SELECT OLD.id FROM posts WHERE id = OLD.parent; RETURN NULL",
    ),
]
# In these, `t` is the statement's own row, {own} is its table, and {other} is any table.
FILTERS = [
    "t.v % 2 = 0",
    "t.children > 1",
    "t.children = 0",
    "NOT t.is_deleted AND t.v > 3",
    "twice(t.v) > 8",
    "t.at < now() - interval '1 day'",
    "t.v < (SELECT avg(v) FROM {other})",
    "t.v < mean_{other}()",
    "t.v < (SELECT mean_{other}())",
    "below_{other}(t.v) < 6",
    "t.id IN (SELECT id FROM {other} ORDER BY v, id LIMIT 5)",
    "t.id IN (SELECT parent FROM {child} ORDER BY v, id LIMIT 4)",
    "t.id IN (SELECT parent FROM {child} GROUP BY parent HAVING count(*) > 1)",
    "t.id IN (SELECT o.id FROM {own} o JOIN {other} x ON x.id = o.v WHERE x.children > 0)",
    "t.v IN (SELECT id FROM {other} WHERE children > 1)",
    "EXISTS (SELECT FROM {child} c WHERE c.parent = t.id AND c.v > 4)",
    "NOT EXISTS (SELECT FROM {child} c WHERE c.parent = t.id AND c.v > 4)",
    "NOT EXISTS (SELECT FROM {other} x WHERE x.id = t.v AND x.v > 4)",
    "(SELECT count(*) FROM {child} c WHERE c.parent = t.id) < 2",
    "(SELECT count(*) FROM {other}) > 7",
]
ASSIGNMENTS = [
    "v = t.v + 4",
    "v = twice(t.v)",
    "at = now()",
    "note = mean_{other}()::text, v = t.v + 1",
    "v = below_{other}(t.v)",
    "v = (SELECT max(v) FROM {other}) + t.v",
    "v = (SELECT count(*) FROM {child} c WHERE c.parent = t.id)",
]
# A time is compared by whether it is recent, and by how many different ones a table has.
ROWS = """
SELECT ARRAY(SELECT concat(cells - '{{touched, at}}'::text[], (cells ->> 'at')::timestamptz > now() - interval '1 hour')
             FROM {0} t, to_jsonb(t) AS cells ORDER BY 1),
       (SELECT count(DISTINCT to_jsonb(t) ->> 'at') FROM {0} t)"""
# A counter is also updated in a row that a later batch deletes, and an audit log truly says so.
AUDIT = """
SELECT source, verb, (cells::jsonb - 'children')::text FROM audit
WHERE verb <> 'UPDATE' OR NOT EXISTS (SELECT FROM pg_trigger WHERE tgname ~ '^count_') ORDER BY 1, 2, 3"""


@st.composite
def setups(draw):
    def rows(count):
        numbers = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 8)), min_size=count, max_size=count)
        return ", ".join(f"({n}, {v}, {parent})" for n, (v, parent) in enumerate(draw(numbers), 1))

    text = f"CREATE TABLE users ({COLUMNS}); INSERT INTO users SELECT id, v FROM (VALUES {rows(10)}) r (id, v, p);"
    for child, parent in PARENTS.items():
        action = draw(st.sampled_from(["CASCADE", "CASCADE", "SET NULL"]))
        text += f"""CREATE TABLE {child} ({COLUMNS}, parent int REFERENCES {parent} ON DELETE {action});
            CREATE INDEX ON {child} (parent); INSERT INTO {child} (id, v, parent) VALUES {rows(14)};
            UPDATE {parent} p SET children = (SELECT count(*) FROM {child} WHERE parent = p.id);"""
    text += """ALTER TABLE comments ADD reply_to int; UPDATE comments SET reply_to = id + 1 + v % 3 WHERE v > 3;
        UPDATE comments p SET children = (SELECT count(*) FROM comments WHERE reply_to = p.id);
        CREATE TABLE profiles (id int PRIMARY KEY REFERENCES users ON DELETE CASCADE, bio text);
        INSERT INTO profiles SELECT id, 'bio' FROM users; CREATE TABLE refunds (id int);
        CREATE TABLE audit (source text, verb text, cells text); CREATE TABLE archive (id int PRIMARY KEY, v int);"""
    text += "".join(
        f"UPDATE {t} SET note = 'note ' || id, at = now() - v * interval '10 hours';" for t in TABLES
    )
    return (
        text
        + FUNCTIONS
        + "".join(draw(st.lists(st.sampled_from(TRIGGERS), unique=True, min_size=1, max_size=5)))
    )


@st.composite
def commands(draw):
    own = draw(st.sampled_from(TABLES))
    child = {parent: child for child, parent in PARENTS.items()}.get(own, "comments")
    where = " AND ".join(draw(st.lists(st.sampled_from(FILTERS), min_size=1, max_size=2, unique=True)))
    verb = draw(
        st.sampled_from(["update", "update", "delete", "delete", "cascade", "cascade", "copy", "move"])
    )
    delete = f"DELETE FROM {own} t WHERE {where}"
    statement = {
        "update": f"UPDATE {own} t SET {draw(st.sampled_from(ASSIGNMENTS))} WHERE {where}",
        "copy": f"INSERT INTO archive SELECT id, v FROM {own} t WHERE {where} ON CONFLICT DO NOTHING",
        "move": f"WITH gone AS ({delete} RETURNING *) INSERT INTO archive SELECT id, v FROM gone",
    }.get(verb, delete)
    options = ["--batch-size", draw(st.sampled_from([1, 2, 3, 5])), "--allow", "no-where"]
    options += ["--cascade"] if verb == "cascade" else []
    can_save = own == "comments" or verb not in ("delete", "move")
    options += ["--keep-undo", "1h"] if can_save and draw(st.booleans()) else []
    return statement.format(own=own, child=child, other=draw(st.sampled_from(TABLES))), options


def contents(connection):
    tables = {
        name: connection.execute(ROWS.format(name)).fetchone()
        for name in [*TABLES, "profiles", "archive", "refunds"]
    }
    return tables | {"audit": connection.execute(AUDIT).fetchall()}


def reason(message):
    guard = re.search(r"--allow ([\w-]+)", message)
    return guard[1] if guard else message


def run_case(db, setup, statement, options):
    """Returns what came of it."""
    with start_over(db, setup).session() as connection:
        before = contents(connection)
        try:
            with connection.transaction(force_rollback=True):
                connection.execute(statement)
                expected = contents(connection)
        except psycopg.Error:
            return "PostgreSQL rejects it"
        done = db.cli("run", statement, *options, "--again", "--json")
        operation = json.loads(done.stdout or "{}")
        if done.returncode:
            assert contents(connection) == before, operation.get("error") or done.stderr
            if operation:
                db.cli("cancel", operation["id"])
            return f"refused: {reason(operation.get('error') or done.stderr)}"
        assert contents(connection) == expected
        if "--keep-undo" not in options:
            return "exact"
        undone = db.cli("undo", operation["id"], "--batch-size", 4)
        assert undone.returncode == 0, undone.stderr
        logs = {"audit": None, "refunds": None}
        assert contents(connection) | logs == before | logs
        return "exact, and undone"


def test_each_case_gives_the_plain_result_or_changes_nothing_and_is_undone_exactly(db):
    outcomes = Counter()

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(setups(), commands())
    def check(setup, command):
        outcomes[run_case(db, setup, *command)] += 1

    check()
    print(*(f"{count:>6}  {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    assert outcomes["exact"] + outcomes["exact, and undone"] > EXAMPLES / 2
