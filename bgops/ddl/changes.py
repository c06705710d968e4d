"""Reads a script as a list of changes: one for each statement, subcommand of an ALTER TABLE, or dropped index."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from bgops.db.quoting import identifier
from bgops.db.routines import names_in
from bgops.ddl.settings import FileSettings
from bgops.errors import InvalidStatement, Refused
from bgops.statement import shape, tree
from bgops.statement.source import Source, Span
from bgops.statement.tree import WRITES, Node

_COMMA = "ASCII_44"
# PostgreSQL carries out the subcommands of one ALTER TABLE in this order, and the others in between.
_FIRST = (
    "AT_DropColumn",
    "AT_DropConstraint",
    "AT_DropNotNull",
    "AT_DropIdentity",
    "AT_DropExpression",
    "drop default",
)
_ORDER = {
    **dict.fromkeys(_FIRST, 0),
    "AT_AlterColumnType": 1,
    "AT_AddColumn": 2,
    "AT_ColumnDefault": 3,
    "AT_SetNotNull": 4,
}
_CONSTRAINT_ORDER = {"CONSTR_NOTNULL": 4, "CONSTR_PRIMARY": 5, "CONSTR_UNIQUE": 5}


class Written(NamedTuple):
    """A statement as it stands in a script."""

    line: int
    place: str  # how a message names it
    text: str


@dataclass(frozen=True, eq=False)
class Change:
    id: str  # a hash of it and of all that comes before it
    written: Written
    text: str
    settings: Mapping[str, str] = field(default_factory=dict)
    is_bound: bool = False  # whether it makes sense only in one transaction with the change before it

    @cached_property
    def source(self) -> Source:
        return Source(self.text)

    @cached_property
    def has_placeholder(self) -> bool:
        return any(True for _ in self.source.placeholders())

    @cached_property
    def node(self) -> Node:
        if self.has_placeholder:
            return shape.read(self.text).root
        self.source.require_shallow()
        return tree.parse(self.text)[0]

    @property
    def command(self) -> Node | None:
        """Its subcommand, if it is an ALTER TABLE."""
        is_single = self.node.tag == "AlterTableStmt" and len(self.node.cmds) == 1
        return self.node.cmds[0] if is_single else None

    @property
    def action(self) -> str:
        """The parser's name for its subcommand, or else for the statement."""
        if self.command is None:
            return self.node.tag
        return (
            "drop default"
            if self.command.subtype == "AT_ColumnDefault" and not self.definition
            else self.command.subtype
        )

    @property
    def definition(self) -> Node | None:
        """The column, constraint or expression of its subcommand."""
        return next(iter(self.command.items("def")), None) if self.command else None

    @cached_property
    def clause_at(self) -> int:
        """The place after the table's name, in an ALTER TABLE or CREATE INDEX."""
        place = name_span(self.source, self.node.relation)[1]
        return place + (
            place < len(self.source.tokens) and self.source.tokens[place].kind in ("ASCII_42", "ASCII_41")
        )

    @property
    def prefix(self) -> str:
        return self.source.text(0, self.clause_at)

    @property
    def clause(self) -> str:
        return self.source.text(self.clause_at, len(self.source.tokens))

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(words_in(self.node))

    @property
    def mentions(self) -> list[Node]:
        """Of tables and the like. A function's body is not run."""
        return [] if self.node.tag == "CreateFunctionStmt" else tree.tables(self.node)

    @property
    def cascades(self) -> bool:
        return bool((self.command or self.node).behavior == "DROP_CASCADE")

    def part(self, number: object, text: str) -> "Change":
        """One of several that stand for this one."""
        return replace(self, id=f"{self.id}/{number}", text=text)

    def refusal(self, message: str) -> InvalidStatement:
        return InvalidStatement(f"{self.written.place}: {message}")


def words_in(node: Node) -> Iterator[str]:
    """Every name in it, and every word in its strings."""
    for value in node.values.values():
        if isinstance(value, str):
            yield value
            if not value.isidentifier():
                yield from names_in(value)
    for child in node.children():
        yield from words_in(child)


def name_span(source: Source, table: Node) -> Span:
    start = source.place(table)
    return start, start + 2 * len([each for each in (table.catalogname, table.schemaname) if each]) + 1


def element_end(source: Source, start: int) -> int:
    """The place after a column's definition, or after a subcommand."""
    places = list(source.level(start))
    return next((place for place in places if source.tokens[place].kind == _COMMA), places[-1] + 1)


def constraint_span(source: Source, constraint: Node) -> Span:
    """With words such as DEFERRABLE, which the parser takes for constraints of their own."""
    start, column = source.place(constraint), constraint.parent
    others = (
        [*column.items("constraints"), *column.items("collClause")]
        if column and column.tag == "ColumnDef"
        else []
    )
    later = [source.place(each) for each in others if not str(each.contype).startswith("CONSTR_ATTR")]
    return start, min([place for place in later if place > start], default=element_end(source, start))


