"""Identities record what has been queued before. They outlive their operations' partitions."""

from collections.abc import Mapping
from dataclasses import dataclass

from bgops.db.queries import query
from bgops.db.quoting import Sql, literal
from bgops.db.session import Row, Session
from bgops.statuses import Status
from bgops.store import operations
from bgops.stored import from_fields

_LARGEST_ID = 2**63 - 1


@dataclass(frozen=True)
class Identity:
    name: str | None
    fingerprint: str  # a hash of the work, its table and its settings
    work: str  # the same without tuning settings

    @property
    def key(self) -> str:
        return f"work:{self.fingerprint}" if self.name is None else of(self.name)


@dataclass(frozen=True)
class Earlier:
    id: int
    name: str | None
    fingerprint: str
    status: Status
    verified: bool
    undone_by: int | None


def of(name: str) -> str:
    return f"name:{name}"


def _earlier(row: Row) -> Earlier:
    return from_fields(Earlier, row | {"status": Status(row["status"])})


def _select(session: Session, condition: str) -> list[Row]:
    return session.rows("operations.identities", condition=Sql(condition))


def find(session: Session, key: str) -> Earlier | None:
    return next(map(_earlier, _select(session, f"identity = {literal(key)}")), None)


def with_same_work(session: Session, identity: Identity) -> list[Earlier]:
    hashes = literal([identity.work, identity.fingerprint])
    return list(map(_earlier, _select(session, f"coalesce(i.work, fingerprint) = ANY ({hashes})")))


def without_work_hash(session: Session, table_name: str) -> list[tuple[Earlier, Mapping[str, str]]]:
    """Unfinished operations on the table that the first release queued, each with its settings."""
    condition = query("operations.unfinished_without_work_hash", table_name=table_name)
    return [(_earlier(row), row["settings"]) for row in _select(session, condition)]


def add_work_hash(session: Session, operation: int, identity: Identity) -> None:
    session.rows("operations.add_work_hash", id=operation, work=identity.work)


def lock_work(session: Session, table: int) -> None:
    session.rows("operations.lock_work", table=table)


def claim(session: Session, identity: Identity, operation: int, earlier: Earlier | None) -> bool:
    """Returns False if a concurrent enqueue claimed the identity first. Waits for an uncommitted one."""
    values = {"identity": identity.key, "fingerprint": identity.fingerprint, "work": identity.work}
    return bool(
        session.value("operations.claim_identity", id=operation, earlier=earlier and earlier.id, **values)
    )


def replace(session: Session, operation: int, identity: Identity) -> None:
    values = {"identity": identity.key, "fingerprint": identity.fingerprint, "work": identity.work}
    session.rows("operations.replace_identity", id=operation, **values)


def forgetting(name: str) -> str:
    """SQL that cancels the named operation unless it has ended, and frees the name."""
    return query("operations.forget", identity=of(name), client=operations.client())


def assertion(name: str, *, verified: bool) -> str:
    """SQL that fails unless the named operation has finished and, if asked, has been verified."""
    body = query("operations.assert_finished", identity=of(name), name=name, verified=verified)
    return f"DO {literal(body)}"


def set_verified(session: Session, operation: int, *, clean: bool) -> None:
    session.rows("operations.set_verified", id=operation, clean=clean)


def resolve(session: Session, reference: str) -> int:
    """The id that `12` or a name stands for."""
    text = reference.strip()
    if text.isascii() and text.isdigit():
        found = int(text) if len(text) < 20 and int(text) <= _LARGEST_ID else None
    else:
        found = session.value("operations.id_by_name", identity=of(reference), name=reference)
    if found is None:
        raise operations.unknown(reference)
    return found
