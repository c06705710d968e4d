"""The kinds of work that can be queued, behind one interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.keys.choice import Table, find_table
from bgops.options import Options
from bgops.statement import prepare as statements
from bgops.statement.prepare import Prepared
from bgops.statement.tables import prepare_walk
from bgops.work.handler import Handler, stored_arguments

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
    """Enough to recognise a repeat. Only work that is new must pass `prepare`, which checks everything."""

    table: Table
    fingerprint: str
    prepare: Callable[[], Prepared]


class Request(Protocol):
    def locate(self, session: Session, options: Options) -> Subject: ...


@dataclass(frozen=True)
class Statement:
    text: str
    lasting: str | None = None  # the text that a repeat is recognised by, if part of `text` differs each time

    def locate(self, session: Session, options: Options) -> Subject:
        located = same = statements.locate(session, self.text, options.table)
        if self.lasting not in (None, self.text):
            same = statements.locate(session, self.lasting or "", options.table)
        return Subject(located.table, same.fingerprint, lambda: statements.prepare(session, located, options))


@dataclass(frozen=True)
class Call:
    handler: Handler[...]
    arguments: Mapping[str, Any]

    def locate(self, session: Session, options: Options) -> Subject:
        name, arguments = self.handler.name, stored_arguments(self.handler, self.arguments)
        table = find_table(session, self.handler.table)

        def prepare() -> Prepared:
            walked = prepare_walk(session, table, self.handler.where, options)
            text = f"{name}({', '.join(f'{key}={value!r}' for key, value in self.arguments.items())})"
            call = {"kind": "handler", "text": text, "handler": name, "arguments": arguments}
            return replace(walked, definition=walked.definition | call)

        return Subject(table, f"{name} {arguments}", prepare)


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
