"""The step for statements that run as they were written."""

from dataclasses import dataclass, replace

from bgops.db.errors import REFUSED, ErrorKind, classify
from bgops.ddl.alone import run_alone
from bgops.ddl.step import SchemaStep
from bgops.ddl.transaction import Transaction
from bgops.errors import DatabaseError
from bgops.steps.stops import Failed
from bgops.store import leftovers

# A statement has turned out to commit, or to need a transaction of its own.
_NOT_IN_A_TRANSACTION = ("25001", "2D000")


@dataclass(kw_only=True)
class TransactionStep(SchemaStep):
    kind = "transaction"

    can_split: bool = False
    is_alone: bool = False  # whether its one statement must run outside any transaction
    reads_whole_tables: bool = False  # before it takes any lock that matters, as CREATE TABLE AS does
    ends_file: bool = False  # whether to remove all that the operation has added for itself

    @property
    def is_long(self) -> bool:
        return self.reads_whole_tables or super().is_long

    def work(self) -> None:
        if not self._runs_alone:
            return
        (item,), was_begun = self.items, self.record.progress.get("is_begun")
        self._note(is_begun=True)
        try:
            run_alone(
                self._worker,
                replace(self.record, settings={**self.record.settings, **item.settings}),
                item.sql,
            )
        except Failed as failed:
            # What it drops is gone if an earlier attempt got to its end.
            if not (was_begun and failed.error.sqlstate == "42704"):
                self._note(is_begun=classify(failed.error) is ErrorKind.TRANSIENT)
                raise

    @property
    def _runs_alone(self) -> bool:
        return self.is_alone or bool(self.record.progress.get("is_alone"))

    def run_items(self, transaction: Transaction) -> None:
        if not self._runs_alone:
            super().run_items(transaction)

    def finish(self, transaction: Transaction) -> None:
        if self.ends_file:
            leftovers.remove(transaction, self.record.id, None)

    def gives_up(self, error: DatabaseError) -> bool:
        return self.can_split and (
            classify(error) is ErrorKind.DEADLINE or error.sqlstate in _NOT_IN_A_TRANSACTION
        )

    def _handle(self, error: DatabaseError) -> None:
        if error.sqlstate not in _NOT_IN_A_TRANSACTION or len(self.items) > 1 or self._runs_alone:
            super()._handle(error)
        elif self.may_block:
            self._note(is_alone=True)
        else:
            way_out = "To run it regardless, repeat the command with --allow blocking"
            super()._handle(
                DatabaseError("it commits by itself, so no deadline can limit it", REFUSED, way_out)
            )
