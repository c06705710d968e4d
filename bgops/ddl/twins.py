"""The steps that follow the fill of spare columns: twins of their indexes and constraints, and then the swap.

A twin is the step that its statement would be in a file, with the spares in place of the columns that it names. Each of
these steps looks the twins up afresh, and passes over those that are there already.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from bgops.db.catalog import find_table
from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier
from bgops.db.session import Row, Session
from bgops.ddl import exchange, spares
from bgops.ddl.index import PRIMARY, IndexStep
from bgops.ddl.online import OnlineStep, row_name
from bgops.ddl.silencing import SILENT
from bgops.ddl.spares import Conversion
from bgops.ddl.step import Item
from bgops.ddl.transaction import Transaction
from bgops.ddl.validate import ValidateStep
from bgops.errors import DatabaseError
from bgops.store import leftovers


@dataclass(kw_only=True)
class TwinsStep(OnlineStep):
    # A foreign key needs its unique index, and a failed step has removed all the twins.
    builds: ClassVar[tuple[type[OnlineStep], ...]] = (IndexStep, ValidateStep)

    conversions: Sequence[Conversion]
    additions: Sequence[
        str
    ] = ()  # the file's own statements for indexes and constraints that come with the swap

    _twins: dict[str, OnlineStep] = field(init=False, default_factory=dict)  # by statement

    @property
    def tag(self) -> str:
        return spares.TWINS_TAG

    def remove_leftovers(self, transaction: Transaction) -> None:
        """They stay for the swap."""

    def _dependents(self, session: Session) -> list[Row]:
        found = session.rows("columns.dependents", **spares.listed(self.conversions))
        return [
            row
            for row in found
            if set(row["goes_with"]).isdisjoint(self.conversions[row["place"] - 1].dropped)
        ]

    def _look_up(self, session: Session) -> dict[str, OnlineStep]:
        # The parser is slow to load.
        from bgops.ddl.online_forms import of_statement

        tablespaces = {row["statement"]: row["tablespace"] for row in self._dependents(session)}
        twins = {
            text: twin for text in [*tablespaces, *self.additions] if (twin := of_statement(text, self.line))
        }
        keys = {}
        for text, twin in twins.items():
            twin.tables = [find_table(session, name).sql_name for name in twin.tables]
            twin.spares = {(each.table, each.column): each.spare for each in self.conversions}
            if isinstance(twin, IndexStep):
                twin.tablespace = twin.tablespace or tablespaces.get(text)
                if twin.constraint == PRIMARY:
                    keys[twin.tables[0]] = twin.key
        for twin in twins.values():
            if isinstance(twin, ValidateStep) and twin.reference and not twin.reference.columns:
                twin.reference = replace(twin.reference, columns=keys.get(twin.tables[1], ()))
        return twins

    def work(self) -> None:
        with self.reading() as session:
            self._twins = self._look_up(session)
        for kind in self.builds:
            for twin in self._twins.values():
                if isinstance(twin, kind):
                    twin.work_for(self)


@dataclass(kw_only=True)
class IndexTwins(TwinsStep):
    kind = "index twins"
    builds = (IndexStep,)

    def rehearse(self, session: Session) -> None:
        for twin in self._look_up(session).values():
            twin.rehearse(session)

    def work(self) -> None:
        for each in self.conversions:
            self._require_filled(each)
        super().work()

    def _require_filled(self, conversion: Conversion) -> None:
        """The fill may have set bad rows aside, and the swap would lose their values."""
        with self.scanning() as session:
            table = find_table(session, conversion.table)
            found = session.run(
                f"SELECT {row_name(session, table)} AS name FROM {table.sql_name} "
                f"WHERE {identifier(conversion.spare)} IS NOT DISTINCT FROM NULL "
                f"AND num_nulls({conversion.value}) = 0 LIMIT 1"
            ).rows
        if found:
            raise DatabaseError(
                f"the row {found[0]['name']} of {table.label} has no new {conversion.column} yet, "
                "and gets it from any UPDATE",
                REFUSED,
            )


@dataclass(kw_only=True)
class ValidateTwins(TwinsStep):
    kind = "validate twins"

    def work(self) -> None:
        for each in spares.by_table(self.conversions):
            # The planner would otherwise know nothing of the column after the swap.
            with self.scanning() as session:
                session.run(f"ANALYZE {each.table}")
        super().work()


@dataclass(kw_only=True)
class SwapStep(TwinsStep):
    kind = "transaction swap"

    def remove_leftovers(self, transaction: Transaction) -> None:
        leftovers.remove(transaction, self.record.id, spares.SPARES_TAG)

    def locked_tables(self) -> list[str]:
        """Those that refer to others come first, as an INSERT into them takes its locks in that order."""
        keys = [each.tables for each in self._twins.values() if len(each.tables) > 1]
        referred = [tables[1] for tables in keys]
        found = dict.fromkeys([*(tables[0] for tables in keys), *referred, *super().locked_tables()])
        return sorted(found, key=lambda table: table in referred)

    def run_items(self, transaction: Transaction) -> None:
        tables = [row["name"] for row in transaction.rows("ddl.may_lock", names=self.locked_tables())]
        transaction.start_clock()
        if tables:
            # An application may as well lock them the other way round.
            in_order = tables[:: -1 if self.record.progress.get("tries", 0) % 2 else 1]
            transaction.run(f"LOCK {', '.join(in_order)}")
        transaction.switch_to(SILENT)
        spares.catch_up(transaction, self.conversions)
        leftovers.remove(transaction, self.record.id, spares.SILENCE_TAG)
        super().run_items(transaction)

    def run_item(self, transaction: Transaction, item: Item) -> None:
        if item.is_twin:
            self._make(transaction, item.sql)
        elif item.spare:
            turn = next(each.turn for each in self.conversions if each.spare == item.spare)
            together = [each for each in self.conversions if each.turn == turn]
            if together[0].spare == item.spare:
                self._exchange(transaction, together)
        else:
            super().run_item(transaction, item)

    def _exchange(self, transaction: Transaction, conversions: Sequence[Conversion]) -> None:
        leftovers.remove(transaction, self.record.id, spares.TRIGGER_TAG)
        lost = exchange.replace_columns(transaction, conversions)
        for statement, afterwards in lost.dependents.items():
            self._make(transaction, statement)
            if afterwards:
                transaction.run(afterwards)
        for statement in lost.identities:
            transaction.run(statement)

    def _make(self, transaction: Transaction, statement: str) -> None:
        """What has no twin reads no rows, or else has only just been made. The deadline covers that."""
        if twin := self._twins.pop(statement, None):
            twin.finish(transaction)
        else:
            transaction.run(statement)
