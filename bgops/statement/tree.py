"""PostgreSQL's own parse tree of a statement, and the helpers for it that need no catalog."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import postgast
from postgast import pg_query_pb2
from postgast.errors import check_error
from postgast.native import lib

from bgops.db.quoting import identifier
from bgops.errors import InvalidStatement
from bgops.text import one_line

WRITES = ("UpdateStmt", "DeleteStmt", "InsertStmt", "MergeStmt")
QUERIES = ("SelectStmt", *WRITES)
# The clauses with which a SELECT does more than pass each row on.
COMBINING = (
    "groupClause",
    "havingClause",
    "distinctClause",
    "limitCount",
    "limitOffset",
    "lockingClause",
    "withClause",
)
COMMENTS = (pg_query_pb2.SQL_COMMENT, pg_query_pb2.C_COMMENT)

TOO_DEEP = (
    "the statement is nested too deeply to parse; flatten it, or move its long expression into a function"
)

# The parser names a node's kind only where the field could hold several.
_IMPLIED = {"larg": "SelectStmt", "rarg": "SelectStmt"} | dict.fromkeys(
    ("relation", "pktable", "rel", "view", "sequence", "table"), "RangeVar"
)
_POSITIONS = {
    "location",
    "name_location",
    "list_start",
    "list_end",
    "rexpr_list_start",
    "rexpr_list_end",
    "arg_location",
}
_DEEPEST = 400
_LONG_LIST = 200

# A group that is repeated possessively must also be atomic. Otherwise, before Python 3.11.5, a repetition that
# fails partway keeps the text that it has consumed.

# A pasted list of thousands of ids. The group is all of it but the first few and the last.
_ID = r"""\s*+(?:-?\d++|'[\w .:@+-]*+')\s*+"""
_LIST_OF_IDS = re.compile(
    rf"(?:\bIN\s*\(|\bARRAY\s*\[)(?:{_ID},){{2}}((?>{_ID},){{1000,}}+)(?={_ID}[])])", re.IGNORECASE | re.ASCII
)

# In the parser's JSON: a list of numbers or strings that is longer than _LONG_LIST, and a part of such a list.
_CONSTANT = r'\{"A_Const":\{"[ifs]val":\{[^{}]*+\},"location":\d++\}\},?'
_LIST_OF_CONSTANTS = re.compile(rf'"(\w+)":\[((?:{_CONSTANT}){{2}})(?>{_CONSTANT}){{{_LONG_LIST},}}+\]')
_SOME_CONSTANTS = re.compile(rf"(?>{_CONSTANT}){{1,1000}}+")


class Node:
    """A node whose attributes are the parser's fields. An absent, false or empty field is None."""

    def __init__(self, fields: dict[str, Any], parent: "Node | None" = None, field: str = "") -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > _DEEPEST:
            raise InvalidStatement(TOO_DEEP)
        self.tag = _IMPLIED.get(field, "")
        if len(fields) == 1 and (name := next(iter(fields)))[0].isupper():
            self.tag, fields = name, fields[name]
        self.values: dict[str, Any] = {}
        for name, value in fields.items():
            if isinstance(value, list) and len(value) > _LONG_LIST and all(map(_is_constant, value)):
                # A pasted list of ids has nothing to analyze, and would add seconds to every search of the
                # tree.
                self.values[f"{name}_digest"] = _digest([value])
                self.values[name] = [Node(item, self, name) for item in value[:2]]
            elif isinstance(value, list):
                self.values[name] = [Node(item, self, name) for item in value]
            else:
                self.values[name] = Node(value, self, name) if isinstance(value, dict) else value

    def __getattr__(self, name: str) -> Any:
        return self.values.get(name)

    def items(self, name: str) -> list["Node"]:
        value = self.values.get(name) or []
        return value if isinstance(value, list) else [value]

    def children(self) -> Iterator["Node"]:
        for value in self.values.values():
            if isinstance(value, Node):
                yield value
            elif isinstance(value, list):
                yield from value

    def find(self, *tags: str, nested: bool = True) -> Iterator["Node"]:
        """This node and those below it with one of these tags. Without `nested`, none inside a subquery."""
        pending = [self]
        while pending:
            node = pending.pop()
            if node.tag in tags:
                yield node
            if nested or node is self or node.tag not in QUERIES:
                pending.extend(reversed(list(node.children())))

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def is_within(self, other: "Node") -> bool:
        return self is other or other in self.ancestors()

    def words(self, name: str) -> list[str]:
        """A dotted name's parts."""
        return [part.sval or "*" for part in self.items(name)]

    def canonical(self, unqualified: "Node | None" = None) -> str:
        """Returns the same text for any spelling of the same SQL. It omits the schema of `unqualified`."""
        skipped = _POSITIONS | ({"schemaname", "catalogname"} if self is unqualified else set())
        parts = []
        for name in sorted(self.values.keys() - skipped):
            value = self.values[name]
            if isinstance(value, Node | list):
                inner = []
                for item in self.items(name):
                    inner.append(item.canonical(unqualified))  # noqa: PERF401 - a frame less for each level
                parts.append(f"{name}=[{','.join(inner)}]")
            else:
                parts.append(f"{name}={json.dumps(value)}")
        return f"{self.tag}({' '.join(parts)})"


