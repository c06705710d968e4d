"""Marks, and the little that bgops keeps about each registry and reconciler."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bgops.db.encoding import storable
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
        # A database in SQL_ASCII rejects escapes for anything but ASCII.
        text = json.dumps(scopes, ensure_ascii=False)
        values = {"scopes": text, "is_background": is_background, "operation": operation}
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


def keep_removals(session: Session, target: str, keys: Collection[str]) -> None:
    """Remembers removals that were applied, until they are repeated or their keys are marked again."""
    session.rows("marks.keep_removals", target=target, keys=list(keys))


def has_kept_removals(session: Session, target: str) -> bool:
    return bool(session.value("marks.has_kept_removals", target=target))


def repeat_removals(session: Session, target: str, keys: Collection[str]) -> list[str]:
    """Makes the kept removals of these keys due again, and returns the keys that had one."""
    return list(session.value("marks.repeat_removals", target=target, keys=list(keys)))


def repeat_oldest_removals(session: Session, target: str, limit: int) -> None:
    session.rows("marks.repeat_oldest_removals", target=target, limit=limit)


def is_unmarked(target: str, key: str) -> str:
    """Returns SQL that is true if the key has no pending mark. `key` is a SQL expression."""
    return query("marks.is_unmarked", target=target, key=Sql(key))


def exist(session: Session, target: str) -> bool:
    return bool(session.value("marks.any", target=target))


def due_scopes(session: Session, target: str, limit: int) -> list[Row]:
    return session.rows("marks.due_scopes", target=target, limit=limit)


def join_failing(
    session: Session, target: str, keys: Collection[str], *, prompt: int, first: float, longest: float
) -> dict[int, Row]:
    """Gives new marks the backoff of their scopes' earlier ones, and returns those marks by id."""
    backoff = {"prompt": prompt, "first": first, "longest": longest}
    rows = session.rows("marks.join_failing", target=target, keys=list(keys), **backoff)
    return {row["id"]: row for row in rows}


def take_scopes(session: Session, target: str, keys: Sequence[str]) -> tuple[list[int], list[int | None]]:
    """Returns the marks' ids, and who made them: sweeps, and None for the application."""
    row = session.one("marks.take_scopes", target=target, keys=keys)
    return row["ids"], row["operations"]


def postpone(
    session: Session, target: str, keys: Sequence[str], ids: Sequence[int], wait: float, error: str | None
) -> None:
    error = error and storable(session, error)
    session.rows("marks.postpone", target=target, keys=keys, ids=ids, wait=wait, error=error)


def of_operation(session: Session, operation: int) -> tuple[int, str | None]:
    """How many of a sweep's marks have yet to be refreshed, and the error of one that is failing."""
    row = session.one("marks.of_operation", operation=operation)
    return row["marks"], row["error"]


def wake_operations(session: Session, operations: Sequence[int]) -> None:
    if operations:
        session.rows("marks.wake_operations", operations=operations)


def count_refresh(session: Session, name: str, rows: int) -> None:
    session.rows("marks.count_refresh", name=name, rows=rows)


def counting_refresh(name: str, rows: Sql) -> Sql:
    """Returns the statement of `count_refresh`, for a count that only the server knows."""
    return Sql(query("marks.count_refresh", name=name, rows=rows))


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
