"""Follows a script's SET statements."""

from bgops.db.quoting import identifier
from bgops.db.settings import is_for_steps
from bgops.statement.tree import Node

# The settings that are lists of names.
LISTS = ("search_path", "temp_tablespaces")


class FileSettings:
    def __init__(self) -> None:
        self._lasting: dict[str, str] = {}
        self._local: dict[str, str | None] = {}  # None stands for the default

    @property
    def current(self) -> dict[str, str]:
        return {name: value for name, value in {**self._lasting, **self._local}.items() if value is not None}

    @property
    def binds_statements(self) -> bool:
        """Whether something is set that is meant only for the statements of one transaction."""
        return "session_replication_role" in self._local

    def end_transaction(self) -> None:
        self._local.clear()

    def apply(self, node: Node) -> bool:
        """Returns False if the statement is no SET, RESET or plain call of set_config."""
        if arguments := _arguments_of_set_config(node):
            name, value, is_local = arguments
            self._set(_text(name), _text(value), is_local=bool(is_local.boolval and is_local.boolval.boolval))
        elif node.tag != "VariableSetStmt":
            return False
        elif node.kind == "VAR_RESET_ALL":
            self._lasting.clear()
            self._local.clear()
        elif node.kind == "VAR_SET_CURRENT":
            self._set(node.name, self.current.get(node.name.lower()), is_local=bool(node.is_local))
        else:
            self._set(node.name, _value(node), is_local=bool(node.is_local))
        return True

    def _set(self, name: str, value: str | None, *, is_local: bool) -> None:
        name = name.lower()
        if value is not None and not is_for_steps(name, value):
            return
        if is_local:
            self._local[name] = value
            return
        self._local.pop(name, None)
        if value is None:
            self._lasting.pop(name, None)
        else:
            self._lasting[name] = value


def _arguments_of_set_config(node: Node) -> list[Node] | None:
    if node.tag != "SelectStmt" or node.fromClause or node.whereClause or len(node.items("targetList")) != 1:
        return None
    call = node.targetList[0].val
    is_plain = [each.tag for each in call.items("args")] == ["A_Const"] * 3
    return call.items("args") if is_plain and call.words("funcname")[-1:] == ["set_config"] else None


def _value(node: Node) -> str | None:
    if node.kind != "VAR_SET_VALUE":
        return None
    texts = [_text(next(each.find("A_Const"))) for each in node.args]
    is_list = node.name.lower() in LISTS
    return ", ".join(identifier(each) if is_list and each else each for each in texts)


def _text(constant: Node) -> str:
    if constant.sval or constant.fval:
        return str((constant.sval.sval if constant.sval else constant.fval.fval) or "")
    return str(constant.ival.ival or 0) if constant.ival else ""
