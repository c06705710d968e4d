"""What an operation adds to the user's tables for its own use. Each is recorded before it is made, with its removal."""

from collections.abc import Sequence

from bgops.db.errors import ErrorKind, classify, is_lock_conflict
from bgops.db.quoting import set_local
from bgops.db.session import LOCAL_BOOKKEEPING, Connection, Session
from bgops.errors import DatabaseError

_REMOVING = {**LOCAL_BOOKKEEPING, "lock_timeout": "100ms", "statement_timeout": "500ms"}


def add(session: Session, operation: int, tag: str, name: str, table: int, *removal: str) -> None:
    """The parts of `removal` are joined by the table's name, as it will then be."""
    template = "%1$s".join(part.replace("%", "%%") for part in removal)
    session.rows("ddl.add_leftover", id=operation, tag=tag, name=name, table=table, removal=template)


def tables(session: Session, operation: int, tag: str | None) -> list[str]:
    return [row["table"] for row in session.rows("ddl.leftovers", id=operation, tag=tag)]


def remove(session: Session, operation: int, tag: str | None) -> None:
    """Those whose tag begins with these words. With no tag, all of the operation's."""
    if removals := [
        row["removal"] for row in session.rows("ddl.leftovers", id=operation, tag=tag) if row["removal"]
    ]:
        session.run("; ".join(removals))
    forget(session, operation, tag)


def forget(session: Session, operation: int, tag: str | None) -> None:
    session.rows("ddl.forget_leftovers", id=operation, tag=tag)


def remove_all(session: Session) -> None:
    if session.value("catalog.exists", name="bgops.leftovers"):
        for operation in session.value("ddl.with_leftovers"):
            remove(session, operation, None)


def lock_gently(session: Session, names: Sequence[str]) -> None:
    """Takes a lock that blocks no writer, so it may wait for long enough that autovacuum gives way.

    The caller sets its own timeouts afterwards.
    """
    found = session.one("ddl.lockable", names=list(names))
    if found["tables"]:
        session.run(set_local({"lock_timeout": found["wait"], "statement_timeout": 4 * found["wait"]}))
        session.run(f"LOCK {found['tables']} IN SHARE UPDATE EXCLUSIVE MODE")


def sweep(connection: Connection) -> bool:
    """Removes those of operations that have ended. Returns False if some must wait for another time or role."""
    is_clean = True
    for operation in connection.value("ddl.abandoned"):
        try:
            with connection.transaction():
                lock_gently(connection, tables(connection, operation, None))
                connection.run(set_local(_REMOVING))
                remove(connection, operation, None)
        except DatabaseError as error:
            if classify(error) is ErrorKind.TRANSIENT and not is_lock_conflict(error):
                raise
            is_clean = False
    return is_clean
