"""Writes out the value that `SET name FROM CURRENT` stands for, as in CREATE FUNCTION.

A step runs under settings of bgops's own, such as its timeouts and a resolved search path, which must not be captured.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from bgops.db.quoting import literal
from bgops.db.session import Session
from bgops.db.settings import as_the_user_has
from bgops.ddl.changes import Change
from bgops.ddl.settings import LISTS
from bgops.statement.source import Edit

_LIST_ITEM = re.compile(r'"((?:[^"]|"")*)"|([^\s,]+)')


def written_out(session: Session, change: Change, already_right: Collection[str]) -> Change:
    names = [
        each.name.lower() for each in change.node.find("VariableSetStmt") if each.kind == "VAR_SET_CURRENT"
    ]
    if not names:
        return change
    kinds = [token.kind for token in change.source.tokens]
    places = [place for place in range(len(kinds)) if kinds[place : place + 2] == ["FROM", "CURRENT_P"]]
    edits: list[Edit] = []
    # A function's body comes after its settings, and may have these words too.
    for name, place in zip(names, places, strict=False):
        if name in already_right or name in change.settings:
            continue
        if (value := as_the_user_has(session, name)) is not None:
            edits.append(((place, place + 2), f"TO {_as_sql(name, value)}"))
    return replace(change, text=change.source.edited(edits))


def _as_sql(name: str, value: str) -> str:
    if name not in LISTS:
        return literal(value)
    parts = _LIST_ITEM.findall(value)
    return ", ".join(literal(bare.lower() or quoted.replace('""', '"')) for quoted, bare in parts) or "''"
