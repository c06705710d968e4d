"""Registers the items that exist already, as an ordinary operation."""

from collections.abc import Callable

from bgops.db.catalog import Table, find_table, indexes
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.options import Options
from bgops.registry.spec import RegistrySpec
from bgops.store import marks

Enqueue = Callable[[Session, str, Options], None]


def register(
    session: Session, registry: RegistrySpec, table: Table, key: str, done: str | None, enqueue: Enqueue
) -> None:
    """Queues the registration, once for each source. `done` is the source that was last queued.

    The caller must hold the registry's lock.
    """
    if registry.source is None or (wanted := identifier(*registry.source)) == done:
        return
    *parts, column = registry.source
    source = find_table(session, identifier(*parts))
    types = {row["name"]: row["type"] for row in session.rows("registry.shape", table=source.oid)}
    if not registry.key_type.takes(types.get(column, "")):
        raise InvalidOption(
            f"the source {source.label} has no column {column} that holds {registry.key_type.name} keys; "
            "correct source= or key_type="
        )
    name = identifier(source.schema, source.name)
    text = (
        f"{_beginning(table, key)}{identifier(column)} "
        f"FROM {name} WHERE :batch AND {identifier(column)} IS NOT NULL ON CONFLICT DO NOTHING"
    )
    has_key = any(index.primary for index in indexes(session, source, only=False))
    enqueue(session, text, Options(table=name, key=() if has_key else (identifier(column),), unordered=True))
    marks.set_source(session, registry.name, wanted)


def is_registering(session: Session, table: Table, key: str) -> bool:
    """Returns whether a registration may still insert into the table, from this source or an earlier one."""
    return bool(session.value("registry.is_registering", beginning=_beginning(table, key)))


def _beginning(table: Table, key: str) -> str:
    """A stored registration is recognised by this text, so it must stay the same in every release."""
    return f"INSERT INTO {identifier(table.schema, table.name)} ({identifier(key)}) SELECT "
