"""What a DELETE with `--cascade` records about its roots, which are the rows that the statement itself matches."""

from collections.abc import Collection

from bgops.db.session import Session
from bgops.store.operations import Record


def note_progress(
    session: Session, record: Record, *, partly: Collection[str], deleted: Collection[str]
) -> None:
    session.rows("cascade.note_partly_deleted", id=record.id, partly=list(partly), deleted=list(deleted))


def any_is_partly_deleted(session: Session, record: Record, roots: Collection[str]) -> bool:
    return bool(session.value("cascade.is_partly_deleted", id=record.id, roots=list(roots)))


def stage_again(session: Session, record: Record, roots: Collection[str]) -> None:
    session.rows("cascade.stage_again", id=record.id, roots=list(roots))
