"""A registry's items, counted by state."""

from dataclasses import dataclass

from bgops.db.quoting import Sql, identifier
from bgops.db.session import Row, Session
from bgops.registry import table as tables
from bgops.store import marks
from bgops.text import mask_connection_strings

STATES = ("pending", "started", "synced", "failed")
VERIFICATION_STATES = ("pending", "started", "succeeded", "failed", "disabled")
_FAILURE_COLUMNS = {"last_sync_failure", "retry_count", "retry_at", "verification_failure"}
_FAILURE_COLUMNS |= {"verification_retry_count", "verification_retry_at"}


@dataclass(frozen=True)
class RegistryStatus:
    table: str
    items: int
    state: dict[str, int]
    verification_state: dict[str, int]  # of the synced items
    marks: int  # not yet applied by a runner
    failures: list[Row]


def status(session: Session, name: str, *, failures: int = 10) -> RegistryStatus:
    table, key, _ = tables.find(session, name, ("state", "verification_state"))
    names = {"table": Sql(identifier(table.schema, table.name)), "key": Sql(identifier(key))}
    counts = session.rows("registry.counts", **names)

    def total(**wanted: int) -> int:
        return sum(row["count"] for row in counts if wanted.items() <= row.items())

    has_failures = failures and set(table.columns) >= _FAILURE_COLUMNS
    failed = session.rows("registry.failures", limit=failures, **names) if has_failures else []
    return RegistryStatus(
        table=table.label,
        items=total(),
        state={word: total(state=number) for number, word in enumerate(STATES)},
        verification_state={
            word: total(state=2, verification_state=number) for number, word in enumerate(VERIFICATION_STATES)
        },
        marks=marks.backlog(session, table.oid, marks.registry_target(name)),
        failures=[
            each | {name: each[name] and mask_connection_strings(each[name]) for name in ("key", "error")}
            for each in failed
        ],
    )
