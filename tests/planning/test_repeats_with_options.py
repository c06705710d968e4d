"""A repeat with other options is the same work. What it asks for is done or refused, never dropped."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import bgops
from tests.support import counters, wait_until
from tests.support.application import uncommitted_enqueue
from tests.support.counters import counts, enqueue, ok, statuses
from tests.support.fixtures.releases import only
from tests.support.oracle import refusal

TUNED = ("--set", "work_mem=64MB")
WAITING_FOR_LOCKS = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


@pytest.fixture
def bump(db):
    return counters.create(db, rows=30)


def start(db, *args):
    """Does the first ten rows, and leaves the operation queued."""
    operation = json.loads(db.cli("run", *args, "--json", "--canary", 10, "--batch-size", 10).stdout)["id"]
    ok(db, "resume", operation)


@pytest.mark.parametrize(
    ("first", "second"),
    [((), TUNED), (TUNED, ()), (TUNED, ("--set", "WORK_MEM=8MB", "--set", "jit=on"))],
    ids=["added", "dropped", "changed"],
)
@pytest.mark.parametrize("name", [(), ("--name", "bump")], ids=["unnamed", "named"])
def test_tuning_settings_do_not_make_other_work(db, bump, first, second, name):
    start(db, bump, *name, *first)
    ok(db, "run", bump, *name, *second)
    assert (statuses(db), counts(db)) == (["finished"], {1: 30})


def test_a_tuning_setting_of_a_repeat_applies_to_the_rest(db, bump):
    statement = "UPDATE t SET n = pg_size_bytes(current_setting('work_mem')) / 1024 / 1024"
    start(db, statement, "--set", "work_mem=7MB")
    ok(db, "run", statement, *TUNED)
    assert counts(db) == {7: 10, 64: 20}


def test_finished_work_is_not_done_again_for_a_tuning_setting(db, bump):
    ok(db, "run", bump)
    assert "give --again" in refusal(db, "run", bump, *TUNED)
    ok(db, "run", bump, *TUNED, "--again")
    assert counts(db) == {2: 30}


def test_a_setting_that_can_change_the_result_makes_other_work(db, bump):
    assert [enqueue(db, bump, "--set", f"app.tenant={tenant}") for tenant in (1, 2, 1)] == [1, 2, 1]


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [((), ("--name", "bump"), "without a name"), (("--name", "bump"), (), "with --name bump")],
)
@pytest.mark.parametrize("again", [(), ("--again",)])
def test_adding_or_dropping_the_name_of_unfinished_work_is_refused(db, bump, first, second, advice, again):
    enqueue(db, bump, *first)
    assert f"repeat the command {advice}" in refusal(db, "run", bump, *second, *again)
    ok(db, "run", bump, *first)
    assert counts(db) == {1: 30}


@pytest.mark.parametrize(
    ("first", "second"), [((), ("--name", "b")), (("--name", "a"), ()), (("--name", "a"), ("--name", "b"))]
)
def test_work_that_has_finished_under_another_name_gets_a_warning(db, bump, first, second):
    assert "queued before" not in db.cli("run", bump, *first).stderr
    assert "queued before as operation 1" in db.cli("run", bump, *second).stderr
    assert counts(db) == {2: 30}


def test_a_repeat_cannot_change_the_key(db, bump):
    db.execute("ALTER TABLE t ADD code serial UNIQUE")
    enqueue(db, bump)
    assert "--key cannot change that" in refusal(db, "enqueue", bump, "--key", "code")
    assert enqueue(db, bump, "--key", "ID") == 1


def test_a_repeat_can_add_a_predecessor_and_then_covers_the_rows_that_it_adds(db, bump):
    counters.create(db, "source", 5)
    enqueue(db, bump, "--unordered")
    enqueue(db, "INSERT INTO t SELECT id + 100, 0 FROM source WHERE :batch", "--table", "source")
    assert enqueue(db, bump, "--after", 2) == 1
    ok(db, "finalize", 1)
    assert counts(db) == {1: 35}


def test_a_predecessor_comes_too_late_once_the_work_has_started(db, bump):
    start(db, bump)
    other = enqueue(db, counters.create(db, "u", 5))
    assert "comes too late" in refusal(db, "run", bump, "--after", other)
    ok(db, "finalize", other)
    ok(db, "run", bump, "--after", other)
    assert counts(db) == {1: 30}


@pytest.mark.parametrize("predecessor", [1, 3, 4])
def test_a_repeat_cannot_make_an_operation_wait_for_itself(db, bump, predecessor):
    enqueue(db, bump)
    enqueue(db, counters.create(db, "u", 1))
    enqueue(db, counters.create(db, "v", 1), "--after", 1, "--after", 2)
    enqueue(db, counters.create(db, "w", 1), "--after", 3)
    assert "wait for itself" in refusal(db, "enqueue", bump, "--after", predecessor)


def test_a_repeat_can_leave_the_order(db, bump):
    ok(db, "pause", enqueue(db, "UPDATE t SET n = 100"))
    enqueue(db, bump)
    assert "give --unordered" in refusal(db, "run", bump)
    ok(db, "run", bump, "--unordered")
    assert (statuses(db), counts(db)) == (["paused", "finished"], {1: 30})


def test_a_repeat_can_allow_row_security(db, bump):
    enqueue(db, bump)
    db.execute("""
        ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY low ON t USING (id <= 12)""")
    ok(db, "schedule")
    assert db.show(1)["waiting_kind"] == "rights"
    ok(db, "resume", 1)
    ok(db, "run", bump, "--allow", "row-security")
    assert dict(db.rows("SELECT n, count(*) FROM t GROUP BY n", role="postgres")) == {1: 12, 0: 18}


def test_a_repeat_that_changes_nothing_does_not_lock_the_operation(db, bump):
    options = {"name": "bump", "unordered": True, "after": enqueue(db, counters.create(db, "u", 1))}
    bgops.enqueue(db.connect(), bump, **options)
    with uncommitted_enqueue(db, bump, **options):
        assert db.value(
            "SELECT id FROM bgops.background_operation_workers WHERE id = 2 FOR UPDATE SKIP LOCKED"
        )


def race(db, obstacle, *commands):
    """Lets the commands go at once, when each is waiting for a lock. Returns their exit codes, sorted."""
    with ThreadPoolExecutor() as pool, db.connect(autocommit=False) as holder:
        holder.execute(obstacle)
        results = [pool.submit(db.bgops, "enqueue", *command) for command in commands]
        wait_until(lambda: db.value(WAITING_FOR_LOCKS) == len(commands), "every command to wait")
    return sorted(result.result().returncode for result in results)


@pytest.mark.parametrize(("other", "codes"), [(TUNED, [0, 0]), (("--name", "bump"), [0, 2])])
def test_two_spellings_of_the_same_work_that_race_make_one_operation(db, bump, other, codes):
    assert race(db, "LOCK bgops.identities IN SHARE MODE", [bump], [bump, *other]) == codes
    assert statuses(db) == ["queued"]


def test_two_repeats_that_race_cannot_wait_for_each_other(db, bump):
    other = counters.create(db, "u", 5)
    enqueue(db, bump)
    enqueue(db, other)
    obstacle = "SELECT FROM bgops.background_operation_workers FOR SHARE"
    assert race(db, obstacle, [bump, "--after", 2], [other, "--after", 1]) == [0, 2]
    ok(db, "schedule")
    assert statuses(db) == ["finished", "finished"]


def test_a_predecessor_is_refused_if_the_work_starts_while_it_is_being_added(db, bump):
    enqueue(db, bump)
    enqueue(db, counters.create(db, "u", 5))
    assert race(db, "SELECT bgops.set_status(1, 1)", [bump, "--after", 2]) == [2]


@only("0001")
def test_identities_that_the_first_release_stored_with_tuning_settings_still_match(old, old_db):
    db = old_db
    unnamed, named, done, twice = (counters.create(db, table, 5) for table in ("a", "b", "c", "d"))
    commands = [
        ["enqueue", unnamed, *TUNED, "--set", "app.tenant=1"],
        ["enqueue", named, *TUNED, "--name", "b"],
        ["run", done, *TUNED],
        ["run", twice],
        ["enqueue", twice, *TUNED],
    ]
    old.python(
        db, f"from bgops.cli import main\nfor words in {commands!r}: assert not main([*words, '--url', URL])"
    )
    ok(db, "install")

    for tuning in ((), ("--set", "work_mem=1MB"), (), TUNED):
        assert enqueue(db, unnamed, *tuning, "--set", "app.tenant=1") == 1
        assert enqueue(db, named, *tuning, "--name", "b") == 2
        assert enqueue(db, twice, *tuning, "--again") == 5
    assert "has already finished as operation 3" in refusal(db, "enqueue", done, *TUNED)
    assert "without a name" in refusal(db, "enqueue", twice, "--name", "d")


def test_the_same_grouped_copy_with_a_key_continues(db):
    counters.create(db, rows=30)
    db.execute("CREATE TABLE totals (id bigint, total bigint)")
    command = ["INSERT INTO totals SELECT id, sum(n) FROM t GROUP BY id", "--key", "id"]
    assert enqueue(db, *command) == enqueue(db, *command) == 1
