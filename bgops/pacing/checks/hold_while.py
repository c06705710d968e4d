"""`--hold-while`: hold while the user's query returns a true or non-zero first value, or fails."""

import re

from bgops.db.errors import ErrorKind, classify, without_values
from bgops.db.session import BOOKKEEPING
from bgops.errors import DatabaseError
from bgops.pacing.protocol import Check
from bgops.store.pace import SlotState
from bgops.waits import Hold, WaitKind

_STATEMENT = re.compile(r"(?is)(\s|--.*?\n|/\*.*?\*/)*(select|with|values|table|insert|update|delete)\b")


class HoldWhile(Check):
    def objection(self, state: SlotState) -> Hold | None:
        if not (query := self.pacing.hold_while):
            return None
        settings = {**self.context.record.settings, **BOOKKEEPING, "statement_timeout": "2s"}
        try:
            with self.connection.transaction(settings, read_only=True):
                row = self.connection.first_row(query if _STATEMENT.match(query) else f"SELECT {query}")
        except DatabaseError as error:
            if classify(error) is ErrorKind.TRANSIENT and self.connection.driver.closed:
                raise
            return Hold(WaitKind.HOLD_WHILE, f"it fails with an error ({without_values(error)})")
        return (
            Hold(WaitKind.HOLD_WHILE, "it returns true") if row is not None and (not row or row[0]) else None
        )