def _is_constant(raw: dict[str, Any]) -> bool:
    return "A_Const" in raw or "A_Const" in raw.get("TypeCast", {}).get("arg", ())


def _digest(parts: Iterable[list[Any]]) -> str:
    """Of the list that the parts make up. Stored identities depend on its exact value."""
    texts = (re.sub(r'"location": -?\d+', "", json.dumps(part, sort_keys=True))[1:-1] for part in parts)
    return hashlib.sha256(f"[{', '.join(texts)}]".encode()).hexdigest()


def _digested(found: re.Match[str]) -> str:
    """Does to a long list what `Node` would, one part at a time. As objects, 100,000 ids take 60 MB."""
    parts = (json.loads(f"[{part.rstrip(',')}]") for part in _SOME_CONSTANTS.findall(found[0]))
    return f'"{found[1]}":[{found[2].rstrip(",")}],"{found[1]}_digest":"{_digest(parts)}"'


@lru_cache(maxsize=8)
def abridged(text: str) -> str:
    """Blanks out most of each long list of constants, keeping positions. Reading them would take seconds."""
    return _LIST_OF_IDS.sub(
        lambda found: (
            text[found.start() : found.start(1)] + "\n".join(" " * len(line) for line in found[1].split("\n"))
        ),
        text,
    )


def parse(text: str, *, in_full: bool = False) -> list[Node]:
    text = _without_comments(text if in_full else abridged(text))
    # The library's protobuf form gives up at 50 terms of `a || b || ...`; its JSON form does not.
    result = lib.pg_query_parse(text.encode())
    try:
        check_error(result)
        tree = json.loads(_LIST_OF_CONSTANTS.sub(_digested, result.parse_tree.decode()))
        return [Node(raw["stmt"]) for raw in tree["stmts"]]
    except postgast.PgQueryError as error:
        raise _syntax_error(error, text) from None
    except RecursionError:
        raise InvalidStatement(TOO_DEEP) from None
    finally:
        lib.pg_query_free_parse_result(result)


def _without_comments(text: str) -> str:
    """Blanks out comments, keeping byte positions.

    The library, unlike the server, rejects `NOT /* a comment */ IN`.
    """
    if "--" not in text and "/*" not in text:
        return text
    data = bytearray(text.encode())
    for token in scan(text):
        if token.token in COMMENTS:
            data[token.start : token.end] = re.sub(rb"[^\n]", b" ", data[token.start : token.end])
    return data.decode()


def scan(text: str) -> Iterable[Any]:
    try:
        tokens: Iterable[Any] = postgast.scan(abridged(text)).tokens
    except postgast.PgQueryError as error:
        raise _syntax_error(error, text) from None
    return tokens


