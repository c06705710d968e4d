"""Gives `now()` and its kin one value for a whole operation.

A filter gets a constant, so that the planner can use it. An assignment reads a setting, because its time is that of the
first batch, which comes after compiling.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from bgops.db.quoting import literal
from bgops.db.session import Session
from bgops.statement import tree
from bgops.statement.locate import Located
from bgops.statement.source import Edit, Source
from bgops.statement.tree import WRITES, Node

_FUNCTIONS = ("now", "transaction_timestamp", "statement_timestamp")
_KEYWORDS = {
    "CURRENT_TIMESTAMP": "timestamptz",
    "CURRENT_DATE": "date",
    "CURRENT_TIME": "timetz",
    "LOCALTIMESTAMP": "timestamp",
    "LOCALTIME": "time",
}
_STRINGS = ("now", "today", "tomorrow", "yesterday")
_TYPES = ("date", "time", "timetz", "timestamp", "timestamptz")
_WRITE_TIME = "coalesce(nullif(current_setting('bgops.write_time', true), '')::timestamptz, pg_catalog.now())"


@dataclass(frozen=True)
class TimeUse:
    in_filter: bool = False
    in_assignment: bool = False


def pinned(session: Session, located: Located) -> tuple[Located, TimeUse]:
    found = located.shape
    calls, strings = list(_calls(found.root)), list(_strings(session, found.root))
    if not calls and not strings:
        return located, TimeUse()
    times = session.one("catalog.filter_time")
    edits = [_for_call(found.source, call, literal(times["now"])) for call in calls]
    for string in strings:
        place = found.source.place(string)
        edits.append(((place, place + 1), literal(times[_word(string)])))
    assigned = [_is_assigned(call) for call in calls]
    return located.edited(edits), TimeUse(bool(strings) or not all(assigned), any(assigned))


def _calls(root: Node) -> Iterator[Node]:
    yield from (each for each in root.find("SQLValueFunction") if _keyword(each) in _KEYWORDS)
    for call in root.find("FuncCall"):
        *schema, name = call.words("funcname")
        arguments = call.items("args")
        # With one argument, age() counts from today, unless that argument is a transaction id.
        is_age = name == "age" and len(arguments) == 1 and not _is_transaction_id(arguments[0])
        if schema in ([], ["pg_catalog"]) and (is_age or (name in _FUNCTIONS and not arguments)):
            yield call


def _is_transaction_id(value: Node) -> bool:
    words = value.typeName.words("names") if value.tag == "TypeCast" else value.words("fields")
    return bool(words) and words[-1].endswith(("xmin", "xmax", "xid"))


def _keyword(call: Node) -> str:
    return str(call.op).removeprefix("SVFOP_").removesuffix("_N")


def _for_call(source: Source, call: Node, filter_time: str) -> Edit:
    start = source.place(call)
    if call.tag == "FuncCall":
        name, type_name = call.words("funcname")[-1], "timestamptz"
        stop = start + 2 * len(call.funcname) + (0 if call.args else 1)
    else:
        name, type_name, stop = _keyword(call).lower(), _KEYWORDS[_keyword(call)], start + 1
        if call.op.endswith("_N"):
            type_name, stop = f"{type_name}({call.typmod or 0})", start + 4
    value = f"CAST({filter_time} AS timestamptz)"
    if _is_assigned(call):
        value = f'(SELECT {_WRITE_TIME} AS "{name}")'
    elif _is_output(call):
        value = f'(SELECT {value} AS "{name}")'  # which keeps the column's name
    if name == "age":
        return (start, stop), f"pg_catalog.age(CAST(CAST({value} AS date) AS timestamp),"
    return (start, stop), f"CAST({value} AS {type_name})"


def _is_output(call: Node) -> bool:
    return next(node for node in call.ancestors() if node.tag != "TypeCast").tag == "ResTarget"


def _is_assigned(call: Node) -> bool:
    """Whether it is in a SET, in the VALUES of a MERGE, or among the outputs that are inserted."""
    for inner in (call, *call.ancestors()):
        outer = inner.parent
        if outer is None or inner not in (*outer.items("targetList"), *outer.items("values")):
            continue
        # An expression that is grouped by must be written alike in both places.
        is_inserted = outer.parent and outer.parent.selectStmt is outer and not outer.groupClause
        if outer.tag in (*WRITES, "MergeWhenClause") or (is_inserted and not outer.distinctClause):
            return True
        if outer.parent and outer.parent.onConflictClause is outer:
            return True
    return False


def _word(constant: Node) -> str:
    return (constant.sval.sval or "").strip().lower() if constant.sval else ""


def _strings(session: Session, root: Node) -> Iterator[Node]:
    """Strings such as 'today' that are cast to a time, or are compared with or assigned to such a column."""
    for constant in root.find("A_Const"):
        parent = constant.parent
        if _word(constant) not in _STRINGS or parent is None:
            continue
        if parent.tag == "TypeCast":
            is_time = parent.typeName.words("names")[-1] in _TYPES
        else:
            parent = parent.parent if parent.tag == "List" and parent.parent else parent
            compared = [side.words("fields")[-1] for side in parent.children() if side.tag == "ColumnRef"]
            is_time = session.value(
                "catalog.has_time_column",
                tables=[tree.sql_name(table) for table in tree.tables(root)],
                names=[parent.name or ""] if parent.tag == "ResTarget" else compared,
            )
        if is_time:
            yield constant
