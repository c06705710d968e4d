"""Follows a file's tables from line to line, without taking any lock that blocks a writer.

A table that the file alters or creates gets an empty temporary copy. Altering the copy shows whether the table would be
scanned, and later statements are checked against it. The caller rolls everything back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bgops.db.catalog import Table, count_up_to
from bgops.db.errors import is_permanent, with_hint
from bgops.db.quoting import identifier
from bgops.db.routines import Text, names_in, triggers
from bgops.db.session import Session
from bgops.ddl import effects
from bgops.ddl.changes import Change, constraint_span, default_of, is_write, name_span
from bgops.ddl.effects import Named
from bgops.ddl.transaction import switching
from bgops.errors import DatabaseError
from bgops.statement.source import Edit
from bgops.statement.tree import Node

_DUPLICATE_COLUMN = "42701"
_UNDEFINED = ("42703", "42P01")
# These change nothing that a check against the copies could notice.
_UNNOTICED = (
    "IndexStmt",
    "CommentStmt",
    "GrantStmt",
    "CreateTrigStmt",
    "CreatePolicyStmt",
    "AlterEnumStmt",
    "AlterSeqStmt",
    "ConstraintsSetStmt",
    "TruncateStmt",
    "VacuumStmt",
    "LockStmt",
    "InsertStmt",
)


@dataclass(eq=False)
class Known:
    """A table, as the file has left it so far."""

    schema: str
    name: str
    label: str
    oid: int = 0  # of one that is there before the file starts
    kind: str = "r"
    rows: int = 0
    is_large: bool = False
    is_new: bool = False  # whether the file makes it
    real_name: str | None = None  # by which it is found before the file starts
    copy: str | None = None
    is_unknown: bool = False  # whether its columns cannot be told
    is_altered: bool = False
    # Each column that the file adds, with what old rows get in it.
    added: dict[str, str] = field(default_factory=dict)
    view_words: frozenset[str] = frozenset()  # the names in its query, if the file makes it as a view

    @property
    def sql_name(self) -> str:
        return identifier(self.schema, self.name)

    def as_table(self) -> Table:
        return Table(self.oid, self.schema, self.name, self.label, self.kind, temporary=False, columns=())


@dataclass(frozen=True)
class Dropped:
    """Something that is there before the file starts, and that the file drops."""

    named: Named
    type: str  # a constraint's letter in the catalog
    tables: Sequence[Known]
    columns: Sequence[str]  # of a constraint or an index
    needs: frozenset[str]  # the names in its definition
    acts_on_writes: bool
    index: int | None  # that goes with it

    def __str__(self) -> str:
        return f"the {self.named.kind} {self.named.name}"


class Survey:
    def __init__(self, session: Session, usual: Mapping[str, str], most_rows: int, *, is_blind: bool) -> None:
        """A table with up to `most_rows` is small. With `is_blind`, something may change the schema before the file."""
        self.session, self._usual, self._most_rows, self.is_blind = session, usual, most_rows, is_blind
        self._tables: dict[tuple[str, str], Known | None] = {}
        self._by_oid: dict[int, Known] = {}
        self._settings: Mapping[str, str] = {}
        self._path: Sequence[str] = session.value("ddl.search_path")
        self._copies = 0
        self._has_cascaded = False
        self._changed: set[str] = set()  # the names of all that the file has made, altered or dropped so far

    def means_the_same(self, change: Change) -> bool:
        """Whether nothing above it in the file bears on what it names."""
        return not self.is_blind and self._changed.isdisjoint(change.words)

    def may_have_dropped(self, names: Sequence[str]) -> bool:
        return self.is_blind or self._has_cascaded or not self._changed.isdisjoint(names)

    def would_scan(self, table: Known, subcommand: str) -> bool:
        copy = self._copy_of(table)
        with self.session.rolled_back():
            before = copy and self.session.value("ddl.scans", name=copy)
            is_valid = copy and not self._try(f"ALTER TABLE {copy} {subcommand}")
            return bool(is_valid and self.session.value("ddl.scans", name=copy) > before)

    def find(self, parts: Sequence[str]) -> Known | None:
        for schema in parts[-2:-1] or self._path:
            place = schema, parts[-1]
            if place not in self._tables:
                self._tables[place] = self._look_up(identifier(*place))
            if found := self._tables[place]:
                return found
        return None

    def of(self, mention: Node) -> Known | None:
        return self.find(effects.parts_of(mention))

    def by_oid(self, oid: int) -> Known | None:
        if oid and oid not in self._by_oid:
            self._look_up(self.session.value("catalog.topmost", tables=[oid]))
        return self._by_oid.get(oid)

    def _look_up(self, name: str) -> Known | None:
        if (row := self.session.row("catalog.table", name=name)) is None:
            return None
        if row["oid"] not in self._by_oid:
            known = Known(row["schema"], row["name"], row["label"], row["oid"], row["kind"], real_name=name)
            family = self.session.value("catalog.reach", table=known.oid, only=False)
            known.rows = self.session.value("catalog.family_extent", tables=family)
            # The statistics of a table may be missing or old.
            counted = (
                count_up_to(self.session, name, self._most_rows + 1, 1.0) if known.kind in "rpm" else None
            )
            known.is_large = (known.rows if counted is None else counted) > self._most_rows
            self._by_oid[known.oid] = known
        return self._by_oid[row["oid"]]

    def enter(self, change: Change) -> None:
        if text := switching(self._usual, self._settings, change.settings):
            if error := self._try(text):
                raise change.refusal(f"the server rejects a SET before it: {with_hint(error)}")
            self._settings, self._path = change.settings, self.session.value("ddl.search_path")

    def follow(self, change: Change, *, is_done: bool) -> bool:
        """Notes what the change does. Returns whether it would scan or rewrite the table that it alters."""
        node = change.node
        table = self.of(node.relation) if node.relation else None
        if not is_done and not effects.written(change):
            self._has_cascaded |= change.cascades
            self._changed |= effects.changed_names(change) | {each.relname for each in change.mentions}
            self._changed |= {name for each in effects.dropped(change) for name in each.table[-1:]}
        if new := effects.new_relation(change):
            self._create(change, new, is_done=is_done)
        elif table and change.command:
            return self._alter(change, table, is_done=is_done)
        elif is_done:
            pass
        elif node.tag in effects.LOCK_FREE:
            self.is_blind |= bool(
                node.schemaElts or self._try(change.text) or node.tag == "CreateExtensionStmt"
            )
            self._path = self.session.value("ddl.search_path")
        elif table and node.tag == "RenameStmt":
            self._rename(change, table)
        elif node.tag == "DropStmt":
            for each in effects.dropped(change):
                self._drop(each)
        elif is_write(change):
            self._check(change)
            self._grow(
                change, [each for each in effects.written(change) if each.parent and each.parent.selectStmt]
            )
        else:
            self.is_blind |= node.tag not in _UNNOTICED
        return False

    def describe(self, named: Named) -> Dropped | None:
        table = self.find(named.table) if named.table else None
        full_name = identifier(*filter(None, (named.schema, named.name)))
        row = self.session.row(
            "ddl.dropped",
            kind=named.kind,
            name=named.name,
            schema=named.schema,
            full_name=full_name,
            table=table.oid if table else 0,
        )
        if row is None:
            return None
        tables, needs = list(filter(None, map(self.by_oid, row["tables"]))), names_in(row["definition"] or "")
        return Dropped(
            named, row["type"], tables, row["columns"], frozenset(needs), row["acts"], row["index"]
        )

    def also_reads(self, change: Change) -> set[str]:
        """The names in the functions and views that it uses."""
        node, targets = change.node, effects.written(change)
        used = [f"{identifier(call.words('funcname')[-1])}()" for call in node.find("FuncCall")]
        views = [table for each in change.mentions if each not in targets and (table := self.of(each))]
        views = [each for each in views if each.kind == "v"]
        used += [identifier(name) for each in views for name in (each.name, *each.view_words)]
        return Text.of(self.session, " ".join(used)).names

    def also_writes(self, change: Change) -> set[str]:
        """The names of the tables that it may write through partitions, foreign keys, triggers and functions."""
        if effects.is_opaque(change):
            text = Text.of(self.session, change.text, with_triggers=True)
            return text.written if change.node.tag == "SelectStmt" and not text.is_dynamic else text.names
        written = [table.oid for each in effects.written(change) if (table := self.of(each))]
        if not written:
            return set()
        deletes = change.node.tag == "TruncateStmt" or any(change.node.find("DeleteStmt", "MergeStmt"))
        reached = self.session.rows("ddl.written_with", tables=written, deletes=deletes)
        fired = triggers(self.session, [row["oid"] for row in reached])
        return {row["name"] for row in reached} | Text.of_triggers(self.session, fired).written

    def has_column(self, table: Known, column: str) -> bool:
        found = self.session.row("catalog.table", name=table.copy or table.real_name)
        return bool(found and column in found["columns"])

    def _try(self, text: str) -> DatabaseError | None:
        try:
            with self.session.atomic():
                self.session.run(text)
        except DatabaseError as error:
            if not is_permanent(error):
                raise
            return error
        return None

    def _new_copy(self) -> str:
        self._copies += 1
        return f"pg_temp.bgops_copy{self._copies}"

    def _copy_of(self, table: Known) -> str | None:
        if table.copy is None and not table.is_unknown:
            name = self._new_copy()
            table.is_unknown = table.kind not in "rp" or bool(
                self._try(f"CREATE TABLE {name} (LIKE {table.real_name} INCLUDING ALL EXCLUDING IDENTITY)")
            )
            table.copy = None if table.is_unknown else name
            # What is done to one table of a family is done to others too.
            self.is_blind |= self.session.value("ddl.is_in_a_family", table=table.oid)
        table.is_altered = True
        return table.copy

    def _on_copy(self, change: Change, mention: Node, copy: str) -> str:
        """A temporary table can refer to no other kind."""
        keys = [each for each in change.node.find("Constraint") if each.contype == "CONSTR_FOREIGN"]
        edits: list[Edit] = [
            (
                constraint_span(change.source, each),
                f"CHECK (true){' NOT VALID' if each.skip_validation else ''}",
            )
            for each in keys
        ]
        return change.source.edited([(name_span(change.source, mention), copy), *edits])

    def _create(self, change: Change, mention: Node, *, is_done: bool) -> None:
        schema = mention.schemaname or next(iter(self._path), "")
        if existing := self.find((schema, mention.relname)):
            existing.is_new |= is_done and not change.node.if_not_exists
            existing.is_unknown |= not is_done and bool(change.node.view)
            return
        table = self._tables[schema, mention.relname] = Known(
            schema, mention.relname, mention.relname, is_new=True, is_altered=True
        )
        table.view_words = change.words if change.node.view else frozenset()
        table.kind, copy = "v" if change.node.view else "r", self._new_copy()
        is_plain = change.node.tag == "CreateStmt" and not change.node.inhRelations
        table.is_unknown = not is_plain or bool(self._try(self._on_copy(change, mention, copy)))
        table.copy = None if table.is_unknown else copy
        if change.node.tag != "CreateStmt":
            self._grow(change, [mention])

    def _grow(self, change: Change, targets: Sequence[Node]) -> None:
        sources = [table for each in change.mentions if (table := self.of(each)) and table.is_large]
        for table in filter(None, map(self.of, targets if sources else ())):
            table.is_large, table.rows = True, max(table.rows, *(each.rows for each in sources))

    def _alter(self, change: Change, table: Known, *, is_done: bool) -> bool:
        column = change.definition if change.action == "AT_AddColumn" else None
        if column and (is_done or not self.has_column(table, column.colname)):
            type_name = identifier(*column.typeName.words("names"))
            of_domain = (
                None
                if column.typeName.arrayBounds
                else self.session.value("ddl.type_default", name=type_name)
            )
            table.added[column.colname] = default_of(change) or of_domain or "NULL"
        # Where it cannot be told, a change of type is taken to rewrite the table.
        changes_type = change.action == "AT_AlterColumnType"
        if is_done or (copy := self._copy_of(table)) is None:
            return changes_type and not is_done
        for each in effects.dropped(change):
            self._drop(each)
        before = self.session.value("ddl.scans", name=copy)
        error = self._try(self._on_copy(change, change.node.relation, copy))
        if error and change.action in (
            "AT_AddColumn",
            "AT_DropColumn",
            "AT_AlterColumnType",
            "AT_SetNotNull",
        ):
            self._judge(change, error, [table])
            table.is_unknown = True
        return changes_type if error else bool(self.session.value("ddl.scans", name=copy) > before)

    def _rename(self, change: Change, table: Known) -> None:
        node = change.node
        if not node.subname:
            self._tables[table.schema, table.name], self._tables[table.schema, node.newname] = None, table
            table.name = table.label = node.newname
            table.is_altered = True
        elif node.renameType == "OBJECT_COLUMN":
            copy = self._copy_of(table)
            table.is_unknown |= not copy or bool(self._try(self._on_copy(change, node.relation, copy)))
            if node.subname in table.added:
                table.added[node.newname] = table.added.pop(node.subname)

    def _drop(self, dropped: Named) -> None:
        if dropped.kind in ("table", "view") and (table := self.find(dropped.relation)):
            self._tables[table.schema, table.name] = None
        elif dropped.kind in ("index", "constraint") and (found := self.describe(dropped)) and found.index:
            copy = self._copy_of(found.tables[0])
            if twin := self.session.row("ddl.twin_on_copy", copy=copy, index=found.index):
                self._try(
                    f"ALTER TABLE {copy} DROP CONSTRAINT {twin['constraint']}"
                    if twin["constraint"]
                    else f"DROP INDEX {twin['index']}"
                )
        self.is_blind |= dropped.kind in ("schema", "type", "extension", "domain")

    def _check(self, change: Change) -> None:
        if change.has_placeholder:
            return
        edits, tables = list[Edit](), [self.of(each) for each in change.mentions]
        for mention, table in zip(change.mentions, tables, strict=True):
            if table and table.is_altered and (name := table.copy or table.real_name):
                alias = "" if mention.alias else f" AS {identifier(mention.relname)}"
                edits.append((name_span(change.source, mention), f"{name}{alias}"))
        is_qualified = any(len(each.fields) > 2 for each in change.node.find("ColumnRef"))
        if not is_qualified and (error := self._try(f"EXPLAIN {change.source.edited(edits)}")):
            self._judge(change, error, list(filter(None, tables)))

    def _judge(self, change: Change, error: DatabaseError, tables: Sequence[Known]) -> None:
        """A copy lacks much, but it has the right columns."""
        is_in_the_way = change.action == "AT_AlterColumnType" or error.sqlstate == _DUPLICATE_COLUMN
        is_certain = error.sqlstate in _UNDEFINED or (is_in_the_way and not self._has_cascaded)
        if is_certain and not self.is_blind and not any(each.is_unknown for each in tables):
            message = with_hint(error)
            for table in tables:
                message = message.replace(f'"{str(table.copy).removeprefix("pg_temp.")}"', f'"{table.name}"')
            raise change.refusal(f"the server rejects the statement: {message}")
