"""Handlers: how they are queued, found, run and taken over."""

import signal

import pytest

import bgops
from tests.support import wait_until
from tests.support.counters import counts

HANDLERS = """
import os, signal, threading
import bgops, sqlalchemy as sa
from sqlalchemy import orm

class Base(orm.DeclarativeBase):
    pass

class Row(Base):
    __tablename__ = "t"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    n: orm.Mapped[int]

@bgops.handler(table="t")
def bump(batch, *, by: int = 1, bad: list[int] | None = None):
    rows = batch.rows()
    for row in rows:
        batch.connection.execute("UPDATE t SET n = %s WHERE id = %s", [row["n"] + by, row["id"]])
        if row["id"] in (bad or ()):
            raise ValueError("no good")
        if str(row["id"]) == os.environ.get("AT"):
            signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])
    return len(rows)

@bgops.handler(table="t", where="id % 2 = 0 OR id = 1 -- a comment", name="some")
def set_based(batch, *, note: str):
    return batch.execute("UPDATE t SET n = n + 1, note = %s WHERE :batch AND id <> %s", [note, 2])

@bgops.handler(table="t")
def by_orm(batch):
    ids = [row["id"] for row in batch.rows()]
    for row in batch.session().scalars(sa.select(Row).where(Row.id.in_(ids))):
        row.n += 1
    if 50 in ids:
        batch.session().flush()
        raise ValueError("no good")
    return len(ids)

company = threading.Barrier(2)
met = threading.Event()

@bgops.handler(table="t")
def together(batch):
    if not met.is_set():
        company.wait(10)
        met.set()
    return batch.execute("UPDATE t SET n = n + 1 WHERE :batch")

@bgops.handler(table='"Odd Pairs"', where="b <> 3")
def pairs(batch):
    keys = [(row["a"], row["b"]) for row in batch.rows()]
    assert keys == sorted(keys)
    assert batch.execute('UPDATE "Odd Pairs" SET n = n + 1 WHERE :batch') == len(keys)
    return len(keys)
"""


@pytest.fixture
def db(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL DEFAULT 0, note text)")
    db.execute("INSERT INTO t SELECT generate_series(1, 100)")
    (db.folder / "work.py").write_text(HANDLERS)
    return db


def command(verb, handler, *options):
    return verb, "--import", "work", "--handler", handler, "--name", "op", *options


def test_a_handler_gets_its_arguments_and_each_row_once(db):
    assert db.cli(*command("run", "bump", "--arg", "by=3", "--batch-size", 30)).returncode == 0
    assert counts(db) == {3: 100}
    assert [db.show("op")[field] for field in ("rows_examined", "rows_changed", "batches")] == [100, 100, 4]


def test_a_set_based_handler_changes_only_the_rows_of_its_filter(db):
    note = "it's 5% of $1 :batch"
    assert db.cli(*command("run", "some", "--arg", f"note={note}", "--batch-size", 7)).returncode == 0
    assert db.rows("SELECT id, n FROM t WHERE note = %s ORDER BY id", [note]) == [
        (key, 1) for key in (1, *range(4, 101, 2))
    ]
    assert db.show("op")["rows_changed"] == 50


def test_batches_may_cross_the_prefixes_of_a_composite_key(db):
    db.execute('CREATE TABLE "Odd Pairs" (a text, b int, n int DEFAULT 0, PRIMARY KEY (a, b))')
    db.execute("""INSERT INTO "Odd Pairs" SELECT a || '%''', b
                  FROM generate_series(1, 9) a, generate_series(1, 5) b""")
    assert db.cli(*command("run", "pairs", "--batch-size", 12)).returncode == 0
    assert counts(db, '"Odd Pairs"') == {0: 9, 1: 36}


def test_parallel_slots_are_in_the_handler_at_once(db):
    assert db.cli(*command("run", "together", "--parallel", 2, "--batch-size", 5)).returncode == 0
    assert counts(db) == {1: 100}


def test_an_exception_is_narrowed_to_its_key_and_a_retry_works_only_that(db):
    assert db.cli(*command("run", "bump", "--arg", "bad=[13, 77]", "--skip-errors", 2)).returncode == 1
    shown = db.show("op")
    assert (shown["status"], shown["bad_keys"]) == ("failed", [["13"], ["77"]])
    assert "ValueError: no good" in shown["error"]
    assert counts(db) == {0: 2, 1: 98}

    (db.folder / "work.py").write_text(HANDLERS.replace("(bad or ())", "()"))
    db.cli("retry", "op")
    assert db.cli("finalize", "op", "--import", "work").returncode == 0
    assert counts(db) == {1: 100}


def test_the_orm_session_commits_and_rolls_back_with_the_batch(db):
    db.cli(*command("run", "by_orm", "--skip-errors", 1))
    assert db.show("op")["bad_keys"] == [["50"]]
    assert counts(db) == {0: 1, 1: 99}


def test_a_locked_row_waits_while_the_rest_go_on_and_keeps_the_applications_write(db):
    application = db.connect(autocommit=False)
    application.execute("UPDATE t SET n = 10 WHERE id = 40")
    runner = db.start(*command("run", "bump", "--lock-timeout", "10ms"))
    wait_until(lambda: counts(db) == {0: 1, 1: 99}, "the other rows")
    application.commit()
    assert runner.wait(30) == 0
    assert counts(db) == {1: 99, 11: 1}


