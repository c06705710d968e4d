"""Refusals that `--allow` can override, and the server's own check of a statement."""

from collections.abc import Collection, Sequence

from bgops.db.errors import as_refusal
from bgops.db.quoting import set_local
from bgops.db.routines import Text, names_of
from bgops.db.session import Session
from bgops.errors import DatabaseError, Denied, InvalidStatement
from bgops.options import Options
from bgops.statement import vacuous
from bgops.statement.facts import Facts


def explain(session: Session, text: str, *, row_security: bool) -> None:
    with session.rolled_back():
        session.run(set_local({"row_security": "on" if row_security else "off"}))
        session.run(f"EXPLAIN {text}")


def require_runnable(session: Session, text: str, options: Options) -> None:
    """The server must accept the statement, and no policy may hide rows from it."""
    with as_refusal():
        try:
            explain(session, text, row_security="row-security" in options.allow)
        except DatabaseError as error:
            if error.sqlstate != "42501":
                raise
            # A missing grant has the same SQLSTATE, but fails under row security too.
            explain(session, text, row_security=True)
            raise Denied(
                f"{error}: a policy may hide rows from this role, and they would be silently skipped; "
                "use a role that bypasses it, or give --allow row-security to work on only the visible rows"
            ) from None


def require_filter(facts: Facts, options: Options) -> None:
    scope, terms = facts.shape.scope, facts.shape.filter
    if "no-where" in options.allow:
        return
    for write in facts.shape.writes:
        if cause := next(vacuous.misplaced_columns(facts, write), None):
            raise InvalidStatement(
                f"{cause}; correct the column's name, or give --allow no-where if you mean that"
            )
    if scope.tag != "DeleteStmt":
        return
    label = facts.tables[scope.relation].label
    if not terms:
        raise InvalidStatement(
            f"this DELETE has no filter{'' if scope.relation is facts.walked else ' but :batch'}, so it would empty "
            f"{label}; add a WHERE, or give --allow no-where"
        )
    if vacuous.ignores_target(facts, scope, terms):
        raise InvalidStatement(
            f"the filter of this DELETE gives the same answer for every row of {label}, so it could empty the table; "
            "correct the filter, or give --allow no-where if you mean that"
        )


def require_local(session: Session, written: Collection[int], options: Options) -> None:
    if "foreign-table" not in options.allow and (
        name := session.value("catalog.foreign_table", tables=sorted(written))
    ):
        raise InvalidStatement(
            f"this writes the foreign table {name}, whose changes cannot commit together with a batch, so a row could "
            "be changed twice; run it on the other server, or give --allow foreign-table if it is safe to repeat"
        )


def require_no_self_read(causes: Sequence[str], options: Options, *, can_snapshot: bool = False) -> None:
    if "self-read" not in options.allow and causes:
        way_out = "copy what it reads into another table first"
        if can_snapshot:
            way_out = "give --method snapshot, which reads it once"
        raise InvalidStatement(
            f"{causes[0]}; {way_out}, or give --allow self-read if that cannot change the result"
        )


def require_steady_defaults(
    session: Session, facts: Facts, written: Collection[int], options: Options
) -> None:
    """A default is evaluated in each batch, whatever the method."""
    if "self-read" in options.allow:
        return
    for insert in facts.shape.root.find("InsertStmt"):
        given = {each.name for each in insert.items("cols")}
        for row in session.rows("catalog.stable_defaults", table=facts.tables[insert.relation].oid):
            if row["name"] not in given and Text.of(session, row["expression"]).may_read(
                names_of(session, written)
            ):
                raise InvalidStatement(
                    f"the default of {row['name']}, {row['expression']}, reads a table that the operation writes, so "
                    "each batch would get another value; name that column and select its value, or give "
                    "--allow self-read if that cannot change the result"
                )
