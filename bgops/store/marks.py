"""Marks, and the little that bgops keeps about each registry and reconciler."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Row, Session


def registry_target(name: str) -> str:
    return f"registry:{name}"


def reconciler_target(name: str) -> str:
    return f"reconciler:{name}"


def add_keys(session: Session, target: str, keys: Collection[str], *, is_removal: bool = False) -> None:
    if keys:
        session.rows("marks.add_keys", target=target, keys=list(keys), is_removal=is_removal)


def add_scopes(
    session: Session,
    target: str,
    scopes: Sequence[Mapping[str, Any]],
    *,
    is_background: bool = False,
    operation: int | None = None,
    attempts: int = 0,
) -> None:
    if scopes:
        values = {"scopes": json.dumps(scopes), "is_background": is_background, "operation": operation}
        session.rows("marks.add_scopes", target=target, attempts=attempts, **values)


def lock(session: Session, target: str) -> bool:
    """Tries to lock the target's marks for consuming. Returns False if another transaction has the lock."""
    return bool(session.value("marks.lock", target=target))


def oldest_keys(session: Session, target: str, limit: int, *, but: Collection[str]) -> list[str]:
    return list(session.value("marks.oldest_keys", target=target, limit=limit, but=list(but)))


def take_keys(session: Session, target: str, keys: Collection[str], leased: Sequence[str]) -> dict[str, bool]:
    """Deletes the keys' marks. Returns, for each key taken, whether its last mark was a removal."""
    rows = session.rows("marks.take_keys", target=target, keys=list(keys), leased=leased)
    return {row["key"]: row["is_removal"] for row in rows}


def is_unmarked(target: str, key: str) -> str:
    """Returns SQL that is true if the key has no pending mark. `key` is a SQL expression."""
    return query("marks.is_unmarked", target=target, key=Sql(key))


def exist(session: Session, target: str) -> bool:
    return bool(session.value("marks.any", target=target))


def due_scopes(session: Session, target: str, limit: int) -> list[Row]:
    return session.rows("marks.due_scopes", target=target, limit=limit)


def take_scopes(session: Session, target: str, keys: Sequence[str]) -> tuple[int, list[int]]:
    """Returns how many marks there were, and the sweeps that made any of them."""
    row = session.one("marks.take_scopes", target=target, keys=keys)
    return row["marks"], row["operations"]


def postpone(session: Session, target: str, keys: Sequence[str], wait: float, error: str | None) -> None:
    session.rows("marks.postpone", target=target, keys=keys, wait=wait, error=error)


def of_operation(session: Session, operation: int) -> tuple[int, str | None]:
    """How many of a sweep's marks have yet to be refreshed, and the error of one that is failing."""
    row = session.one("marks.of_operation", operation=operation)
    return row["marks"], row["error"]


def wake_operations(session: Session, operations: Sequence[int]) -> None:
    if operations:
        session.rows("marks.wake_operations", operations=operations)


def count_refresh(session: Session, name: str, rows: int) -> None:
    session.rows("marks.count_refresh", name=name, rows=rows)


def backlog(session: Session, table: int, target: str) -> int:
    return int(session.value("marks.backlog", table=table, target=target))


def lock_registry(session: Session, name: str, table: int) -> str | None:
    source: str | None = session.value("marks.lock_registry", name=name, table=table)
    return source


def set_source(session: Session, name: str, source: str) -> None:
    session.rows("marks.set_source", name=name, source=source)


def begin_following(session: Session, registry: str, events: str, table: int) -> None:
    session.rows("marks.begin_following", registry=registry, events=events, table=table)


def lock_cursor(session: Session, registry: str, events: str) -> tuple[int | None, list[Any]]:
    row = session.one("marks.lock_cursor", registry=registry, events=events)
    return row["position"], row["gaps"]


def move_cursor(
    session: Session, registry: str, events: str, position: int | None, gaps: Sequence[Any]
) -> None:
    session.rows(
        "marks.move_cursor", registry=registry, events=events, position=position, gaps=json.dumps(gaps)
    )
