"""What a cascade records about its roots, which are the rows that the statement itself matches."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from bgops.db.session import Session


class RootStore(Protocol):
    def note_progress(
        self, session: Session, *, partly: Collection[str], deleted: Collection[str]
    ) -> None: ...

    def partly_deleted(self, session: Session, roots: Collection[str]) -> set[str]: ...

    def stage_again(self, session: Session, roots: Collection[str]) -> None: ...


@dataclass(frozen=True)
class StoredRoots:
    operation: int

    def note_progress(self, session: Session, *, partly: Collection[str], deleted: Collection[str]) -> None:
        session.rows(
            "cascade.note_partly_deleted", id=self.operation, partly=list(partly), deleted=list(deleted)
        )

    def partly_deleted(self, session: Session, roots: Collection[str]) -> set[str]:
        return (
            set(session.value("cascade.partly_deleted", id=self.operation, roots=list(roots)))
            if roots
            else set()
        )

    def stage_again(self, session: Session, roots: Collection[str]) -> None:
        session.rows("cascade.stage_again", id=self.operation, roots=list(roots))
