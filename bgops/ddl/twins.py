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


@dataclass(kw_only=True)
class TwinsStep(OnlineStep):
    builds: ClassVar[tuple[type[OnlineStep], ...]]

    conversions: Sequence[Conversion]
    additions: Sequence[
        str
    ] = ()  # the file's own statements for indexes and constraints that come with the swap

    _twins: dict[str, OnlineStep] = field(init=False, default_factory=dict)  # by statement

    @property
    def tag(self) -> str:
        return spares.TWINS

    @property
    def tag_at_end(self) -> str:
        return super().tag

    def _dependents(self, session: Session) -> list[Row]:
        return [
            row
            for each in self.conversions
            for row in session.rows(
                "columns.dependents", table=find_table(session, each.table).oid, column=each.column
            )
            if set(row["goes_with"]).isdisjoint(each.dropped)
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
        # A foreign key needs its unique index.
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
    builds = (ValidateStep,)

    def work(self) -> None:
        for each in spares.by_table(self.conversions):
            # The planner would otherwise know nothing of the column after the swap.
            with self.scanning() as session:
                session.run(f"ANALYZE {each.table}")
        super().work()


@dataclass(kw_only=True)
class SwapStep(TwinsStep):
    kind = "transaction swap"
    builds = (IndexStep, ValidateStep)

    _oids: dict[str, int] = field(init=False, default_factory=dict)

    @property
    def tag_at_end(self) -> str:
        return spares.TAG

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
        for each in spares.by_table(self.conversions):
            self._oids[each.table] = find_table(transaction, each.table).oid
            each.catch_up(transaction)
        super().run_items(transaction)

    def run_item(self, transaction: Transaction, item: Item) -> None:
        if item.is_twin:
            self._make(transaction, item.sql)
        elif item.spare:
            conversion = next(each for each in self.conversions if each.spare == item.spare)
            for each in spares.by_table(self.conversions):
                if conversion is each.conversions[0]:
                    each.stop_filling(transaction)
            exchange.exchange(transaction, conversion, lambda text: self._make(transaction, text))
        else:
            super().run_item(transaction, item)

    def _make(self, transaction: Transaction, statement: str) -> None:
        """What has no twin reads no rows, or else has only just been made. The deadline covers that."""
        if twin := self._twins.pop(statement, None):
            twin.finish(transaction)
        else:
            transaction.run(statement)

    def finish(self, transaction: Transaction) -> None:
        for each in self.conversions:
            for index in transaction.rows(
                "columns.indexes_with", table=self._oids[each.table], column=each.spare
            ):
                transaction.run(
                    f"ALTER TABLE {index['name']} RENAME {identifier(each.spare)} TO {identifier(each.column)}"
                )
