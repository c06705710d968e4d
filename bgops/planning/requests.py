"""What people can ask for. Each request finds its table first, and is compiled only if it is new work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from bgops.db.catalog import Table, find_table
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.options import Options
from bgops.planning.statements import compile_statement
from bgops.planning.steps import Compiled
from bgops.planning.tables import compile_table_walk
from bgops.statement.locate import locate
from bgops.work.handlers.definition import Handler, stored_arguments
from bgops.work.handlers.work import HandlerWork
from bgops.work.protocol import Recheck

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
    compile: Callable[[], Compiled]


class Request(Protocol):
    def locate(self, session: Session, options: Options) -> Subject: ...


@dataclass(frozen=True)
class Statement:
    text: str
    lasting: str | None = None  # the text that a repeat is recognised by, if part of `text` differs each time
    is_in_script: bool = False

    def locate(self, session: Session, options: Options) -> Subject:
        located = same = locate(session, self.text, options.table)
        if self.lasting not in (None, self.text):
            same = locate(session, self.lasting or "", options.table)
        return Subject(
            located.table,
            same.fingerprint,
            lambda: compile_statement(session, located, options, is_in_script=self.is_in_script),
        )


@dataclass(frozen=True)
class Script:
    """Several files, each with one or more statements."""

    texts: Mapping[str, str]  # by the file's name


@dataclass(frozen=True)
class Call:
    handler: Handler[...]
    arguments: Mapping[str, Any]

    def locate(self, session: Session, options: Options) -> Subject:
        name, arguments = self.handler.name, stored_arguments(self.handler, self.arguments)
        table = find_table(session, self.handler.table)
        shown = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())

        def work(condition: str, recheck: Recheck | None) -> HandlerWork:
            return HandlerWork(
                text=f"{name}({shown})", requires=name, arguments=arguments, filter=condition, recheck=recheck
            )

        return Subject(
            table,
            f"{name} {arguments}",
            lambda: compile_table_walk(session, table, self.handler.where, options, work),
        )


@dataclass(frozen=True)
class Marking:
    """One forward pass, so rows that others put back meanwhile cannot keep it going."""

    kind: str
    table: str

    def locate(self, session: Session, options: Options) -> Subject:
        table = find_table(session, self.table)
        columns, change, condition = MARKINGS[self.kind]
        if missing := [column for column in columns if column not in table.columns]:
            raise InvalidStatement(
                f"{table.label} has no column {' or '.join(missing)}; {self.kind} works on a table "
                f"with {' and '.join(columns)}"
            )
        text = f"UPDATE {identifier(table.schema, table.name)} SET {change} WHERE {condition}"
        return Statement(text).locate(session, options)
