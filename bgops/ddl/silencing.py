"""Switches the user's triggers off for bgops alone, by adding a condition on a setting to each."""

import re
from dataclasses import dataclass

from bgops.db.catalog import find_table
from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier, literal
from bgops.db.session import Row
from bgops.ddl.transaction import Transaction
from bgops.errors import DatabaseError
from bgops.store import leftovers

SILENT = {"bgops.silent": "on"}
_MARKER = "'bgops.silent'"
_CONDITION = f"current_setting({_MARKER}, true) IS DISTINCT FROM 'on'"
_WHEN = re.compile(r"(FOR EACH (?:ROW|STATEMENT)) (?:WHEN \((.*?)\) )?(?=EXECUTE FUNCTION )", re.DOTALL)


@dataclass(frozen=True)
class Silence:
    table: str
    trigger: str | None  # None for all of the user's
    is_on: bool
    tag: str = "silence"  # the first word of its leftovers' tag

    def describe(self, label: str) -> str:
        return f"triggers on {label} {'stop firing' if self.is_on else 'fire again'} for bgops's own writes"

    def apply(self, transaction: Transaction) -> None:
        operation, table = transaction.record.id, find_table(transaction, self.table)
        tag = f"{self.tag} {table.sql_name}:{self.trigger or ''};"
        if not self.is_on:
            leftovers.remove(transaction, operation, tag)
            return
        family = transaction.value("catalog.reach", table=table.oid, only=False)
        if other := transaction.value("ddl.silenced_by_another", tables=family, id=operation):
            raise DatabaseError(
                f"operation {other} has silenced triggers on {table.label}, and must end first", REFUSED
            )
        # With no search path, the server prints every name with its schema.
        with transaction.connection.rolled_back():
            transaction.run("SET LOCAL search_path = ''")
            found = transaction.rows(
                "ddl.triggers_to_silence", tables=family, name=self.trigger, marker=_MARKER
            )
        for row in found:
            silent = _WHEN.sub(
                lambda at: f"{at[1]} WHEN ({_CONDITION} AND ({at[2] or 'true'})) ", row["definition"], count=1
            )
            transaction.run(_replacing(row, silent))
            leftovers.add(
                transaction, operation, tag, f"{row['label']} {row['name']}", row["table"], _restoring(row)
            )


def _replacing(row: Row, definition: str) -> str:
    return f"DROP TRIGGER {identifier(row['name'])} ON {row['label']}; {definition}; {row['state']}"


def _restoring(row: Row) -> str:
    """A trigger that someone has replaced meanwhile stays as it is."""
    is_silenced = (
        f"SELECT FROM pg_trigger WHERE tgrelid = to_regclass({literal(row['label'])}) "
        f"AND tgname = {literal(row['name'])} "
        f"AND strpos(pg_get_triggerdef(oid), {literal(_MARKER)}) > 0"
    )
    restoring = literal(_replacing(row, row["definition"]))
    return f"DO {literal(f'BEGIN IF EXISTS ({is_silenced}) THEN EXECUTE {restoring}; END IF; END')}"
