"""The kinds of work that can be queued, behind one interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.keys.choice import Table, find_table
from bgops.options import Options
from bgops.statement import prepare as statements
from bgops.statement.prepare import Prepared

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

    def locate(self, session: Session, options: Options) -> Subject:
        located = statements.locate(session, self.text, options.table)
        return Subject(
            located.table, located.fingerprint, lambda: statements.prepare(session, located, options)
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
