"""Finds where a statement's range goes. Every form is turned into the one with `:batch`."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from bgops.db.template import CONDITION, Template
from bgops.errors import InvalidStatement
from bgops.statement import spans, tree
from bgops.statement.source import LARGEST, Clauses, Source, Span, with_prefix
from bgops.statement.tree import QUERIES, WRITES, Node

# Stands for the range while parsing. It is as long as `:batch`, so that errors keep their positions.
MARKER = "($001)"

# These stand for the first and last key of the range.
LOW, HIGH = "($002)", "($003)"


@dataclass(frozen=True)
class Shape:
    source: Source
    root: Node
    marker: Node | None  # None for a pasted INSERT or MERGE, until a table has been chosen to drive it
    scope: Node  # the query whose WHERE has the range
    has_placeholder: bool = False  # whether the user wrote :batch

    @property
    def filter(self) -> list[Node]:
        return [term for term in tree.conjuncts(self.scope.whereClause) if term is not self.marker]

    @property
    def writes(self) -> list[Node]:
        return list(self.root.find(*WRITES))

    @cached_property
    def terms(self) -> dict[Node, Span]:
        """The terms of the filter, and where each stands in the text."""
        if not self.filter or self.marker is None:
            return {}
        where = spans.of_where(self.source, self.source.place(self.marker))
        found = spans.of_terms(self.source, self.scope.whereClause, where)
        return {term: span for term, span in found.items() if term is not self.marker}

    def fingerprint(self, walked: Node) -> str:
        root, text = self.root, self.source.data.decode()
        if tree.abridged(text) != text:
            (root,) = tree.parse(text, in_full=True)
            walked = next(each for each in root.find("RangeVar") if each.location == walked.location)
        return hashlib.sha256(root.canonical(unqualified=walked).encode()).hexdigest()

    def runnable(self) -> tuple[str, bool]:
        """Returns a batch's SQL, and whether that SQL returns its row count as a value.

        The SQL never returns the user's rows. Sending rows to a frozen runner would keep its transaction open
        past every timeout.
        """
        text = self.source.trimmed()
        counted = next((write for write in (self.scope, *self.writes) if write.tag in WRITES), self.root)
        if counted.tag != "SelectStmt" and self.root.tag in WRITES and counted is not self.scope:
            counted = self.root
        if counted is self.root and counted.tag in WRITES and not counted.returningClause:
            return text, False
        prefix, main = with_prefix(self.source, self.root)
        prefix, text = f"{prefix}, " if prefix else "WITH ", self.source.text(main, self.source.end(0))
        counts = []
        if counted is not self.root and counted.parent:
            if not counted.returningClause:
                raise InvalidStatement(
                    f"nothing reads the {tree.verb(counted)} inside WITH; give it by itself"
                )
            place = self.source.place(counted.parent)
            counts.append(self.source.text(place, place + 1))
        if self.root.tag == "SelectStmt" or self.root.returningClause:
            counts.append("bgops_rows")
        values = ", ".join(f"(SELECT count(*) FROM {name}) AS n{n}" for n, name in enumerate(counts))
        return f"{prefix}bgops_rows AS MATERIALIZED ({text}) SELECT {values}", True


def unmarked(text: str) -> str:
    """The statement as it would run on all the rows."""
    return template(text).fill()


def template(text: str) -> Template:
    """Makes a hole of each marker. Scanning is slow, so it is left out where no string can hold a marker's text."""
    if text.count("($00") == 1 and MARKER in text:
        head, _, tail = text.partition(MARKER)
        return Template([head, CONDITION, tail])
    source, start = Source(text), 0
    pieces: list[str | int] = []
    for place, token in enumerate(source.tokens):
        if token.kind == "PARAM":
            number = int(source.data[token.start + 1 : token.end])
            pieces += [source.data[start : source.tokens[place - 1].start].decode(), number]
            start = source.tokens[place + 1].end
    return Template([*pieces, source.data[start:].decode()])


