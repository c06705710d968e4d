"""Checks that a reconciler's query fits its table, and that this role can refresh it. It writes nothing."""

from collections.abc import Mapping
from dataclasses import replace

from bgops.db.catalog import find_table, indexes, require_walkable
from bgops.db.errors import is_permanent, with_hint
from bgops.db.quoting import identifier, name_parts
from bgops.db.session import Session
from bgops.errors import DatabaseError, InvalidOption, InvalidStatement
from bgops.options import reject_unknown
from bgops.reconciler.columns import DerivedColumn, columns_of
from bgops.reconciler.comparison import Comparison
from bgops.reconciler.spec import ReconcilerSpec


def fit(session: Session, spec: ReconcilerSpec) -> Comparison:
    """Validates the reconciler and returns its comparison. The session must be inside a transaction."""
    table = find_table(session, spec.table)
    require_walkable(table)
    columns = columns_of(session, table)
    reject_unknown(spec.key, columns, f"column of {table.label}")
    key = {name: columns[name] for name in spec.key}
    if not any(
        index.unique and set(index.names) <= set(key) for index in indexes(session, table, only=False)
    ):
        raise InvalidOption(f"{table.label} needs a primary key or unique index on ({', '.join(key)})")
    keys_only = Comparison(table, list(key.values()), [], _pieces(spec.expected, key))
    try:
        with session.rolled_back():
            return _with_values(session, keys_only, columns)
    except DatabaseError as error:
        if not is_permanent(error):
            raise
        what = "cannot be run by this role" if error.sqlstate == "42501" else "does not fit it"
        raise InvalidStatement(f"the query of {table.label} {what}: {with_hint(error)}") from None


def _pieces(expected: str, key: Mapping[str, DerivedColumn]) -> list[str | tuple[DerivedColumn, str]]:
    # The parser is slow to load, and most runners have no reconciler.
    from bgops.statement import scopes

    def column(text: str) -> DerivedColumn:
        (name,) = name_parts(text, ":scope's column", (1,))
        reject_unknown([name], key, "key column in :scope")
        return key[name]

    return [p if isinstance(p, str) else (column(p.column), p.expression) for p in scopes.split(expected)]


def _with_values(session: Session, keys_only: Comparison, columns: Mapping[str, DerivedColumn]) -> Comparison:
    label, key, whole = keys_only.table.label, keys_only.key, keys_only.expected({})
    names = list(session.value("catalog.column_names", query=whole))
    if unexpected := [name for name in names if name not in columns or names.count(name) > 1]:
        raise InvalidStatement(
            f"the query gives {unexpected[0]!r}, which is not a column of {label} or comes twice; "
            "name each of its columns after one of the table's, with AS"
        )
    needed = [name for name, column in columns.items() if column.is_required or column in key]
    if missing := [name for name in needed if name not in names]:
        raise InvalidStatement(f"the query gives no {', '.join(missing)}, which a row of {label} needs")
    comparison = replace(keys_only, values=[columns[name] for name in names if columns[name] not in key])
    # The refresh uses explicit casts, which accept more types than an INSERT does, so check an INSERT too.
    session.run(f"EXPLAIN INSERT INTO {comparison.name} ({', '.join(map(identifier, names))}) ({whole})")
    session.run(f"EXPLAIN {comparison.compare({column.name: [] for column in key}, most=1)}")
    session.run(f"EXPLAIN {comparison.write('NULL::record[]')}")
    return comparison