def _syntax_error(error: postgast.PgQueryError, text: str) -> InvalidStatement:
    if "memory exhausted" in error.message or "stack depth" in error.message:
        return InvalidStatement(TOO_DEEP)
    at = max(error.cursorpos - 1, 0)
    line = text.count("\n", 0, at) + 1
    message = one_line(error.message, 120)
    way_out = "correct the statement"
    if text[at : at + 1] in (":", "\\"):
        way_out = "psql's variables and backslash commands are not SQL, so write the plain statement"
    elif any(mark in text for mark in "\u00a0\u200b\u2018\u2019\u201c\u201d"):
        way_out = (
            "it has a typographic quote or an unusual space, probably pasted from a document; retype those"
        )
    return InvalidStatement(
        f"{message if 'syntax' in message else 'syntax error: ' + message} (its line {line}); {way_out}"
    )


def conjuncts(condition: Node | None, joined_by: str = "AND") -> list[Node]:
    """The terms that are ANDed, or ORed, at the top of a condition."""
    if condition is None:
        return []
    if condition.tag == "BoolExpr" and condition.boolop == f"{joined_by}_EXPR":
        return [term for argument in condition.args for term in conjuncts(argument, joined_by)]
    return [condition]


def equated_columns(term: Node) -> tuple[Node, ...]:
    """The two sides of `column = column`, or nothing for any other term."""
    is_equality = (
        term.tag == "A_Expr" and term.kind == "AEXPR_OP" and term.words("name") == ["="] and term.lexpr
    )
    return (term.lexpr, term.rexpr) if is_equality and term.lexpr.tag == term.rexpr.tag == "ColumnRef" else ()


def references_to(cte: Node) -> list[Node]:
    root = [cte, *cte.ancestors()][-1]
    return [
        table for table in root.find("RangeVar") if cte_named_by(table) is cte and not table.is_within(cte)
    ]


def is_evaluated(node: Node) -> bool:
    """The server skips a WITH query that only reads, and that nothing refers to."""
    reading = (
        each for each in node.ancestors() if each.tag == "CommonTableExpr" and each.ctequery.tag not in WRITES
    )
    return all(any(map(is_evaluated, references_to(cte))) for cte in reading)


def ctes(query: Node) -> list[Node]:
    return query.withClause.items("ctes") if query.withClause else []


def cte_named_by(table: Node) -> Node | None:
    """The WITH query that a name in FROM means, if it does not mean a table."""
    if table.schemaname or (table.parent and table.parent.tag in WRITES and table.parent.relation is table):
        return None
    for query in table.ancestors():
        for cte in ctes(query):
            if table.is_within(cte) and not query.withClause.recursive:
                break
            if cte.ctename == table.relname:
                return cte
    return None


def tables(node: Node, *, nested: bool = True) -> list[Node]:
    """Each mention of a table or view."""
    return [
        table
        for table in node.find("RangeVar", nested=nested)
        if not cte_named_by(table) and not (table.parent and table.parent.tag == "LockingClause")
    ]


def is_read(table: Node) -> bool:
    """The target of an INSERT is the only table whose rows a statement does not look at."""
    return not (table.parent and table.parent.tag == "InsertStmt")


def sources(query: Node) -> list[Node]:
    """The items of a query's FROM or USING."""
    return query.items("fromClause") + query.items("usingClause") + query.items("sourceRelation")


def sql_name(table: Node) -> str:
    return identifier(*filter(None, (table.schemaname, table.relname)))


def visible_name(table: Node) -> str:
    """What qualifies the table's columns in the statement."""
    return str(table.alias.aliasname if table.alias else table.relname)


def column_of(expression: Node | None, table: Node) -> str | None:
    """Returns the column's name, if the expression is an unqualified column or one of this table."""
    if expression is None or expression.tag != "ColumnRef":
        return None
    *qualifiers, name = expression.words("fields")
    if len(qualifiers) > 1 and qualifiers[-2] != table.schemaname:
        return None
    return name if not qualifiers or qualifiers[-1] == visible_name(table) else None


def assigned(write: Node) -> set[str]:
    """The columns that a write sets in rows that exist."""
    clauses = [write, *write.items("onConflictClause")]
    clauses += [when for when in write.items("mergeWhenClauses") if when.commandType == "CMD_UPDATE"]
    return {target.name for clause in clauses for target in clause.items("targetList")}


def verb(write: Node) -> str:
    return write.tag.removesuffix("Stmt").upper()


def upserts(write: Node) -> bool:
    return bool(write.onConflictClause and write.onConflictClause.action == "ONCONFLICT_UPDATE")
