"""Builds an index or validates a constraint, under a private name, while the application goes on writing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bgops.db.catalog import Table, find_table, indexes, unique_key
from bgops.db.errors import REFUSED, ErrorKind, classify, is_permanent
from bgops.db.quoting import identifier, literal
from bgops.db.session import Row, Session
from bgops.db.template import Template
from bgops.db.values import as_texts
from bgops.ddl import naming
from bgops.ddl.alone import run_alone
from bgops.ddl.step import SchemaStep
from bgops.ddl.transaction import private_name
from bgops.errors import DatabaseError
from bgops.steps.stops import Failed
from bgops.store import leftovers

_ATTEMPTS = 4
_MOST_REPAIRED, _REPAIRED_AT_ONCE = 5000, 100
_VIOLATIONS = ("23502", "23503", "23505", "23514")


@dataclass(frozen=True)
class Repair:
    """The last statement that wrote the table, which is safe to repeat for rows that came after it."""

    sql: Template
    qualifier: str


@dataclass(kw_only=True)
class OnlineStep(SchemaStep):
    repair: Repair | None = None

    # If it is a twin: by table and column, the spare that stands in for that.
    spares: Mapping[tuple[str, str], str] | None = field(init=False, default=None)
    _tag: str | None = field(init=False, default=None)

    @property
    def tag(self) -> str:
        return self._tag or super().tag

    def work_for(self, owner: "OnlineStep") -> None:
        """Does its long part within another step."""
        self.record, self._worker, self._attempt, self._tag = (
            owner.record,
            owner._worker,
            owner._attempt,
            owner.tag,
        )
        self.work()

    def in_place_of(self, table: Table, column: str) -> str:
        return (self.spares or {}).get((table.sql_name, column), column)

    def on_a_copy(self, session: Session, table: Table, statement: Callable[[str], str]) -> Row:
        """The server puts the spares into the definition, as they have the columns' names for a moment."""
        pairs = [
            (identifier(column), identifier(spare))
            for column in table.columns
            if (spare := self.in_place_of(table, column)) != column
        ]

        def with_spares(copy: str) -> str:
            before = [
                f"ALTER TABLE {copy} DROP {old} CASCADE; ALTER TABLE {copy} RENAME {new} TO {old}"
                for old, new in pairs
            ]
            after = [f"ALTER TABLE {copy} RENAME {old} TO {new}" for old, new in pairs]
            return "; ".join([*before, statement(copy), *after])

        return naming.on_a_copy(session, table, with_spares)

    def leaves(self, session: Session, table: Table) -> list[Table]:
        if table.kind != "p":
            return [table]
        return [find_table(session, row["name"]) for row in session.rows("ddl.leaves", table=table.oid)]

    def name_for(self, table: Table, definition: str) -> str:
        return private_name(self.record.id, table.sql_name, definition, self.text)

    def build_index(self, table: Table, definition: str, tablespace: str | None, *, is_unique: bool) -> None:
        """`definition` is what follows the table in CREATE INDEX."""
        name = self.name_for(table, definition)
        index = identifier(table.schema, name)

        def build() -> None:
            with self.reading() as session:
                found = session.row("ddl.index_state", name=index)
            if found and found["is_valid"]:
                return
            dropping = f"DROP INDEX IF EXISTS {index}"
            with self.short([table.sql_name] if found else []) as transaction:
                leftovers.add(transaction, self.record.id, self.tag, name, table.oid, dropping)
                transaction.start_clock()
                transaction.run(dropping)
            unique = "UNIQUE " if is_unique else ""
            settings = {**self.record.settings, **({"default_tablespace": tablespace} if tablespace else {})}
            run_alone(
                self._worker,
                replace(self.record, settings=settings),
                f"CREATE {unique}INDEX CONCURRENTLY {name} ON {table.sql_name} {definition}",
            )

        self._with_repairs(build, lambda session: _duplicates(session, table, index))

    def add_constraint(self, table: Table, clause: str, shown: str, others: Sequence[str] = ()) -> None:
        """`shown` is how a message names it, and `others` are the tables that it refers to."""
        name = self.name_for(table, clause)
        with self.reading() as session:
            is_there = session.row("ddl.constraint_state", table=table.oid, name=name)
        if not is_there:
            with self.short([table.sql_name, *others]) as transaction:
                removal = "ALTER TABLE ", f" DROP CONSTRAINT IF EXISTS {name}"
                leftovers.add(transaction, self.record.id, self.tag, name, table.oid, *removal)
                transaction.start_clock()
                transaction.run(f"ALTER TABLE {table.sql_name} ADD CONSTRAINT {name} {clause} NOT VALID")
        if not (is_there and is_there["is_valid"]):
            self.validate(table, name, shown)

    def prove_not_null(self, table: Table, column: str, *, only: bool = False) -> None:
        """With a valid check, SET NOT NULL reads no row."""
        with self.reading() as session:
            is_known = session.value("ddl.is_not_null", table=table.oid, column=column)
        if not is_known:
            # For a composite value, IS NOT NULL would ask more than NOT NULL does.
            check = f"CHECK ({identifier(column)} IS DISTINCT FROM NULL)"
            self.add_constraint(table, f"{check} NO INHERIT" if only else check, "NOT NULL")

    def validate(self, table: Table, name: str, shown: str) -> None:
        def validate() -> None:
            with self.scanning() as session:
                session.run(f"ALTER TABLE {table.sql_name} VALIDATE CONSTRAINT {identifier(name)}")

        self._with_repairs(validate, lambda session: _breaking(session, table, name, shown))

    def _with_repairs(self, attempt: Callable[[], None], offending: Callable[[Session], str]) -> None:
        """`offending` gives a query for the `place` and `cause` of the rows that are in the way."""
        for left in reversed(range(_ATTEMPTS)):
            try:
                attempt()
            except Failed as failed:
                if failed.error.sqlstate not in _VIOLATIONS:
                    raise
                with self.scanning() as session:
                    rows = session.run(
                        f"{offending(session)} LIMIT {_MOST_REPAIRED if self.repair else 1}"
                    ).rows
                if rows and not (left and self._repaired(rows)):
                    raise DatabaseError(rows[0]["cause"], REFUSED) from None
                if not left:
                    raise
            else:
                return

    def _repaired(self, rows: Sequence[Row]) -> bool:
        if self.repair is None:
            return False
        changed, table = 0, self.repair.qualifier
        for start in range(0, len(rows), _REPAIRED_AT_ONCE):
            some = rows[start : start + _REPAIRED_AT_ONCE]
            condition = (
                f"{table}.ctid = ANY ({literal([row['ctid'] for row in some])}::tid[]) "
                f"AND concat({table}.tableoid, {table}.ctid) = ANY ({literal([row['place'] for row in some])}::text[])"
            )
            try:
                with self.short([]) as transaction:
                    transaction.start_clock()
                    count = transaction.run(self.repair.sql.fill(condition)).count
                    transaction.rows("ddl.count_rows", rows=count, **self.record.where)
            except DatabaseError as error:
                if not is_permanent(error) and classify(error) is not ErrorKind.DEADLINE:
                    raise
                return False
            changed += count
        return bool(changed)