def test_a_handler_is_held_like_a_statement(db):
    db.cli(*command("enqueue", "bump", "--hold-while", "SELECT true"))
    db.cli("schedule", "--import", "work")
    assert (db.show("op")["status"], counts(db)) == ("held", {0: 100})


def test_killed_and_frozen_handlers_are_taken_over_with_every_row_at_one(db):
    """Both at once, so that they share the wait for a lease to run out."""
    db.execute("UPDATE bgops.control SET lease = '3s'")
    frozen_db = db.clone()
    (frozen_db.folder / "work.py").write_text(HANDLERS)
    run = command("run", "bump", "--batch-size", 10)
    killed = db.start(*run, env={"AT": "35", "SIGNAL": "SIGKILL"})
    frozen = frozen_db.start(*run, env={"AT": "35", "SIGNAL": "SIGSTOP"})
    assert killed.wait(30) == -signal.SIGKILL
    assert counts(db) == {0: 70, 1: 30}
    frozen.wait_until_frozen()
    assert counts(frozen_db) == {0: 70, 1: 30}

    successors = [each.start("finalize", "op", "--import", "work") for each in (db, frozen_db)]
    assert [each.wait(60) for each in successors] == [0, 0]
    frozen.thaw()
    assert frozen.wait(30) == 0
    assert counts(db) == counts(frozen_db) == {1: 100}


def test_a_handler_that_does_not_return_is_rolled_back_and_cannot_commit_later(db, monkeypatch):
    monkeypatch.setattr("bgops.handlers.step._STUCK_AFTER", 1.0)
    (db.folder / "work.py").write_text(
        "import bgops, threading\n"
        "stuck, successor = [], threading.Event()\n"
        "@bgops.handler(table='t')\n"
        "def hang(batch):\n"
        "    changed = batch.execute('UPDATE t SET n = n + 1 WHERE :batch')\n"
        "    if not stuck:\n"
        "        stuck.append(threading.current_thread())\n"
        "        successor.wait(30)\n"
        "    else:\n"
        "        successor.set()\n"
        "        stuck[0].join(30)\n"
        "    return changed\n"
    )
    result = db.cli(*command("run", "hang"))
    assert result.returncode == 0
    assert "did not return in time" in result.stderr
    assert counts(db) == {1: 100}


@pytest.mark.parametrize(
    ("older", "why"),
    [("", "bump"), (HANDLERS.replace("by: int", "step: int"), "has no argument 'by'")],
    ids=["no handler", "other arguments"],
)
def test_a_runner_on_older_code_leaves_the_operation_queued_and_says_why(db, older, why):
    (db.folder / "older.py").write_text(older)
    db.cli(*command("enqueue", "bump", "--arg", "by=2"))
    result = db.cli("schedule", "--import", "older")
    assert (result.returncode, db.show("op")["status"], counts(db)) == (0, "queued", {0: 100})
    assert why in result.stderr
    assert why in db.show("op")["waiting_for"]
    assert db.cli("finalize", "op", "--import", "older").returncode == 1

    db.cli("schedule", "--import", "work")
    assert counts(db) == {2: 100}


def test_a_recurring_entry_runs_a_handler_from_the_configs_imports(db):
    (db.folder / "bgops.toml").write_text(
        'imports = ["work"]\n[recurring.tick]\ncron = "* * * * *"\nhandler = "bump"\nargs = { by = 5 }\n'
    )
    assert db.cli("schedule", "--config", "bgops.toml").returncode == 0
    runs = db.value("SELECT count(*) FROM bgops.operations WHERE status = 'finished'")
    assert runs >= 1
    assert counts(db) == {5 * runs: 100}


def test_python_queues_a_handler_whose_arguments_fit(db):
    @bgops.handler(table="t")
    def bump(batch, *, by: int, bad: list[int] | None = None):
        raise AssertionError("a runner calls the one that it has imported")

    conn = db.connect(autocommit=False)
    for args, words in [
        ({}, "missing a required.*'by'"),
        ({"by": 1, "bye": 2}, "no argument 'bye'"),
        ({"by": "1"}, "takes by as int"),
        ({"by": True}, "takes by as int"),
        ({"by": 1, "bad": {1, 2}}, "JSON"),
        ({"by": 1, "bad": [{1: 2}]}, "dict key"),
        ([("by", 1)], "must be a dict"),
    ]:
        with pytest.raises(bgops.InvalidOption, match=words):
            bgops.enqueue(conn, bump, args=args)
    bgops.enqueue(conn, bump, args={"by": 4}, name="op")
    with pytest.raises(bgops.Conflict):
        bgops.enqueue(conn, bump, args={"by": 5}, name="op")
    conn.commit()
    db.cli("schedule", "--import", "work")
    assert counts(db) == {4: 100}


def test_a_wrong_declaration_is_refused(db):
    async def coroutine(batch):
        pass

    with pytest.raises(bgops.InvalidOption, match="plain function"):
        bgops.handler(table="t")(coroutine)
    conn = db.connect()
    for declared, words in [
        ({"table": "nowhere"}, "nowhere"),
        ({"table": "t", "where": "nothing = 1"}, "nothing"),
        ({"table": "t", "where": "true) OR (true"}, "one condition"),
        ({"table": "t", "where": "n < (SELECT max(n) FROM t)"}, "self-read"),
    ]:
        with pytest.raises(bgops.Refused, match=words):
            bgops.enqueue(conn, bgops.handler(**declared)(lambda batch: 0))
    unknown = db.cli(*command("enqueue", "bmup"))
    assert (unknown.returncode, "did you mean 'bump'" in unknown.stderr) == (2, True)