def of(text: str, *, has_placeholder: bool = False) -> Shape:
    """The shape of text that has a marker already, or is an INSERT or MERGE that has none."""
    source = Source(text)
    if (trimmed := source.trimmed()) != text:
        source = Source(trimmed)
    root = _only_statement(trimmed)
    marker = next((each for each in root.find("ParamRef") if each.number == 1), None)
    if marker is None:
        return Shape(source, root, None, root)
    scope = next(node for node in marker.ancestors() if node.tag in QUERIES)
    if marker not in tree.conjuncts(scope.whereClause):
        raise InvalidStatement(
            ":batch must be ANDed with the whole filter, or other rows would match in every batch; "
            "write WHERE :batch AND (the rest)"
        )
    shape = Shape(source, root, marker, scope, has_placeholder)
    if not shape.writes and not any(root.find("FuncCall")):
        raise InvalidStatement("the statement changes nothing; give an UPDATE, DELETE, INSERT or MERGE")
    return shape


def read(text: str) -> Shape:
    source = checked(text)
    placeholders = list(source.placeholders())
    if len(placeholders) > 1:
        raise InvalidStatement(
            ":batch may appear only once; to use a batch's rows twice, select them in a WITH query and read it"
        )
    if placeholders:
        at = source.tokens[placeholders[0]].start
        text = (source.data[:at] + MARKER.encode() + source.data[at + len(MARKER) :]).decode()
    root = _only_statement(text)
    if root.tag == "TransactionStmt":
        raise InvalidStatement("each batch is a transaction of its own, so leave out BEGIN and COMMIT")
    if root.tag == "VariableSetStmt":
        raise InvalidStatement("SET would not outlast a batch; give the setting with --set instead")
    if root.tag not in QUERIES or root.intoClause:
        raise _not_a_write()
    if not placeholders:
        text = _with_marker(source, root)
    return of(text, has_placeholder=bool(placeholders))


def scanned(text: str) -> Source:
    try:
        size = len(text.encode())
    except UnicodeError:
        raise InvalidStatement(
            "the statement is not valid text; set the terminal to UTF-8, or use -f"
        ) from None
    if size > LARGEST:
        raise InvalidStatement("the statement is over 1 MB; load its long list into a table and join to that")
    if "\0" in text:
        raise InvalidStatement("the statement has a NUL character; remove it, or save the file as UTF-8")
    return Source(text)


def checked(text: str) -> Source:
    source = scanned(text)
    source.require_shallow()
    if any(token.kind == "PARAM" for token in source.tokens):
        raise InvalidStatement("the statement has a parameter such as $1; write its value in its place")
    return source


def _only_statement(text: str) -> Node:
    statements = tree.parse(text)
    if not statements:
        raise InvalidStatement("the statement is empty; give an UPDATE, DELETE, INSERT ... SELECT or MERGE")
    if len(statements) > 1:
        raise InvalidStatement(f"that is {len(statements)} statements, and only one can be given here")
    return statements[0]


def _not_a_write() -> InvalidStatement:
    return InvalidStatement(
        "the statement is not an UPDATE, DELETE, INSERT or MERGE; run DDL by itself, and for a SELECT that writes "
        "through a function, write :batch where the range goes and name the walked table with --table"
    )


def _with_marker(source: Source, root: Node) -> str:
    queries = [*(cte.ctequery for cte in tree.ctes(root)), root]
    write = next((query for query in queries if query.tag in ("UpdateStmt", "DeleteStmt")), None)
    if root.tag in ("InsertStmt", "MergeStmt") and write is None:
        return source.trimmed()
    if write is None:
        raise _not_a_write()
    if write.whereClause and write.whereClause.tag == "CurrentOfExpr":
        raise InvalidStatement("WHERE CURRENT OF means one row of an open cursor; give a filter instead")
    clauses = Clauses.of(source, write)
    # The range goes first. The server evaluates equally cheap conditions in order, so a row outside the range
    # cannot cause an error in the filter.
    condition = MARKER
    if write.whereClause:
        condition += f" AND ({source.text(clauses.where + 1, clauses.returning)})"
    rest = source.text(clauses.returning, len(source.tokens))
    return f"{source.text(0, clauses.where)} WHERE {condition} {rest}"


def candidates(shape: Shape, *, named: bool) -> list[Node]:
    """The tables that the range could be on."""
    own = shape.scope.items("relation")
    if not named:
        if not own:
            raise InvalidStatement("name the table that :batch walks with --table")
        return own
    return own + [table for item in tree.sources(shape.scope) for table in tree.tables(item, nested=False)]
