"""Every kind of step goes through every tool. A kind that has no case here fails the first test."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import pytest

import bgops
from bgops.api import gate
from bgops.config import Database
from bgops.db.session import Connection
from bgops.planning import imported, kinds
from bgops.steps.protocol import Step
from bgops.steps.stops import Ending
from bgops.store import operations
from tests.support import counters, reconciling, tenants, undoing
from tests.support.counters import ok
from tests.support.in_process import importing_from
from tests.support.oracle import contents

FILL = "UPDATE t SET n = 1 WHERE n = 0"
HANDLER = """
import bgops

@bgops.handler(table="t", where="n = 0")
def fill(batch):
    return batch.execute("UPDATE t SET n = 1 WHERE :batch AND n = 0")
"""


@dataclass(kw_only=True)
class TablelessStep(Step):
    """It has no table, no key and no transaction, and adds the rows of `log` one by one."""

    kind = "tableless"

    def prepare(self, worker):
        pass

    def do_next(self, worker):
        worker.wait_for_allowance()
        return bool(
            worker.connection.run("INSERT INTO log SELECT count(*) FROM log HAVING count(*) < 40").count
        )

    def rows_left(self, connection, enough):
        return 40 - connection.run("SELECT count(*) FROM log").rows[0]["count"]

    def ending(self, session):
        return None if self.rows_left(session, 1) else Ending()


def queue_tableless(db):
    with Connection(db.url) as connection, connection.transaction():
        empty = {name: {} for name in ("request", "options", "defaults")}
        lists = {name: [] for name in ("family", "writes", "reads", "after_ids")}
        operation, _ = operations.insert(
            connection,
            **empty,
            **lists,
            name=None,
            table_name="",
            relation=0,
            handler=None,
            settings={"search_path": "public"},
            step_count=1,
            later_rows=0,
            ordered=False,
        )
        kinds.store(
            connection, operation, 1, TablelessStep(text="count to 40"), table_name="", is_compiled=True
        )
    return operation


def queue_undo(db):
    if not counters.statuses(db):
        undoing.run(db, FILL)
        db.cli("undo", 1, "--batch-size", 1, "--canary", 1)
        ok(db, "tune", 2, "--batch-size", 5)
        ok(db, "resume", 2)
    return 2


@dataclass(frozen=True)
class Case:
    kind: str
    method: str | None
    left: str  # a query for how much of its work is left
    words: tuple[str, ...] = ()
    queue: Callable | None = None  # for work that `enqueue` does not take
    rows_changed: int | None = 40
    can_verify: bool = True
    has_batches: bool = True
    earlier_kinds: tuple[str, ...] = ()  # those that never run without it

    def queued(self, db):
        return self.queue(db) if self.queue else counters.enqueue(db, *self.words, "--batch-size", 5)


UNFILLED = "SELECT count(*) FROM t WHERE n = 0"
CASES = {
    "range": Case("range", "range", UNFILLED, (FILL,)),
    "list": Case("staged", "list", UNFILLED, (FILL, "--method", "list")),
    "snapshot": Case("staged", "snapshot", UNFILLED, (FILL, "--method", "snapshot")),
    "cascade": Case(
        "cascade",
        "list",
        "SELECT count(*) FROM tasks WHERE id <= 48",
        (tenants.DELETE, "--cascade"),
        rows_changed=1,
    ),
    "handler": Case("handler", "range", UNFILLED, ("--handler", "fill")),
    "sweep": Case(
        "sweep",
        "range",
        "SELECT count(*) FROM access WHERE level = 0",
        queue=lambda db: reconciling.reconcile(db, "--batch-size", 5),
        can_verify=False,
    ),
    "pending": Case("pending", None, UNFILLED, (f"SET timezone = UTC; {FILL}",)),
    "transaction": Case(
        "transaction",
        None,
        "SELECT count(*) FROM pg_class WHERE relname = 'log'",
        ("DROP TABLE log",),
        rows_changed=0,
        has_batches=False,
    ),
    "index": Case(
        "index",
        None,
        "SELECT 1 - count(*) FROM pg_class WHERE relname = 't_n_idx'",
        ("CREATE INDEX ON t (n)",),
        rows_changed=0,
        has_batches=False,
    ),
    "validate": Case(
        "validate",
        None,
        "SELECT 1 - count(*) FROM pg_constraint WHERE conname = 't_n_check'",
        ("ALTER TABLE t ADD CHECK (n >= 0)",),
        rows_changed=0,
        has_batches=False,
    ),
    "swap": Case(
        "transaction swap",
        None,
        "SELECT count(*) FROM t WHERE pg_typeof(n) <> 'bigint'::regtype",
        ("ALTER TABLE t ALTER n TYPE bigint", "--allow", "move-column", "--batch-size", "5"),
        rows_changed=None,
        earlier_kinds=("index twins", "validate twins"),
    ),
    "undo": Case("undo", None, "SELECT count(*) FROM t WHERE n = 1", queue=queue_undo, can_verify=False),
    "tableless": Case(
        "tableless", None, "SELECT 40 - count(*) FROM log", queue=queue_tableless, can_verify=False
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_request = pytest.mark.parametrize("case", [pytest.param(c, id=n) for n, c in CASES.items() if c.words])


@pytest.fixture(autouse=True)
def _tables(db, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, TablelessStep, None)
    counters.create(db, rows=40)
    tenants.create(db)
    reconciling.fill(db, users=40)
    reconciling.declare(db)
    db.execute("UPDATE access SET level = 0; CREATE TABLE log (n int)")
    with (db.folder / "derived.py").open("a") as module:
        module.write(HANDLER)


def pass_gate(db, operation, most_rows):
    with importing_from(db.folder):
        gate.finish(Database("main", db.url), operation, "it", most_rows, lambda: imported.load(["derived"]))


def test_every_kind_has_a_case():
    assert {each.kind for each in kinds.KINDS} == {
        kind for case in CASES.values() for kind in (case.kind, *case.earlier_kinds)
    }


@every_case
def test_the_gate_does_a_small_remainder_and_refuses_a_large_one(db, case):
    operation = case.queued(db)
    left = db.value(case.left)
    if case.kind != "transaction":
        with pytest.raises(bgops.NotFinished, match="more than 10 rows left"):
            pass_gate(db, operation, 10)
    assert db.value(case.left) == left > 0
    pass_gate(db, operation, 1000)
    assert db.value(case.left) == 0


@every_case
def test_verify_looks_at_rows_or_is_refused(db, case):
    operation = case.queued(db)
    before = db.cli("verify", operation)
    ok(db, "finalize", operation)
    after = db.cli("verify", operation)
    assert (before.returncode, after.returncode) == ((1, 0) if case.can_verify else (2, 2)), after.stderr


@every_case
def test_it_is_shown_paused_resumed_and_finished(db, case):
    operation = case.queued(db)
    left = db.value(case.left)
    ok(db, "pause", operation)
    ok(db, "schedule")
    shown = db.show(operation)
    assert (shown["status"], shown["method"], db.value(case.left)) == ("paused", case.method, left)
    assert "paused" in ok(db, "show", operation)
    ok(db, "resume", operation)
    ok(db, "schedule")
    assert (db.show(operation)["status"], db.value(case.left)) == ("finished", 0)
    assert "finished" in ok(db, "show", operation)


@every_case
def test_nothing_runs_after_a_cancel(db, case):
    operation = case.queued(db)
    left = db.value(case.left)
    ok(db, "cancel", operation)
    ok(db, "schedule")
    assert (db.show(operation)["status"], db.value(case.left)) == ("cancelled", left)


@every_request
def test_a_dry_run_counts_its_rows_and_changes_none(db, case):
    with db.session() as connection:
        before = contents(connection)
        found = json.loads(ok(db, "run", *case.words, "--dry-run", "--json", "--allow", "outside-effects"))
        assert contents(connection) == before
    assert (found["estimated_rows_changed"], found["errors"]) == (case.rows_changed, [])


@every_request
def test_a_repeat_continues_it(db, case):
    if case.has_batches:
        assert db.cli("run", *case.words, "--batch-size", 5, "--canary", 5).returncode == 1
    else:
        ok(db, "pause", case.queued(db))
    ok(db, "resume", 1)
    assert case.queued(db) == 1
    ok(db, "run", *case.words)
    assert (counters.statuses(db), db.value(case.left)) == (["finished"], 0)
    assert "has already finished" in db.cli("run", *case.words).stderr


def test_a_repeat_of_an_undo_continues_it(db):
    queue_undo(db)
    assert undoing.undo(db, 1) == []
    assert (counters.statuses(db), counters.counts(db)) == (["finished"] * 2, {0: 40})
