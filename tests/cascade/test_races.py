"""A DELETE with `--cascade` while the application, its triggers and faults act on the same rows."""

import pytest

from tests.support import counters, tenants, wait_until
from tests.support.counters import enqueue, field, ok
from tests.support.oracle import refusal
from tests.support.tenants import DELETE, ONE_LEFT, WHOLE, begin, deleted, everything_shown, go_on, sizes

ONE_TENANT = {"tenants": 1, "projects": 4, "tasks": 48}
SMALL = ("--cascade", "--batch-size", 5)

# With no action and no key to fall back on, only bgops's own deletes can remove the children.
both_actions = pytest.mark.parametrize(
    ("action", "follow"), [("CASCADE", ()), ("NO ACTION", ("--follow", "all"))]
)


def test_a_kill_at_each_level_loses_and_repeats_nothing(db):
    tenants.create(db)
    keeper = db.connect()
    for key, (table, row) in enumerate([("tasks", 20), ("projects", 3), ("tenants", 1)]):
        wait = f"IF OLD.id = {row} THEN PERFORM pg_advisory_xact_lock({key}); END IF"
        tenants.trigger(db, "AFTER DELETE", table, wait, f"wait{key}")
        keeper.execute(f"SELECT pg_advisory_lock({key})")
    enqueue(db, DELETE, "--cascade", "--batch-size", 2, *counters.PATIENT[2:])
    for key in range(3):
        runner = db.start("finalize", 1)
        waiting = f"SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = {key} AND NOT granted"
        wait_until(lambda waiting=waiting: db.value(waiting), "the batch to reach the row")
        runner.close()
        keeper.execute(f"SELECT pg_advisory_unlock({key})")
        counters.expire_leases(db)
        assert sizes(db)[0] == 2
    ok(db, "finalize", 1)
    assert (sizes(db), deleted(db), field(db, 1, "rows_changed")) == (ONE_LEFT, ONE_TENANT, 1)


@both_actions
@pytest.mark.parametrize("late", [2, 40])
def test_children_inserted_meanwhile_go_in_batches_and_are_counted(db, late, action, follow):
    tenants.create(db, action)
    db.execute("CREATE TABLE log (xact xid8)")
    tenants.trigger(db, "AFTER DELETE", "tasks", "INSERT INTO log VALUES (pg_current_xact_id())")
    begin(db, DELETE, *follow)
    db.execute(
        "INSERT INTO projects VALUES (9, 1);"
        f"INSERT INTO tasks SELECT 100 + g, 4 + g % 2 * 5 FROM generate_series(1, {late}) g"
    )
    assert go_on(db)["status"] == "finished"
    assert (sizes(db), deleted(db)) == (ONE_LEFT, {"tenants": 1, "projects": 5, "tasks": 48 + late})
    assert db.value("SELECT count(*) FROM log GROUP BY xact ORDER BY 1 DESC") <= 5


def test_a_parent_that_stood_for_few_children_does_not_take_many_in_one_batch(db):
    tenants.create(db, tasks=2)
    begin(db, rows=3)
    db.execute(
        "INSERT INTO tasks SELECT 100 + g, 4 FROM generate_series(1, 40) g; CREATE TABLE log (xact xid8)"
    )
    tenants.trigger(db, "AFTER DELETE", "tasks", "INSERT INTO log VALUES (pg_current_xact_id())")
    assert (go_on(db)["status"], deleted(db)["tasks"]) == ("finished", 48)
    assert db.value("SELECT count(*) FROM log GROUP BY xact ORDER BY 1 DESC") <= 5


@pytest.mark.parametrize("key", ["", "ALTER TABLE tasks ADD owner int REFERENCES tenants ON DELETE SET NULL"])
def test_a_child_that_moves_to_another_parent_stays_and_one_that_moves_in_goes(db, key):
    tenants.create(db)
    db.execute(key)
    begin(db)
    db.execute("UPDATE tasks SET project = 5 WHERE id = 40; UPDATE tasks SET project = 4 WHERE id = 90")
    assert go_on(db)["status"] == "finished"
    assert (sizes(db), db.rows("SELECT id FROM tasks WHERE id IN (40, 90)")) == (ONE_LEFT, [(40,)])


@pytest.mark.parametrize("tasks", [2, 12])
def test_a_project_that_moves_to_another_tenant_keeps_what_it_has_left(db, tasks):
    tenants.create(db, tasks=tasks)
    begin(db, rows=3)
    db.execute("UPDATE projects SET tenant = 2 WHERE id = 4")
    assert go_on(db)["status"] == "finished"
    assert sizes(db) == (1, 5, 5 * tasks)


