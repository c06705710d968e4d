"""Asks the server what a statement would make, by running it on an empty temporary table of the same name."""

from collections.abc import Callable

from bgops.db.catalog import Table
from bgops.db.quoting import identifier
from bgops.db.session import Row, Session


def on_a_copy(
    session: Session, table: Table, statement: Callable[[str], str], taken: tuple[str, ...] = ()
) -> Row:
    """`statement` is given the copy's name. The server does not choose any of the names that are `taken`."""
    copy = identifier("pg_temp", table.name)
    with session.rolled_back():
        for name in map(identifier, taken):
            session.run(f"CREATE TABLE pg_temp.{name} (CONSTRAINT {name} CHECK (true))")
        session.run(f"CREATE TABLE {copy} (LIKE {table.sql_name} INCLUDING GENERATED); {statement(copy)}")
        return session.one("ddl.of_copy", copy=copy)


def chosen_name(
    session: Session, table: Table, statement: Callable[[str], str], *, is_index: bool, is_constraint: bool
) -> str:
    """The name that PostgreSQL would give the index or constraint on the table itself."""
    taken: tuple[str, ...] = ()
    while True:
        name: str = on_a_copy(session, table, statement, taken)["name"]
        if not session.value(
            "ddl.is_name_taken", table=table.oid, name=name, is_index=is_index, is_constraint=is_constraint
        ):
            return name
        taken += (name,)
