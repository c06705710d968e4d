"""What a cascade records about its roots, which are the rows that the statement itself matches."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from bgops.db.queries import query
from bgops.db.session import Session


class RootStore(Protocol):
    def note_progress(
        self, session: Session, *, partly: Collection[str], deleted: Collection[str]
    ) -> None: ...

    def partly_deleted(self, session: Session, roots: Collection[str]) -> Callable[[], set[str]]:
        """The question goes with the next message."""

    def stage_again(self, session: Session, roots: Collection[str]) -> None: ...


@dataclass(frozen=True)
class StoredRoots:
    operation: int

    def note_progress(self, session: Session, *, partly: Collection[str], deleted: Collection[str]) -> None:
        session.later(
            query(
                "cascade.note_partly_deleted", id=self.operation, partly=list(partly), deleted=list(deleted)
            )
        )

    def partly_deleted(self, session: Session, roots: Collection[str]) -> Callable[[], set[str]]:
        reply = session.later(query("cascade.partly_deleted", id=self.operation, roots=list(roots)))
        return lambda: set(reply.value)

    def stage_again(self, session: Session, roots: Collection[str]) -> None:
        session.rows("cascade.stage_again", id=self.operation, roots=list(roots))
