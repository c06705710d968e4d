"""The life of a step that changes the schema.

It may first do long work that blocks no writer. It ends in one short transaction, which also records that it is done.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from bgops.batches import transaction as batch
from bgops.db.catalog import count_up_to
from bgops.db.errors import REFUSED, ErrorKind, classify, is_lock_conflict, with_hint
from bgops.db.quoting import set_local
from bgops.db.session import Connection, Session
from bgops.db.settings import for_reading
from bgops.ddl.keeping import KeepFilled
from bgops.ddl.silencing import Silence
from bgops.ddl.spares import Spares
from bgops.ddl.transaction import Transaction
from bgops.ddl.unfinished import Unfinished
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings
from bgops.errors import DatabaseError, Refused
from bgops.steps.counts import Count
from bgops.steps.protocol import Step, Worker
from bgops.steps.stops import Ending, Failed, Failure, SchemaChanged, Stop
from bgops.steps.watch import RUN_DEFERRED
from bgops.store import jobs, leftovers, steps
from bgops.text import some
from bgops.units import format_duration
from bgops.waits import Hold, WaitKind

_LONGEST_BACKOFF = 10.0
# A busy server can make any transaction miss its deadline once.
_MOST_MISSES = 2

Action: TypeAlias = KeepFilled | Silence | Spares | Unfinished


@dataclass(frozen=True)
class Item:
    """One statement of a transaction, or something that bgops does there for itself."""

    line: int
    sql: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)  # what the file has SET by then
    changes: Sequence[str] = ()
    tables: Sequence[str] = ()  # on which it takes a lock that a vacuum would be in the way of
    writes_rows: bool = False
    is_harmless: bool = False  # whether it locks nothing that the application uses
    is_bound: bool = False  # whether it must share its transaction with the one before
    action: Action | None = None
    spare: str | None = None  # the column that it swaps in, if it changes a type
    is_twin: bool = False  # whether its index or constraint is built beforehand


@dataclass
class Attempt:
    """What a step last tried to lock."""

    tables: Sequence[str] = ()
    earlier: Sequence[str] = ()  # the transactions that were open before that


@dataclass(kw_only=True)
class SchemaStep(Step):
    is_ordered: bool = True
    line: int
    items: Sequence[Item] = ()  # of its last transaction
    tables: Sequence[str] = ()  # those that it reads whole, and then locks

    _worker: Worker = field(init=False, repr=False)
    _at: int = field(init=False, default=0)  # the line that an error is about
    _attempt: Attempt = field(init=False, default_factory=Attempt)

    @property
    def shown_kind(self) -> str:
        return self.kind.partition(" ")[0]

    def work(self) -> None:
        """Does the long part. It goes by the catalog, so that it can be repeated after any interruption."""

    def finish(self, transaction: Transaction) -> None:
        """Called in the last transaction, after the items."""

    def rehearse(self, session: Session) -> None:
        """Fails if its own statement is wrong, without reading a row. The caller rolls back."""

    def gives_up(self, error: DatabaseError) -> bool:
        """Whether to have its statements planned again, as several steps."""
        return False

    @property
    def tag(self) -> str:
        """Of the leftovers that go if the step fails."""
        return f"step {self.record.step}"

    def remove_leftovers(self, transaction: Transaction) -> None:
        """Called when it has succeeded."""
        leftovers.remove(transaction, self.record.id, self.tag)

    def locked_tables(self) -> list[str]:
        return [*self.tables, *(table for item in self.items for table in item.tables)]

    @property
    def may_block(self) -> bool:
        return "blocking" in self.record.request.get("allow", ())

    @property
    def is_long(self) -> bool:
        """Whether its last transaction has no time limit."""
        return self.may_block

    def prepare(self, worker: Worker) -> None:
        self._worker, schema = worker, self.record.schema
        if schema is not None and schema not in worker.connection.value("catalog.schemas"):
            raise Stop(Failure(f"the schema {schema} was renamed", fix="Change that back"))

    def do_next(self, worker: Worker) -> bool:
        if self.record.progress.get("is_done"):
            return False
        self._at = self.line
        try:
            if failure := self.record.progress.get("failure"):
                self._fail(**failure)
            self._do_all()
        except Failed as failed:
            self._handle(failed.error)
        except DatabaseError as error:
            self._handle(error)
        except Refused as refusal:
            self._handle(DatabaseError(str(refusal), REFUSED))
        return True

    def _do_all(self) -> None:
        self.work()
        with self.short(self.locked_tables(), is_long=self.is_long, is_done=True) as transaction:
            self.run_items(transaction)
            self._at = self.line
            transaction.switch_to({})
            transaction.start_clock()
            self.finish(transaction)
            self.remove_leftovers(transaction)
            transaction.run(f"{RUN_DEFERRED}; DISCARD TEMP")
            transaction.rows("ddl.count_rows", rows=transaction.rows_changed, **self.record.where)

    def run_items(self, transaction: Transaction) -> None:
        has_written = False
        for item in self.items:
            self._at = item.line
            if not item.is_harmless:
                transaction.start_clock()
            transaction.switch_to(item.settings)
            if has_written and not item.writes_rows:
                # A table cannot be altered while it has checks pending.
                transaction.run(f"{RUN_DEFERRED}; SET CONSTRAINTS ALL DEFERRED")
            has_written = item.writes_rows
            self.run_item(transaction, item)

    def run_item(self, transaction: Transaction, item: Item) -> None:
        if item.action:
            item.action.apply(transaction)
            return
        result = transaction.run(item.sql)
        if item.writes_rows and not result.rows:
            transaction.rows_changed += max(result.count, 0)

    @contextmanager
    def short(
        self, tables: Sequence[str], *, is_long: bool = False, **progress: object
    ) -> Iterator[Transaction]:
        """It waits for no lock that would keep the application waiting behind it for long."""
        worker, connection, record = self._worker, self._worker.connection, self.record
        allowance, self._attempt.tables = worker.wait_for_allowance(), tables
        settings = batch.settings(record, worker.slot, allowance.lock_timeout)
        with ExitStack() as stack:
            if is_long:
                stack.enter_context(worker.long_statement(WaitKind.INTERRUPTED))
            stack.enter_context(connection.transaction(settings))
            self._attempt.earlier = connection.value("ddl.transactions")
            leftovers.lock_gently(connection, tables)
            connection.run(set_local(settings))
            if is_long:
                connection.rows("staging.lift_limits")
                stack.enter_context(connection.interruptible())
            is_unlimited = is_long and self.may_block
            transaction = Transaction(connection, record, math.inf if is_unlimited else allowance.deadline)
            yield transaction
            connection.run(set_local(settings))
            saved = connection.value(
                "ddl.save_progress", progress=progress, slot=worker.slot.id, **record.where
            )
            if saved is None:
                raise jobs.Lost
        self.record = replace(record, progress=saved)
        worker.note_progress()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """For questions to the catalog. It is rolled back."""
        connection = self._worker.connection
        with (
            connection.transaction(batch.settings(self.record, self._worker.slot, 2.0)),
            connection.rolled_back(),
        ):
            yield connection

    @contextmanager
    def scanning(self) -> Iterator[Connection]:
        """For a statement that reads a whole table, and blocks no writer."""
        worker, connection = self._worker, self._worker.connection
        settings = {**batch.settings(self.record, worker.slot, 1.0), "lock_timeout": 0}
        with (
            worker.long_statement(WaitKind.INTERRUPTED),
            connection.transaction(settings),
            connection.interruptible(),
        ):
            connection.rows("staging.lift_limits")
            yield connection

    def _note(self, **progress: object) -> None:
        with self._worker.connection.transaction():
            steps.note_progress(self._worker.connection, self.record, **progress)
        self.record = replace(self.record, progress={**self.record.progress, **progress})

    def _handle(self, error: DatabaseError) -> None:
        kind, record = classify(error), self.record
        if is_lock_conflict(error):
            raise Stop(self._wait_for_lock())
        if kind in (ErrorKind.TRANSIENT, ErrorKind.DENIED) or record.progress.get("failure"):
            raise Failed(error)
        if self.gives_up(error):
            self._note(must_split=True)
            raise SchemaChanged
        message = (
            str(error) if error.sqlstate == REFUSED else f"{with_hint(error)} (SQLSTATE {error.sqlstate})"
        )
        way_out = error.hint if error.sqlstate == REFUSED else None
        if kind is ErrorKind.DEADLINE:
            misses = record.progress.get("misses", 0) + 1
            self._note(misses=misses if misses < _MOST_MISSES else 0)
            if misses < _MOST_MISSES:
                raise Stop(Hold(WaitKind.DEADLINE, f"line {self._at} takes too long"))
            message = (
                f"it takes over {format_duration(self._worker.pacer.deadline)}, while it may keep writers out"
            )
            way_out = "To let it take as long as it needs, repeat the command with --allow blocking"
        self._note(failure={"message": f"line {self._at}: {message}", "way_out": way_out})

    def _fail(self, message: str, way_out: str | None) -> None:
        """A half-built index or an unvalidated constraint would go on rejecting the application's writes."""
        tables = leftovers.tables(self._worker.connection, self.record.id, self.tag)
        with self.short(tables, failure=None) as transaction:
            transaction.start_clock()
            leftovers.remove(transaction, self.record.id, self.tag)
        logged = f"line {self.line} has failed; bgops show {self.record.id} says why"
        if way_out:
            raise Stop(Failure(f"{message}. {way_out}", logged, fix=None))
        raise Stop(
            Failure(
                message,
                logged,
                fix="If the file is wrong, correct it and repeat the command. If not, fix the cause",
            )
        )

    def _wait_for_lock(self) -> Hold:
        """Each attempt keeps the application waiting for a moment, so they become rarer."""
        tries = self.record.progress.get("tries", 0)
        self._note(tries=tries + 1)
        with self.reading() as session:
            found = session.row(
                "ddl.blocker", names=list(self._attempt.tables), earlier=self._attempt.earlier
            )
        who = f"another transaction has locked what line {self._at} needs"
        if found and found["is_vacuum"]:
            who = f"process {found['pid']} is vacuuming {found['table']} to prevent wraparound, and never gives way"
        elif found:
            application = f" ({found['application']})" if found["application"] else ""
            who = (
                f"line {self._at} needs {found['table']}, which process {found['pid']}{application} is using"
            )
        return Hold(WaitKind.TABLE_LOCK, who, min(0.25 * 1.5 ** min(tries, 20), _LONGEST_BACKOFF))

    def ending(self, session: Session) -> Ending | None:
        """A step whose schema was dropped counts as having its range fixed."""
        return Ending() if self.record.progress.get("is_done") or self.record.bounded else None

    def rows_left(self, connection: Connection, enough: int) -> int:
        return 0 if self.ending(connection) else rows_in(connection, self, self.tables[:1], enough)

    def counts(self, where: str | None) -> list[Count]:
        return []

    def try_out(self, bench: Bench) -> Findings:
        if lines := list(dict.fromkeys(str(item.line) for item in self.items if item.writes_rows)):
            note = (
                f"line {some(lines)} may change rows but was not tried, as its transaction may lock whole tables; "
                "try the file on a copy of the database"
            )
            return Findings(unknown=[note])
        unknown = (
            [f"how long line {self.line} takes is unknown, as it reads the whole table"]
            if self.tables
            else []
        )
        return Findings(
            unknown=unknown, rows_changed=0, seconds=None if unknown else 0, wal_bytes=0, growth_bytes=0
        )


def rows_in(connection: Connection, step: Step, tables: Sequence[str], enough: int) -> int:
    """A table that an earlier step has yet to make has none."""
    with connection.transaction(for_reading(step.record.settings), read_only=True):
        return sum(count_up_to(connection, table, enough, 10.0) or 0 for table in tables)