def _shown(names: Sequence[str], values: Sequence[str]) -> str:
    """SQL for text such as (id) = (7)."""
    opening = literal(f"({', '.join(names)}) = (")
    return f"{opening} || array_to_string({as_texts(values)}, ', ', 'NULL') || ')'"


def row_name(session: Session, table: Table) -> str:
    key = unique_key(indexes(session, table, only=True))
    names = key.names if key else ["ctid"]
    return _shown(names, [identifier(each) for each in names])


def _offender(cause: Sequence[str]) -> str:
    return f"ctid::text, concat(tableoid, ctid) AS place, {' || '.join(cause)} AS cause"


def _breaking(session: Session, table: Table, name: str, shown: str) -> str:
    condition, columns, only = session.one("ddl.violation", table=table.oid, name=name).values()
    row, values = row_name(session, table), _shown(columns, [identifier(each) for each in columns])
    cause = [
        "'the row '",
        row,
        literal(f" of {table.label} has "),
        values,
        literal(f", which breaks {shown}"),
    ]
    return f"SELECT {_offender(cause)} FROM {only} {table.sql_name} t WHERE {condition}"


def _duplicates(session: Session, table: Table, index: str) -> str:
    found = session.one("ddl.index_keys", name=index)
    keys = [f"({each})" for each in found["keys"]]
    has_no_null = "true" if found["nulls_are_equal"] else f"num_nulls({', '.join(keys)}) = 0"
    shown = _shown(found["keys"], keys)
    cause = [literal(f"several rows of {table.label} have "), shown, "', which must be unique'"]
    return (
        f"SELECT * FROM (SELECT {_offender(cause)}, "
        f"count(*) OVER (PARTITION BY {', '.join(keys)}) FROM ONLY {table.sql_name} "
        f"WHERE {has_no_null} AND ({found['predicate']})) AS found WHERE count > 1"
    )
