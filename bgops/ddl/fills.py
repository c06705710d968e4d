"""An UPDATE that fills new columns, and the PL/pgSQL that does the same for one row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bgops.db.catalog import Table, indexes, unique_key
from bgops.db.quoting import identifier, literal
from bgops.db.routines import names_in
from bgops.db.session import Row
from bgops.db.template import Template
from bgops.ddl.transaction import Transaction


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


def _same(one: str, other: str) -> str:
    """Not every type has an equality."""
    return f"({one})::text IS NOT DISTINCT FROM ({other})::text"


def holds(row: str, column: Row, value: str) -> str:
    return _same(f"{row}.{identifier(column['name'])}", f"CAST({value} AS {column['type']})")


def trigger_body(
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
        own, is_unfilled = identifier(column), holds("NEW", columns[column], fill.before[column])
        is_stale = f"{_same(f'NEW.{own}', f'OLD.{own}')} AND (NOT {_same(new, old)} OR {is_unfilled})"
        # A new row has had its default already, which may differ each time that it is evaluated.
        is_default = (
            "false"
            if fill.values[column] == "DEFAULT"
            else holds("NEW", columns[column], columns[column]["expression"])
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
