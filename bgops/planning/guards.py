"""Refusals that `--allow` can override, and the server's own check of a statement."""

from collections.abc import Iterator

from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.errors import DatabaseError, InvalidStatement
from bgops.options import Options
from bgops.statement import self_reads
from bgops.statement.facts import Facts


def explain(session: Session, text: str, *, row_security: bool) -> None:
    with session.rolled_back():
        session.run(set_local({"row_security": "on" if row_security else "off"}))
        session.run(f"EXPLAIN {text}")


def require_all_rows_visible(session: Session, text: str) -> None:
    try:
        explain(session, text, row_security=False)
    except DatabaseError as error:
        if error.sqlstate != "42501":
            raise
        raise InvalidStatement(
            f"{error}: a policy may hide rows from this role, and they would be silently skipped; "
            "use a role that bypasses it, or give --allow row-security to work on only the visible rows"
        ) from None


def require_allowed(session: Session, facts: Facts, options: Options) -> None:
    scope = facts.shape.scope
    joined_to_batch = scope.relation is not facts.walked
    if scope.tag == "DeleteStmt" and not facts.shape.filter and "no-where" not in options.allow:
        label = facts.tables[scope.relation].label
        raise InvalidStatement(
            f"this DELETE has no filter{' but :batch' if joined_to_batch else ''}, so it would empty {label}; "
            "add a WHERE, or give --allow no-where"
        )
    require_no_self_read(self_reads.find(session, facts), options)


def require_no_self_read(causes: Iterator[str], options: Options) -> None:
    if "self-read" not in options.allow and (cause := next(causes, None)):
        raise InvalidStatement(
            f"{cause}, so later batches would see earlier ones' writes; copy what it reads into another table "
            "first, or give --allow self-read if that cannot change the result"
        )
