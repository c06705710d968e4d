"""What a change does, as far as its text says."""

from dataclasses import dataclass
from enum import Enum

from bgops.ddl.changes import Change, is_write
from bgops.statement import tree
from bgops.statement.tree import WRITES, Node

# These run the user's own code, which can do anything.
OPAQUE = ("DoStmt", "CallStmt", "SelectStmt", "ExecuteStmt")
# These make something new, and lock no table.
LOCK_FREE = (
    "CreateEnumStmt",
    "CreateRangeStmt",
    "CompositeTypeStmt",
    "CreateDomainStmt",
    "CreateFunctionStmt",
    "CreateExtensionStmt",
    "CreateSchemaStmt",
    "DefineStmt",
)
_KINDS = {
    "OBJECT_MATVIEW": "view",
    "OBJECT_PROCEDURE": "function",
    "OBJECT_TABCONSTRAINT": "constraint",
    "OBJECT_FOREIGN_TABLE": "table",
}
_ON_A_TABLE = ("trigger", "policy", "rule")


class Lock(Enum):
    NONE = "none"
    WEAK = "none that blocks a writer"
    BATCHES = "rows, in batches"
    ROWS = "rows"
    WRITES = "blocks writes briefly"
    ALL = "blocks reads and writes briefly"
    THROUGHOUT = "blocks writes throughout"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Named:
    kind: str
    name: str
    table: tuple[str, ...] = ()  # the parts of its table's name, if it belongs to one
    schema: str | None = None

    @property
    def relation(self) -> tuple[str, ...]:
        """The parts of its own name if it is a table or view, and otherwise of its table's."""
        return (*filter(None, [self.schema]), self.name) if self.kind in ("table", "view") else self.table


def parts_of(table: Node) -> tuple[str, ...]:
    return tuple(filter(None, (table.schemaname, table.relname)))


def _kind(object_type: str) -> str:
    return _KINDS.get(object_type, object_type.removeprefix("OBJECT_").lower())


def dropped(change: Change) -> list[Named]:
    node = change.node
    if change.command and change.action in ("AT_DropColumn", "AT_DropConstraint"):
        return [
            Named(change.action.removeprefix("AT_Drop").lower(), change.command.name, parts_of(node.relation))
        ]
    if node.tag != "DropStmt":
        return []
    kind, found = _kind(node.removeType), []
    for each in node.objects:
        *before, name = (
            each.words("items") or each.words("objname") or each.words("names") or [each.sval or ""]
        )
        found.append(
            Named(kind, name, tuple(before))
            if kind in _ON_A_TABLE
            else Named(kind, name, (), "".join(before[-1:]) or None)
        )
    return found


def renamed(change: Change) -> list[Named]:
    """Under its old name."""
    node = change.node
    if node.tag not in ("RenameStmt", "AlterObjectSchemaStmt"):
        return []
    kind = _kind(node.renameType or node.objectType)
    if node.subname:
        return [Named(kind, node.subname, parts_of(node.relation) if node.relation else ())]
    if node.relation:
        return [Named(kind, node.relation.relname, (), node.relation.schemaname)]
    return [Named(kind, (node.object.words("items") or node.object.words("objname") or [""])[-1])]


def created(change: Change) -> Named | None:
    """The name is empty if PostgreSQL is to choose it."""
    node, made = change.node, change.definition
    table = parts_of(node.relation) if node.relation else ()
    if made and change.action in ("AT_AddColumn", "AT_AddConstraint"):
        return Named(change.action.removeprefix("AT_Add").lower(), made.colname or made.conname or "", table)
    match node.tag:
        case "IndexStmt":
            return Named("index", node.idxname or "", table)
        case "CreateTrigStmt" | "RuleStmt":
            return Named("trigger" if node.trigname else "rule", node.trigname or node.rulename, table)
        case "CreatePolicyStmt":
            return Named("policy", node.policy_name, parts_of(node.table))
        case "CreateFunctionStmt":
            return Named("function", node.words("funcname")[-1])
        case "CreateEnumStmt" | "CreateRangeStmt" | "CreateDomainStmt":
            return Named(
                "type", (node.words("typeName") if not node.domainname else node.words("domainname"))[-1]
            )
        case "RenameStmt":
            return Named(_kind(node.renameType), node.newname, table if node.subname else ())
    if new := new_relation(change):
        return Named(
            "view" if node.view or node.objtype == "OBJECT_MATVIEW" else "table",
            new.relname,
            (),
            new.schemaname,
        )
    return None


