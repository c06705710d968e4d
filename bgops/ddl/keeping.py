"""The trigger that keeps a new column filled while the old code goes on writing.

For `UPDATE orders SET cents = total * 100`, it works `cents` out again for each row that is inserted without one, or
whose `total` changes. It never fails the application's write: it records the row's key instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bgops.db.catalog import Table, find_table, indexes, unique_key
from bgops.db.errors import REFUSED, ErrorKind, classify
from bgops.db.quoting import identifier, literal, set_local
from bgops.db.routines import names_in
from bgops.db.session import Row, Session
from bgops.db.settings import FILLING_SPARES
from bgops.db.template import Template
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
)
# What the planner may charge for one row's lookup. A scan of a large table costs far more.
_MOST_COST = 500


@dataclass(frozen=True)
class Fill:
    """An UPDATE that sets only new columns. Its pieces are SQL."""

    alias: str
    values: Mapping[str, str]  # by column
    sources: str  # its FROM items, if it has any
    where: str
    words: Sequence[str]  # the names in all that it reads
    before: Mapping[str, str]  # by column, what an old row has in it until it is filled
    statement: Template
    is_lookup: bool = False  # whether it reads other tables

    def query(self, row: str, columns: Mapping[str, Row]) -> str:
        values = (
            columns[name]["expression"] if text == "DEFAULT" else text for name, text in self.values.items()
        )
        items = ", ".join(filter(None, [f"{row} AS {self.alias}", self.sources]))
        outputs = ", ".join(f"({text}) AS v{n}" for n, text in enumerate(values))
        return f"SELECT {outputs} FROM {items} WHERE {self.where}"


@dataclass(frozen=True)
class KeepFilled:
    """Replaces a table's trigger, which has stood for the fills `until_now`, with one for `fills`."""

    table: str
    fills: Sequence[Fill]
    until_now: Sequence[Fill] = ()
    spares_tag: str = ""  # of its leftovers, if its columns are spares, which it sets on every write

    def describe(self, label: str) -> str:
        if columns := sorted({name for fill in self.fills for name in fill.values}):
            return f"a trigger keeps {', '.join(columns)} of {label} filled"
        return f"the trigger that has kept {label} filled is dropped"

    def name(self, transaction: Transaction, table: Table) -> str:
        return private_name(transaction.record.id, "fill", table.sql_name, self.spares_tag)

    def apply(self, transaction: Transaction) -> None:
        table = find_table(transaction, self.table)
        name, columns = self.name(transaction, table), _columns(transaction, table)
        leftovers.remove(transaction, transaction.record.id, f"{self.spares_tag} {name}")
        self.catch_up(transaction, table)
        costly = {
            c for fill in self.fills if not _is_cheap(transaction, table, fill, columns) for c in fill.values
        }
        if fills := [fill for fill in self.fills if costly.isdisjoint(fill.values)]:
            body = _body(transaction, table, name, fills, columns, is_forced=bool(self.spares_tag))
            _create(transaction, table, name, body, self.spares_tag)

    def catch_up(self, transaction: Transaction, table: Table) -> None:
        """Fills the rows on which the trigger has failed. The table is locked by now, so no other can follow."""
        for row in transaction.rows(
            "ddl.take_unfilled", id=transaction.record.id, filler=self.name(transaction, table)
        ):
            self._fill_again(transaction, table, row["key"], _columns(transaction, table))

    def _fill_again(
        self, session: Session, table: Table, key: Mapping[str, str], columns: Mapping[str, Row]
    ) -> None:
        for fill in self.until_now:
            terms = [f"{fill.alias}.{identifier(name)} = {literal(value)}" for name, value in key.items()]
            terms += [_holds(fill.alias, columns[name], value) for name, value in fill.before.items()]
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


def _same(one: str, other: str) -> str:
    """Not every type has an equality."""
    return f"({one})::text IS NOT DISTINCT FROM ({other})::text"


def _holds(row: str, column: Row, value: str) -> str:
    return _same(f"{row}.{identifier(column['name'])}", f"CAST({value} AS {column['type']})")


def _is_cheap(session: Session, table: Table, fill: Fill, columns: Mapping[str, Row]) -> bool:
    if not fill.is_lookup:
        return True
    query = fill.query(f"(SELECT * FROM {table.sql_name} LIMIT 1)", columns)
    (plans,) = session.run(f"EXPLAIN (FORMAT JSON) {query}").rows[0].values()
    return bool(plans[0]["Plan"]["Total Cost"] < _MOST_COST)


