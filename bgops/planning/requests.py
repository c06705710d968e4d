"""What people can ask for. Each request finds its table first, and is compiled only if it is new work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Table, find_table
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.handlers.compiling import HandlerCall
from bgops.handlers.definition import Handler, stored_arguments
from bgops.options import Options
from bgops.planning import schemas
from bgops.planning.statements import compile_statement
from bgops.statement.locate import locate

# For each bulk marking: the columns that it needs, what it sets, and which rows.
MARKINGS = {
    "resync": (("state", "last_synced_at"), "state = 0, last_synced_at = NULL", "state <> 0"),
    "reverify": (
        ("state", "verification_state"),
        "verification_state = 0",
        "state = 2 AND verification_state <> 0",
    ),
}


@dataclass(frozen=True)
class Subject:
    """Enough to recognise a repeat. Only work that is new must pass `compile`, which checks everything."""

    table: Table
    fingerprint: str
    compile: Callable[[bool], Compiled]  # it is told whether the step is to show its rows, for a dry run


class Request(Protocol):
    def locate(self, session: Session, options: Options, schema: str | None) -> Subject: ...


@dataclass(frozen=True)
class Statement:
    text: str
    lasting: str | None = None  # the text that a repeat is recognised by, if part of `text` differs each time
    is_in_script: bool = False

    def locate(self, session: Session, options: Options, schema: str | None) -> Subject:
        located = same = locate(session, self.text, options.table)
        if self.lasting not in (None, self.text):
            same = locate(session, self.lasting or "", options.table)

        def compile_it(shows_rows: bool) -> Compiled:
            return compile_statement(
                session,
                located,
                options,
                schema=schema,
                is_in_script=self.is_in_script,
                shows_rows=shows_rows,
            )

        return Subject(located.table, same.fingerprint, compile_it)


@dataclass(frozen=True)
class Script:
    """Several files, each with one or more statements."""

    texts: Mapping[str, str]  # by the file's name


@dataclass(frozen=True)
class Call:
    handler: Handler[...]
    arguments: Mapping[str, Any]

    def locate(self, session: Session, options: Options, schema: str | None) -> Subject:
        handler, arguments = self.handler, stored_arguments(self.handler, self.arguments)
        table = find_table(session, handler.table)
        shown = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        call = HandlerCall(f"{handler.name}({shown})", handler.name, arguments, table.sql_name, handler.where)

        def compile_it(_: bool) -> Compiled:
            schemas.require_within(table, schema)
            return call.compile(session, options)

        return Subject(table, f"{handler.name} {arguments}", compile_it)


@dataclass(frozen=True)
class Marking:
    """One forward pass, so rows that others put back meanwhile cannot keep it going."""

    kind: str
    table: str

    def locate(self, session: Session, options: Options, schema: str | None) -> Subject:
        table = find_table(session, self.table)
        columns, change, condition = MARKINGS[self.kind]
        if missing := [column for column in columns if column not in table.columns]:
            raise InvalidStatement(
                f"{table.label} has no column {' or '.join(missing)}; {self.kind} works on a table "
                f"with {' and '.join(columns)}"
            )
        text = f"UPDATE {table.sql_name} SET {change} WHERE {condition}"
        return Statement(text).locate(session, options, schema)