def new_relation(change: Change) -> Node | None:
    node = change.node
    into = node.into or node.intoClause
    found: Node | None = into.rel if into else None
    return found or {"CreateStmt": node.relation, "ViewStmt": node.view, "CreateSeqStmt": node.sequence}.get(
        node.tag
    )


def changed_names(change: Change) -> set[str]:
    """Those that mean something else afterwards."""
    names = {each.name for each in (*dropped(change), *renamed(change), created(change)) if each}
    if change.command and change.action == "AT_AlterColumnType":
        names.add(change.command.name)
    return names.union([change.node.newVal or ""]) - {""}


def is_destructive(change: Change) -> bool:
    return bool(dropped(change) or renamed(change)) or change.action == "AT_AlterColumnType"


def is_opaque(change: Change) -> bool:
    return change.node.tag in OPAQUE and not is_write(change) and not change.node.intoClause


def uses_rows(change: Change) -> bool:
    """Whether it may read or write rows for their own sake."""
    return change.node.tag in (
        *OPAQUE,
        *WRITES,
        "CreateTableAsStmt",
        "TruncateStmt",
        "RefreshMatViewStmt",
        "CopyStmt",
    )


def written(change: Change) -> list[Node]:
    """The mentions of the tables whose rows it changes."""
    node = change.node
    if node.tag == "TruncateStmt":
        return list(node.relations)
    return [write.relation for write in node.find(*WRITES)] if node.tag in tree.QUERIES else []


def broken(change: Change) -> list[Named]:
    """What code that was written for the schema before it may miss."""
    return [
        each for each in (*dropped(change), *renamed(change)) if each.kind in ("table", "column", "view")
    ] + [each for each in renamed(change) if each.kind == "type"]


def has_option(node: Node, name: str) -> bool:
    return any(each.defname == name for each in (*node.items("options"), *node.items("params")))


def runs_alone(change: Change) -> bool:
    """Whether it cannot be in a transaction, or is long and blocks nobody by itself."""
    node = change.node
    is_concurrent = node.concurrent or (change.definition and change.definition.concurrent)
    return bool(
        node.tag in ("VacuumStmt", "CreatedbStmt", "AlterSystemStmt", "CreateTableSpaceStmt")
        or (node.tag == "ReindexStmt" and has_option(node, "concurrently"))
        or (is_concurrent and node.tag != "IndexStmt")
    )


def lock(change: Change, kind: str) -> Lock:
    """The strongest that it takes on a table which is there already."""
    made, action = change.definition, change.action
    if kind == "batches":
        return Lock.BATCHES
    if kind == "alone" or (kind == "index" and action == "IndexStmt") or action == "AT_ValidateConstraint":
        return Lock.WEAK
    if action in (*LOCK_FREE, "CommentStmt", "GrantStmt", "AlterEnumStmt", "ConstraintsSetStmt"):
        return Lock.NONE
    if is_opaque(change):
        return Lock.UNKNOWN
    if written(change) and action != "TruncateStmt":
        return Lock.ROWS
    has_reference = any(each.contype == "CONSTR_FOREIGN" for each in change.node.find("Constraint"))
    if new_relation(change) and not (has_reference or change.node.partbound or change.node.replace):
        return Lock.NONE
    blocks_only_writers = action in ("IndexStmt", "CreateTrigStmt", "CreateStmt") or (
        made and made.contype == "CONSTR_FOREIGN"
    )
    return Lock.WRITES if blocks_only_writers else Lock.ALL