@pytest.mark.parametrize(
    ("change", "left"),
    [
        ("UPDATE projects SET tenant = 2 WHERE id = 1", (1, 5, 60)),
        ("UPDATE tasks SET project = 5 WHERE id = 1", (1, 4, 49)),
        ("UPDATE tenants SET closed = false", WHOLE),
    ],
)
def test_a_change_that_commits_while_a_batch_waits_for_it_is_heeded(db, change, left):
    tenants.create(db)
    enqueue(db, DELETE, *SMALL, *counters.PATIENT[2:])
    with db.connect(autocommit=False) as application:
        application.execute(change)
        runner = db.start("finalize", 1)
        counters.await_blocked_batch(db)
    assert (runner.wait(30), sizes(db)) == (0, left)


def test_a_root_that_stops_matching_before_it_loses_children_is_left_quietly(db):
    tenants.create(db)
    begin(db, "DELETE FROM tenants WHERE closed")
    db.execute("UPDATE tenants SET closed = false WHERE id = 2")
    assert (go_on(db)["status"], sizes(db)) == ("finished", ONE_LEFT)


def test_a_root_that_stops_matching_after_losing_children_is_set_aside_and_can_be_retried(db):
    tenants.create(db)
    begin(db)
    db.execute("UPDATE tenants SET closed = false")
    before = sizes(db)
    assert (go_on(db)["status"], sizes(db)) == ("failed", before)
    assert "stopped matching" in everything_shown(db)
    db.execute("UPDATE tenants SET closed = true")
    ok(db, "retry", 1)
    ok(db, "finalize", 1)
    assert (sizes(db), deleted(db)) == (ONE_LEFT, ONE_TENANT)


def test_a_trigger_that_stops_the_root_from_matching_makes_no_difference(db):
    tenants.create(db, tasks=3)
    tenants.trigger(db, "AFTER DELETE", "tasks", "UPDATE tenants SET closed = false")
    ok(db, "run", DELETE, *SMALL)
    assert (sizes(db), db.show(1)["method"]) == ((1, 4, 12), "snapshot")


def test_a_root_whose_key_is_rewritten_as_an_equal_value_does_not_break_the_runner(db):
    db.execute(
        "CREATE TABLE roots (id numeric PRIMARY KEY); INSERT INTO roots VALUES (1);"
        "CREATE TABLE leaves (root numeric REFERENCES roots ON DELETE CASCADE);"
        "INSERT INTO leaves SELECT 1 FROM generate_series(1, 20)"
    )
    begin(db, "DELETE FROM roots WHERE id = 1")
    db.execute("UPDATE roots SET id = 1.0")
    assert go_on(db)["status"] == "failed"
    assert "its key was rewritten" in everything_shown(db)


@pytest.mark.parametrize(
    "condition",
    [
        "EXISTS (SELECT FROM projects p JOIN tasks t ON t.project = p.id WHERE p.tenant = tenants.id AND t.id = 1)",
        "id IN (SELECT tenant FROM first_tasks)",
    ],
)
def test_a_filter_that_reads_the_children_is_evaluated_once(db, condition):
    tenants.create(db)
    db.execute(
        "CREATE VIEW first_tasks AS SELECT tenant FROM projects p JOIN tasks t ON project = p.id AND t.id = 1"
    )
    ok(db, "run", f"DELETE FROM tenants WHERE {condition}", *SMALL)
    assert sizes(db) == ONE_LEFT


def test_a_function_that_reads_the_children_is_evaluated_once(db):
    tenants.create(db, tasks=3)
    db.execute(
        "CREATE FUNCTION is_full(t int) RETURNS boolean STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN "
        "(SELECT count(*) = 12 FROM projects p JOIN tasks ON project = p.id WHERE tenant = t); END $$"
    )
    statement = "DELETE FROM tenants WHERE id = 1 AND is_full(id)"
    ok(db, "run", statement, *SMALL)
    assert sizes(db) == (1, 4, 12)


def test_the_rest_of_a_filter_that_reads_the_children_stays_live(db):
    tenants.create(db)
    begin(db, "DELETE FROM tenants WHERE closed AND id IN (SELECT tenant FROM projects)")
    db.execute("UPDATE tenants SET closed = false WHERE id = 2")
    assert (go_on(db)["status"], sizes(db)) == ("finished", ONE_LEFT)


@pytest.mark.parametrize("table", ["tenants", "projects"])
def test_a_soft_delete_trigger_on_a_parent_is_refused(db, table):
    tenants.create(db)
    tenants.trigger(db, "BEFORE DELETE", table, "RETURN NULL")
    assert "--allow delete-trigger" in refusal(db, "run", DELETE, "--cascade")
    assert sizes(db) == WHOLE


