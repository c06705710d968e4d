"""Identities record what has been queued before. They outlive their operations' partitions."""

from dataclasses import dataclass

from bgops.db.queries import query
from bgops.db.quoting import literal
from bgops.db.session import Session
from bgops.store import operations
from bgops.store.operations import Status

_LARGEST_ID = 2**63 - 1


@dataclass(frozen=True)
class Earlier:
    id: int
    fingerprint: str
    status: Status
    verified: bool


def of(name: str | None, fingerprint: str = "") -> str:
    return f"work:{fingerprint}" if name is None else f"name:{name}"


def find(session: Session, identity: str) -> Earlier | None:
    row = session.row("operations.identity", identity=identity)
    return Earlier(row["id"], row["fingerprint"], Status(row["status"]), row["verified"]) if row else None


def claim(session: Session, identity: str, fingerprint: str, operation: int, earlier: Earlier | None) -> bool:
    """Returns False if a concurrent enqueue claimed the identity first. Waits for an uncommitted one."""
    values = {"identity": identity, "fingerprint": fingerprint, "earlier": earlier and earlier.id}
    return bool(session.value("operations.claim_identity", id=operation, **values))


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