def is_write(change: Change) -> bool:
    """Whether it is a statement that could run in batches."""
    node = change.node
    if node.tag == "SelectStmt":
        return change.has_placeholder or any(node.find(*WRITES))
    is_values = node.tag == "InsertStmt" and (not node.selectStmt or node.selectStmt.valuesLists)
    return node.tag in WRITES and not is_values


def read(statements: Sequence[Written]) -> list[Change]:
    """BEGIN, COMMIT and SET are no changes, but bear on those after them."""
    changes, digest = list[Change](), ""
    settings, is_in_group = FileSettings(), False
    for written in statements:
        try:
            whole = Change("", written, written.text)
            if whole.node.tag == "TransactionStmt":
                _require_plain(whole.node)
                settings.end_transaction()
                is_in_group = False
            elif settings.apply(whole.node):
                digest = _hash(digest, repr(settings.current))
            else:
                _require_runnable(whole)
                for change in _subcommands(whole):
                    is_whole = tree.abridged(change.text) == change.text
                    digest = _hash(digest, change.node.canonical() if is_whole else change.text)
                    changes.append(
                        replace(change, id=digest, settings=settings.current, is_bound=is_in_group)
                    )
                    is_in_group |= change.node.tag == "LockStmt" or settings.binds_statements
        except Refused as error:
            raise InvalidStatement(
                f"{written.place}: {error}" if len(statements) > 1 else str(error)
            ) from None
    return _with_temporary_tables(changes)


def _hash(before: str, text: str) -> str:
    return hashlib.sha256(f"{before} {text}".encode()).hexdigest()[:24]


def _require_plain(node: Node) -> None:
    if node.kind not in ("TRANS_STMT_BEGIN", "TRANS_STMT_START", "TRANS_STMT_COMMIT"):
        raise InvalidStatement(
            "ROLLBACK, savepoints and prepared transactions cannot work, as each step commits; remove it, and use "
            "--dry-run to try a file out"
        )


def _require_runnable(change: Change) -> None:
    node = change.node
    if node.tag == "ExplainStmt":
        raise InvalidStatement(
            "EXPLAIN cannot be queued; leave that word out, and use bgops plan or --dry-run"
        )
    if node.tag == "CopyStmt" and not node.filename:
        raise InvalidStatement(
            "COPY from or to the client cannot be queued; load the rows first, or write an INSERT"
        )


def _subcommands(whole: Change) -> list[Change]:
    node, source = whole.node, whole.source
    if node.removeType == "OBJECT_INDEX" and len(node.objects) > 1 and not node.concurrent:
        condition = "IF EXISTS " if node.missing_ok else ""
        cascade = " CASCADE" if node.behavior == "DROP_CASCADE" else ""
        names = [identifier(*each.words("items")) for each in node.objects]
        return [replace(whole, text=f"DROP INDEX {condition}{name}{cascade}") for name in names]
    if node.tag != "AlterTableStmt" or node.objtype != "OBJECT_TABLE" or len(node.cmds) == 1:
        return [whole]
    commas = [place for place in source.level(whole.clause_at) if source.tokens[place].kind == _COMMA]
    spans = zip(
        [whole.clause_at, *(place + 1 for place in commas)], [*commas, len(source.tokens)], strict=True
    )
    return sorted((replace(whole, text=f"{whole.prefix} {source.text(*span)}") for span in spans), key=_order)


def _order(change: Change) -> int:
    if change.action == "AT_AddConstraint" and change.definition:
        return _CONSTRAINT_ORDER.get(change.definition.contype, 6)
    return _ORDER.get(change.action, 7)


def _with_temporary_tables(changes: list[Change]) -> list[Change]:
    """A temporary object lasts for only one step, so all that uses it must be in that step."""
    for start, change in enumerate(changes):
        made = {
            each.relname
            for each in change.mentions
            if each.relpersistence == "t" or each.schemaname == "pg_temp"
        }
        if change.node.words("funcname")[:1] == ["pg_temp"] or change.node.tag in (
            "PrepareStmt",
            "DeclareCursorStmt",
        ):
            made.add(change.node.name or change.node.portalname or change.node.words("funcname")[-1])
        users = [
            place for place in range(start + 1, len(changes) if made else 0) if made & changes[place].words
        ]
        for place in range(start + 1, max(users, default=start) + 1):
            changes[place] = replace(changes[place], is_bound=True)
    return changes


def default_of(change: Change) -> str | None:
    """Of the column that it adds."""
    for each in change.definition.items("constraints") if change.definition else ():
        if each.contype == "CONSTR_DEFAULT":
            start, stop = constraint_span(change.source, each)
            return change.source.text(start + (3 if each.conname else 1), stop)
    return None