def _body(
    session: Transaction,
    table: Table,
    name: str,
    fills: Sequence[Fill],
    columns: Mapping[str, Row],
    *,
    is_forced: bool,
) -> str:
    filled = {column: fill for fill in reversed(fills) for column in fill.values}
    due = {column: f"bgops_due{n}" for n, column in enumerate(filled)}
    key = unique_key(indexes(session, table, only=True), lambda column: column.name not in filled)
    noted = ", ".join(f"{literal(each)}, NEW.{identifier(each)}::text" for each in (key.names if key else ()))
    deciding = (
        (f"{each} := true;" for each in due.values()) if is_forced else _deciding(fills, filled, due, columns)
    )
    resetting = " ".join(_resetting(filled, due))
    return f"""#variable_conflict use_column
DECLARE bgops_found record; {" ".join(f"{each} boolean;" for each in due.values())}
BEGIN
    {" ".join(deciding)}
    {resetting}
    {" ".join(_filling(fills, due, columns))}
    {" ".join(_checking(due, columns))}
    RETURN NEW;
EXCEPTION WHEN OTHERS OR assert_failure THEN
    {resetting}
    BEGIN
        INSERT INTO bgops.unfilled VALUES ({session.record.id}, {literal(name)}, jsonb_build_object({noted}));
    EXCEPTION WHEN OTHERS THEN
        RAISE WARNING 'bgops operation {session.record.id} could not record a row that it could not fill';
    END;
    RETURN NEW;
END"""


def _read(fills: Sequence[Fill], columns: Mapping[str, Row]) -> list[str]:
    """The table's columns that the fills may read, directly or through a generated column."""
    words = {word for fill in fills for word in fill.words}
    words = words.union(
        *(
            names_in(row["expression"])
            for row in columns.values()
            if row["is_generated"] and row["name"] in words
        )
    )
    return [name for name in columns if name in words]


def _deciding(
    fills: Sequence[Fill], filled: Mapping[str, Fill], due: Mapping[str, str], columns: Mapping[str, Row]
) -> Iterator[str]:
    inputs = [identifier(name) for name in _read(fills, columns) if not columns[name]["is_generated"]]
    new, old = (f"ROW({', '.join(f'{row}.{name}' for name in inputs)})" for row in ("NEW", "OLD"))
    for column, fill in filled.items():
        own, is_unfilled = identifier(column), _holds("NEW", columns[column], fill.before[column])
        is_stale = f"{_same(f'NEW.{own}', f'OLD.{own}')} AND (NOT {_same(new, old)} OR {is_unfilled})"
        # A new row has had its default already, which may differ each time that it is evaluated.
        is_default = (
            "false"
            if fill.values[column] == "DEFAULT"
            else _holds("NEW", columns[column], columns[column]["expression"])
        )
        yield f"{due[column]} := CASE TG_OP WHEN 'INSERT' THEN {is_default} ELSE {is_stale} END;"


def _resetting(filled: Mapping[str, Fill], due: Mapping[str, str]) -> Iterator[str]:
    for column, fill in filled.items():
        yield f"IF {due[column]} THEN NEW.{identifier(column)} := {fill.before[column]}; END IF;"


def _checking(due: Mapping[str, str], columns: Mapping[str, Row]) -> Iterator[str]:
    """The server would reject the application's write for a value that breaks one of these."""
    for column, is_due in due.items():
        for condition in columns[column]["conditions"]:
            is_broken = f"(SELECT NOT ({condition}) FROM (SELECT NEW.*) AS bgops_row)"
            yield f"IF {is_due} AND {is_broken} THEN RAISE check_violation; END IF;"


def _filling(fills: Sequence[Fill], due: Mapping[str, str], columns: Mapping[str, Row]) -> Iterator[str]:
    for fill in fills:
        # A generated column has no value yet.
        outputs = (
            f"{columns[name]['expression'] if columns[name]['is_generated'] else identifier(name)} "
            f"AS {identifier(name)}"
            for name in _read([fill], columns)
        )
        row = f"(SELECT {', '.join(outputs)} FROM (SELECT NEW.*) AS bgops_row)"
        assigning = " ".join(
            f"IF {due[name]} THEN NEW.{identifier(name)} := bgops_found.v{n}; END IF;"
            for n, name in enumerate(fill.values)
        )
        is_due = " OR ".join(due[name] for name in fill.values)
        query = f"{fill.query(row, columns)} LIMIT 1"
        yield f"IF {is_due} THEN FOR bgops_found IN ({query}) LOOP {assigning} END LOOP; END IF;"


def _create(transaction: Transaction, table: Table, name: str, body: str, spares_tag: str) -> None:
    """Triggers fire in the order of their names. This one comes after the user's, and one for spares comes last."""
    family = transaction.value("catalog.reach", table=table.oid, only=False)
    trigger = identifier(
        f"{transaction.value('ddl.last_trigger', tables=family)}{'~~' if spares_tag else '~'}{name}"
    )
    function, operation = identifier(table.schema, name), transaction.record.id
    setting, value = next(iter(FILLING_SPARES.items())) if spares_tag else ("bgops.operation", operation)
    leftovers.add(
        transaction,
        operation,
        f"{spares_tag} {name}",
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
            f"WHEN (current_setting('{setting}', true) IS DISTINCT FROM '{value}') "
            f"EXECUTE FUNCTION {function}(); "
            f"ALTER TABLE {row['name']} ENABLE ALWAYS TRIGGER {trigger}"
        )
    transaction.run(f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC")