def test_an_allowed_delete_trigger_runs_once_for_each_row(db):
    tenants.create(db)
    db.execute("CREATE TABLE log (id int)")
    tenants.trigger(db, "BEFORE DELETE", "projects", "INSERT INTO log VALUES (OLD.id)")
    ok(db, "run", DELETE, *SMALL, "--allow", "delete-trigger")
    assert (sizes(db), db.value("SELECT count(*) FROM log")) == (ONE_LEFT, 4)


@pytest.mark.parametrize("has_key", [True, False])
def test_a_leaf_that_its_trigger_keeps_also_keeps_its_parents(db, has_key):
    tenants.create(db, tasks=3)
    db.execute("ALTER TABLE tasks ADD gone boolean" + ", DROP CONSTRAINT tasks_pkey" * (not has_key))
    keep = "IF OLD.id = 2 THEN UPDATE tasks SET gone = true WHERE id = 2; RETURN NULL; END IF"
    tenants.trigger(db, "BEFORE DELETE", "tasks", keep)
    assert db.cli("run", DELETE, *SMALL).returncode == 1
    assert db.rows("SELECT tenant FROM tasks JOIN projects p ON p.id = project WHERE tasks.id = 2") == [(1,)]
    assert "kept a row" in everything_shown(db)


def test_a_leaf_that_is_always_kept_stops_the_cascade_before_any_row_changes(db):
    tenants.create(db, tasks=1)
    db.execute("DELETE FROM tasks WHERE project < (SELECT max(id) FROM projects WHERE tenant = 1)")
    tenants.trigger(db, "BEFORE DELETE", "tasks", "RETURN NULL")
    before = sizes(db)
    assert "kept a row" in db.cli("run", DELETE, "--cascade", "--batch-size", 1).stderr
    assert sizes(db) == before


@both_actions
def test_a_parent_known_by_its_place_goes_although_its_childrens_triggers_move_it(db, action, follow):
    tenants.create(db, "CASCADE", tasks=1)
    db.execute(
        "CREATE TABLE lists (id int UNIQUE, n int DEFAULT 0, tenant int); INSERT INTO lists VALUES (1, 0, 1);"
        f"CREATE TABLE items (list int REFERENCES lists (id) ON DELETE {action}); INSERT INTO items VALUES (1), (1)"
    )
    tenants.trigger(db, "AFTER DELETE", "items", "UPDATE lists SET n = n + 1")
    begin(db, DELETE, *follow, "--follow", "lists.tenant=tenants.id", rows=1)
    db.execute("INSERT INTO lists VALUES (2, 0, 1); INSERT INTO items VALUES (2)")
    assert (go_on(db)["status"], db.rows("TABLE lists")) == ("finished", [])


def test_a_bad_child_is_named_and_keeps_its_parents(db):
    tenants.create(db)
    tenants.trigger(db, "AFTER DELETE", "tasks", "IF OLD.id = 20 THEN RAISE 'on legal hold'; END IF")
    db.cli("run", DELETE, *SMALL, "--skip-errors", 5)
    assert sizes(db) == (2, 5, 49)
    assert all(word in ok(db, "show", 1) for word in ("on legal hold", "tasks", "20"))
    db.execute("DROP TRIGGER fire ON tasks")
    ok(db, "retry", 1)
    ok(db, "finalize", 1)
    assert (sizes(db), deleted(db)) == (ONE_LEFT, ONE_TENANT)


@pytest.mark.parametrize("tasks", [2, 12])
def test_a_locked_child_is_put_off_while_the_others_go(db, tasks):
    tenants.create(db, tasks=tasks)
    enqueue(db, DELETE, *SMALL, "--lock-timeout", "10ms")
    with counters.row_locked(db, "tasks", 1):
        runner = db.start("finalize", 1)
        wait_until(lambda: sizes(db)[1] == 5, "the other projects to go")
    assert (runner.wait(30), deleted(db)) == (0, {**ONE_TENANT, "tasks": 4 * tasks})


def test_rows_that_vacuum_full_has_moved_are_not_mistaken_for_others(db):
    tenants.create(db)
    begin(db, rows=20)
    db.execute("VACUUM FULL tasks, projects, tenants")
    assert (go_on(db)["status"], sizes(db), deleted(db)) == ("finished", ONE_LEFT, ONE_TENANT)


def test_a_cascade_works_through_pgbouncer(db, pgbouncer):
    tenants.create(db)
    pgbouncer(db).ok("run", DELETE, *SMALL)
    assert (sizes(db), deleted(db)) == (ONE_LEFT, ONE_TENANT)
