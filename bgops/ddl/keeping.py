"""The trigger that keeps a new column filled while the old code goes on writing.

For `UPDATE orders SET cents = total * 100`, it works `cents` out again for each row that is inserted without one, or
whose `total` changes. It never fails the application's write: it records the row's key instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bgops.db.catalog import Table, find_table
from bgops.db.errors import REFUSED, ErrorKind, classify
from bgops.db.quoting import identifier, literal, set_local
from bgops.db.session import Row, Session
from bgops.ddl.fills import Fill, holds, trigger_body
from bgops.ddl.transaction import Transaction, private_name
from bgops.errors import DatabaseError
from bgops.store import leftovers

_SETTINGS = (
    "search_path",
    "timezone",
    "datestyle",
    "intervalstyle",
    "extra_float_digits",
    "default_text_search_config",
    "bytea_output",
    "transform_null_equals",
    "lc_monetary",
)
# What the planner may charge for one row's lookup. A scan of a large table costs far more.
_MOST_COST = 500


@dataclass(frozen=True)
class TriggerKind:
    tag: str = "fill"  # with which that of its leftover begins
    name_prefix: str = "~"  # triggers fire in the order of their names
    off_under: str = "bgops.operation"  # the setting with which bgops's own batches pass it by
    off_value: str | None = None  # if not the operation's id
    is_forced: bool = False  # whether it sets its columns on every write


@dataclass(frozen=True)
class KeepFilled:
    """Replaces a table's trigger, which has stood for the fills `until_now`, with one for `fills`."""

    table: str
    fills: Sequence[Fill]
    until_now: Sequence[Fill] = ()
    kind: TriggerKind = TriggerKind()

    def describe(self, label: str) -> str:
        if columns := sorted({name for fill in self.fills for name in fill.values}):
            return f"a trigger keeps {', '.join(columns)} of {label} filled"
        return f"the trigger that has kept {label} filled is dropped"

    def name(self, operation: int) -> str:
        """Of its function."""
        return private_name(operation, self.kind.tag, self.table)

    def apply(self, transaction: Transaction) -> None:
        table = find_table(transaction, self.table)
        name, columns = self.name(transaction.record.id), _columns(transaction, table)
        leftovers.remove(transaction, transaction.record.id, f"{self.kind.tag} {name}")
        self.catch_up(transaction, table)
        costly = {
            c for fill in self.fills if not _is_cheap(transaction, table, fill, columns) for c in fill.values
        }
        if fills := [fill for fill in self.fills if costly.isdisjoint(fill.values)]:
            body = trigger_body(transaction, table, name, fills, columns, is_forced=self.kind.is_forced)
            _create(transaction, table, name, body, self.kind)

    def catch_up(self, transaction: Transaction, table: Table) -> None:
        """Fills the rows on which the trigger has failed. The table is locked by now, so no other can follow."""
        for row in transaction.rows(
            "ddl.take_unfilled", id=transaction.record.id, filler=self.name(transaction.record.id)
        ):
            self._fill_again(transaction, table, row["key"], _columns(transaction, table))

    def _fill_again(
        self, session: Session, table: Table, key: Mapping[str, str], columns: Mapping[str, Row]
    ) -> None:
        for fill in self.until_now:
            terms = [f"{fill.alias}.{identifier(name)} = {literal(value)}" for name, value in key.items()]
            terms += [holds(fill.alias, columns[name], value) for name, value in fill.before.items()]
            try:
                session.run(fill.statement.fill(" AND ".join(terms)))
            except DatabaseError as error:
                if classify(error) is not ErrorKind.BAD_ROW:
                    raise
                row = f"the row ({', '.join(key)}) = ({', '.join(key.values())})" if key else "a row"
                raise DatabaseError(
                    f"the application has written {row} of {table.label}, which cannot be filled: {error}",
                    REFUSED,
                ) from None


def _columns(session: Session, table: Table) -> dict[str, Row]:
    return {row["name"]: row for row in session.rows("ddl.columns", table=table.oid)}


def _is_cheap(session: Session, table: Table, fill: Fill, columns: Mapping[str, Row]) -> bool:
    if not fill.is_lookup:
        return True
    query = fill.query(f"(SELECT * FROM {table.sql_name} LIMIT 1)", columns)
    (plans,) = session.run(f"EXPLAIN (FORMAT JSON) {query}").rows[0].values()
    return bool(plans[0]["Plan"]["Total Cost"] < _MOST_COST)


def _create(transaction: Transaction, table: Table, name: str, body: str, kind: TriggerKind) -> None:
    """It fires after all of the user's."""
    family = transaction.value("catalog.reach", table=table.oid, only=False)
    trigger = identifier(f"{transaction.value('ddl.last_trigger', tables=family)}{kind.name_prefix}{name}")
    function, operation = identifier(table.schema, name), transaction.record.id
    leftovers.add(
        transaction,
        operation,
        f"{kind.tag} {name}",
        name,
        table.oid,
        f"DROP FUNCTION IF EXISTS {function}() CASCADE",
    )
    path = transaction.run("SHOW search_path").rows[0]["search_path"]
    transaction.run(
        f"{set_local({'search_path': ', '.join(filter(None, [path, 'pg_temp']))})}; "
        f"CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER "
        f"{' '.join(f'SET {each} FROM CURRENT' for each in _SETTINGS)} AS {literal(body)}; "
        f"{set_local({'search_path': path})}"
    )
    for row in transaction.rows("ddl.with_heirs", table=table.oid):
        transaction.run(
            f"CREATE TRIGGER {trigger} BEFORE INSERT OR UPDATE ON {row['name']} FOR EACH ROW "
            f"WHEN (current_setting('{kind.off_under}', true) IS DISTINCT FROM '{kind.off_value or operation}') "
            f"EXECUTE FUNCTION {function}(); "
            f"ALTER TABLE {row['name']} ENABLE ALWAYS TRIGGER {trigger}"
        )
    transaction.run(f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC")
