"""Tries a file in one short transaction that is rolled back, so that a mistake in its last line is found first.

Quick statements are run, and those that change rows are only planned. An error that something it has passed over could
explain is no refusal.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from bgops.db.errors import REFUSED, ErrorKind, classify, is_lock_conflict, is_permanent, with_hint
from bgops.db.quoting import milliseconds, set_local
from bgops.db.session import Result, Session
from bgops.ddl import effects
from bgops.ddl.arranging import Arranged
from bgops.ddl.changes import is_write
from bgops.ddl.effects import Lock
from bgops.ddl.exchange import replace_columns
from bgops.ddl.pieces import ALONE, BATCHES, Piece
from bgops.ddl.spares import Spares
from bgops.ddl.transaction import switching
from bgops.errors import DatabaseError, Denied, InvalidStatement
from bgops.statement import tree

# What a statement meets if an index or a constraint is missing. PostgreSQL 18 has no code for a missing NOT NULL.
_WITHOUT_LONG_STEPS = ("42704", "42830", "42P10", "42P16", "42809", "55000", "42P01", "XX000")
_UNCOMMITTED_VALUE = "55P04"
_NOT_RUN = (
    "RefreshMatViewStmt",
    "ClusterStmt",
    "ReindexStmt",
    "CopyStmt",
    "NotifyStmt",
    "TruncateStmt",
    "LockStmt",
)


class _Timed(Session):
    """One deadline for everything from the first lock on. A caller's connection can be under it too."""

    def __init__(self, session: Session, seconds: float) -> None:
        self._session, self._seconds = session, seconds
        self._ends_at: float | None = None

    def start_clock(self) -> None:
        self._ends_at = self._ends_at or time.monotonic() + self._seconds

    def run(self, text: str) -> Result:
        left = self._ends_at - time.monotonic() if self._ends_at else 10.0
        if left <= 0:
            raise DatabaseError("the rehearsal has taken too long", "57014")
        self._session.later(f"SET LOCAL statement_timeout = {milliseconds(left)}")
        return self._session.run(text)

    def atomic(self) -> AbstractContextManager[None]:
        return self._session.atomic()

    def rolled_back(self) -> AbstractContextManager[None]:
        return self._session.rolled_back()


@dataclass(frozen=True)
class _Unchecked:
    line: int
    why: str
    is_out_of_time: bool = False


@dataclass
class _PassedOver:
    anything: bool
    rows: bool = False
    long_steps: bool = False
    names: set[str] = field(default_factory=set)  # of indexes that are not there

    def explains(self, piece: Piece, error: DatabaseError) -> bool:
        if self.anything or error.sqlstate == _UNCOMMITTED_VALUE:
            return True
        if classify(error) is ErrorKind.BAD_ROW:
            return self.rows and not is_write(piece.change)
        is_index = error.sqlstate != "42P01" or any(
            word in self.names or word.endswith(("_idx", "_key", "_pkey")) for word in piece.change.words
        )
        return self.long_steps and error.sqlstate in _WITHOUT_LONG_STEPS and is_index


def rehearse(
    session: Session,
    arranged: Sequence[Arranged],
    usual: Mapping[str, str],
    compile_batches: Callable[[Session, Arranged], None],
    *,
    lock_timeout: float,
    time_limit: float,
    is_blind: bool,
) -> list[str]:
    """Returns what it has not checked.

    `compile_batches` refuses a statement that cannot run in batches, and is called while the schema is as it will be.
    """

    def once() -> _Unchecked | None:
        timed, passed, settings = _Timed(session, time_limit), _PassedOver(is_blind), dict[str, str]()
        with session.rolled_back():
            session.run(set_local({"lock_timeout": milliseconds(lock_timeout)}))
            for step, piece in _in_order(arranged):
                try:
                    if text := switching(usual, settings, piece.change.settings):
                        timed.run(text)
                    settings = dict(piece.change.settings)
                    if effects.lock(piece.change, piece.kind) is not Lock.NONE and piece.kind != BATCHES:
                        timed.start_clock()
                    _try(timed, piece, passed)
                    if piece.kind == BATCHES and not (passed.anything or passed.long_steps):
                        compile_batches(timed, step)
                except DatabaseError as error:
                    line = piece.change.written.line
                    if is_lock_conflict(error):
                        return _Unchecked(line, "another transaction has a lock in its way")
                    if classify(error) is ErrorKind.DEADLINE:
                        return _Unchecked(line, "that takes too long", is_out_of_time=True)
                    if not is_permanent(error):
                        raise
                    if passed.explains(piece, error):
                        return _Unchecked(line, "that needs what could not be rehearsed")
                    refusal = Denied if classify(error) is ErrorKind.DENIED else InvalidStatement
                    opening = "" if error.sqlstate == REFUSED else "the server rejects the statement: "
                    raise refusal(f"{piece.change.written.place}: {opening}{with_hint(error)}") from None
        return None

    unchecked = once()
    if unchecked and unchecked.is_out_of_time:
        # Cold caches or one stall can use up the time. The application goes first, and then it is tried once more.
        time.sleep(time_limit)
        unchecked = once()
    return (
        [f"the file was not checked from line {unchecked.line} on, as {unchecked.why}"] if unchecked else []
    )


def _in_order(arranged: Sequence[Arranged]) -> Iterator[tuple[Arranged, Piece]]:
    """What is attached to a long step runs before that step takes effect."""
    for each in arranged:
        pieces = [*each.pieces[1:], each.pieces[0]] if each.pieces[0].step else each.pieces
        yield from ((each, piece) for piece in pieces)


def _try(session: Session, piece: Piece, passed: _PassedOver) -> None:
    change, node = piece.change, piece.change.node
    if piece.action:
        if isinstance(piece.action, Spares):
            piece.action.rehearse(session)
    elif piece.conversion:
        replace_columns(session, [piece.conversion])
    elif piece.step or piece.is_twin:
        if piece.step:
            piece.step.rehearse(session)
        passed.long_steps = True
        passed.names |= effects.changed_names(change)
    elif change.has_placeholder or node.tag in _NOT_RUN:
        passed.rows = True
    elif node.tag in tree.WRITES or is_write(change):
        session.run(f"EXPLAIN {tree.abridged(change.text)}")
        passed.rows = True
    elif node.tag == "CreateTableAsStmt":
        kinds = [token.kind for token in change.source.tokens]
        end = kinds.index("WITH", -3) if kinds[-1] == "DATA_P" and "WITH" in kinds[-3:] else len(kinds)
        session.run(f"{change.source.text(0, end)} WITH NO DATA")
        passed.rows = True
    elif node.tag in effects.OPAQUE or piece.kind == ALONE:
        passed.anything |= node.tag != "VacuumStmt"
    elif piece.scans and (any(each.is_large for each in piece.tables) or _may_draw_numbers(piece)):
        passed.anything = True
    else:
        session.run(change.text)


def _may_draw_numbers(piece: Piece) -> bool:
    """A rollback does not give back what was drawn from a sequence."""
    return piece.change.action in ("AT_AddColumn", "AT_AlterColumnType") and any(
        piece.change.node.find("FuncCall")
    )
