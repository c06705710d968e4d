"""Runs the queries about the server's health, any of which a hosted server or a revoked grant may refuse."""

from contextlib import nullcontext
from typing import Any

from bgops.db.errors import ErrorKind, classify
from bgops.db.session import Connection, Row, Session
from bgops.errors import DatabaseError
from bgops.pacing.protocol import Blocker


class Unreadable(Exception):
    """The server refused a health query. The session, and any transaction that it is in, can still be used."""


def rows(session: Session, name: str, /, **values: object) -> list[Row]:
    is_in_transaction = not isinstance(session, Connection) or session.in_transaction
    try:
        with session.atomic() if is_in_transaction else nullcontext():
            return session.rows(name, **values)
    except DatabaseError as error:
        if classify(error) is ErrorKind.TRANSIENT:
            raise
        raise Unreadable(str(error)) from None


def row(session: Session, name: str, /, **values: object) -> Row | None:
    return next(iter(rows(session, name, **values)), None)


def value_or_none(session: Session, name: str, /, **values: object) -> Any:
    """For a reading that the caller can do without."""
    try:
        return next(iter((row(session, name, **values) or {}).values()), None)
    except Unreadable:
        return None


def warning(problem: str, subject: str, *, is_given: bool) -> str:
    """Says what follows when something cannot be read. Only a limit that the user gave holds."""
    if is_given:
        return Blocker(f"{problem}. Until then work will be held")
    return f"{problem}. Until then work will not be held for {subject}"
