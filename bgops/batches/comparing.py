"""Shows what a dry run's batch did to the walked table, where its statement cannot show its own rows."""

from bgops.batches.protocol import Selection
from bgops.db.quoting import identifier, literal
from bgops.db.session import Row
from bgops.db.values import as_texts
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import RowChange


class RowsBefore:
    def __init__(self, bench: Bench, selection: Selection) -> None:
        self._session, self._table, self._selection = bench.connection, bench.table, selection
        self._before = self._rows()

    def changes(self) -> list[RowChange]:
        after = self._rows() if self._selection.is_unique else self._followed()
        table, found = self._table, []
        for name, row in self._before.items():
            old = dict(zip(table.columns, row["cells"], strict=True))
            if name not in after:
                found.append(RowChange(table.label, row["key"], old, None))
                continue
            cells = zip(table.columns, after[name]["cells"], strict=True)
            if new := {column: value for column, value in cells if value != old[column]}:
                found.append(RowChange(table.label, row["key"], {column: old[column] for column in new}, new))
        return found

    def _rows(self) -> dict[object, Row]:
        table, is_unique = self._selection.qualifier, self._selection.is_unique
        key = as_texts(column.reference(table) for column in self._selection.key)
        select = (
            f"SELECT {key} AS key, {table}.tableoid::regclass::text AS part, {table}.ctid::text AS place, "
            f"{self._cells(table)} AS cells, has_table_privilege({table}.tableoid, 'SELECT') AS can_follow"
        )
        return {
            tuple(row["key"]) if is_unique else (row["part"], row["place"]): row
            for clause in self._selection.clauses
            for row in self._session.run(f"{select} {clause}").rows
            if is_unique or row["can_follow"]
        }

    def _cells(self, table: str) -> str:
        return as_texts(f"{table}.{identifier(name)}" for name in self._table.columns)

    def _followed(self) -> dict[object, Row]:
        """Without a unique key, a row is found again through the chain of its versions."""
        found: dict[object, Row] = {}
        for part in {row["part"] for row in self._before.values()}:
            places = [row["place"] for row in self._before.values() if row["part"] == part]
            rows = self._session.run(
                f"SELECT place, cells FROM (SELECT place, currtid2({literal(part)}, place::tid) AS latest "
                f"FROM unnest({literal(places)}::text[]) AS place OFFSET 0) AS old, "
                f"LATERAL (SELECT {self._cells('t')} AS cells FROM ONLY {part} t "
                "WHERE ctid = old.latest OFFSET 0) AS new"
            ).rows
            found |= {(part, row["place"]): row for row in rows}
        return found
