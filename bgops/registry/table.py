"""A registry's table: its columns and indexes, and the types that its key can have."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bgops.db.catalog import Table, find_table
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import DatabaseError, InvalidOption

if TYPE_CHECKING:
    import sqlalchemy as sa

KEY = "id"

# Name, type, and default. A column with a default is NOT NULL.
COLUMNS = (
    ("state", "smallint", "0"),
    ("verification_state", "smallint", "0"),
    ("last_synced_at", "timestamptz", None),
    ("retry_count", "integer", "0"),
    ("retry_at", "timestamptz", None),
    ("last_sync_failure", "text", None),
    ("verified_at", "timestamptz", None),
    ("verification_retry_at", "timestamptz", None),
    ("verification_retry_count", "integer", "0"),
    ("verification_failure", "text", None),
    ("lease_id", "uuid", None),  # the slot that is working the item
    ("priority", "smallint", "1"),  # while pending: 0 changed, 1 never synced, 2 marked in bulk
    ("queued_at", "timestamptz", "now()"),
    ("spread", "smallint", "0"),  # 0 to 15: how early its next periodic run is
)

# Each entry is a name suffix, columns and a condition. Every kind of due item sorts first in one of these.
INDEXES = (
    ("pending", ("priority", "queued_at"), "state = 0"),
    ("failed", ("retry_at",), "state = 3"),
    ("synced", ("spread", "last_synced_at"), "state = 2"),
    ("unverified", ("verification_state", "verification_retry_at"), "state = 2 AND verification_state <> 2"),
    ("verified", ("spread", "verified_at"), "state = 2 AND verification_state = 2"),
    ("leased", ("lease_id",), "lease_id IS NOT NULL"),
)

_LONGEST_KEY = 2000


@dataclass(frozen=True)
class KeyType:
    name: str
    python: Callable[[str], Any]
    bits: int = 0

    def text(self, key: object) -> str:
        """Returns the key as the server prints it. Refuses a key that the table could not store."""
        if self.bits:
            if isinstance(key, int) and not isinstance(key, bool) and -(2**self.bits) <= key < 2**self.bits:
                return str(int(key))
        elif self.name == "uuid":
            with suppress(ValueError):
                return str(uuid.UUID(str(key) if isinstance(key, str | uuid.UUID) else ""))
        elif isinstance(key, str):
            # A file name that is not UTF-8 has surrogates, which the server cannot store.
            with suppress(UnicodeError):
                if len(encoded := key.encode()) <= _LONGEST_KEY:
                    return encoded.decode()
        raise InvalidOption(
            f"{key!r:.60} is not a key of type {self.name}; convert it, or give the registry another key_type="
        )

    def takes(self, column_type: str) -> bool:
        """Whether a column of that type holds keys of this one."""
        other = _KEY_TYPES.get(column_type)
        return other is not None and other.python is self.python and other.bits <= self.bits


_BIGINT, _INTEGER = KeyType("bigint", int, 63), KeyType("integer", int, 31)
_UUID, _TEXT = KeyType("uuid", uuid.UUID), KeyType("text", str)
_KEY_TYPES: dict[object, KeyType] = {
    **dict.fromkeys(("bigint", "int8", "biginteger", int), _BIGINT),
    **dict.fromkeys(("integer", "int", "int4"), _INTEGER),
    "smallint": KeyType("smallint", int, 15),
    **dict.fromkeys(("uuid", uuid.UUID), _UUID),
    **dict.fromkeys(("text", "varchar", "character varying", "string", str), _TEXT),
}


def key_type(given: object) -> KeyType:
    """Returns the key type for a SQL name, a Python type or a SQLAlchemy type."""
    name = getattr(given, "__visit_name__", given)
    name = name.lower().replace("_", "") if isinstance(name, str) else name
    found = _KEY_TYPES.get(name) if isinstance(name, str | type) else None
    if found is None:
        raise InvalidOption(f"key_type cannot be {given!r}; use bigint, integer, uuid or text")
    return found


def _index_name(table: str, suffix: str) -> str:
    return f"{table.encode()[:50].decode(errors='ignore')}_{suffix}"


def _statements(parts: tuple[str, ...], key: KeyType) -> list[str]:
    columns = [f"{KEY} {key.name} PRIMARY KEY"]
    columns += [
        f"{name} {kind}" + (f" NOT NULL DEFAULT {default}" if default else "")
        for name, kind, default in COLUMNS
    ]
    return [f"CREATE TABLE {identifier(*parts)} ({', '.join(columns)})"] + [
        f"CREATE INDEX {identifier(_index_name(parts[-1], suffix))} ON {identifier(*parts)} ({', '.join(on)}) "
        f"WHERE {where}"
        for suffix, on, where in INDEXES
    ]


def create(session: Session, parts: tuple[str, ...], key: KeyType) -> None:
    """Creates the table unless it exists. Several processes may call this at once, as at startup."""
    name = identifier(*parts)
    if session.value("catalog.exists", name=name):
        return
    try:
        with session.atomic():
            for statement in _statements(parts, key):
                session.run(statement)
    except DatabaseError:
        if not session.value("catalog.exists", name=name):
            raise


def declare(metadata: "sa.MetaData", parts: tuple[str, ...], key: KeyType) -> "sa.Table":
    import sqlalchemy as sa

    types: dict[str, Any] = {
        "smallint": sa.SmallInteger,
        "integer": sa.Integer,
        "bigint": sa.BigInteger,
        "text": sa.Text,
        "uuid": sa.Uuid,
        "timestamptz": sa.DateTime(timezone=True),
    }
    return sa.Table(
        parts[-1],
        metadata,
        sa.Column(KEY, types[key.name], primary_key=True, autoincrement=False),
        *(
            sa.Column(
                name, types[kind], nullable=not default, server_default=sa.text(default) if default else None
            )
            for name, kind, default in COLUMNS
        ),
        *(
            sa.Index(_index_name(parts[-1], suffix), *on, postgresql_where=sa.text(where))
            for suffix, on, where in INDEXES
        ),
        schema=parts[0] if len(parts) > 1 else None,
    )


def find(session: Session, name: str, needed: tuple[str, ...]) -> tuple[Table, str, str]:
    """The table, and its key column's name and type."""
    if not session.value("catalog.exists", name=name):
        raise InvalidOption(
            f"the registry's table {name} does not exist; make it with the registry's create(conn), or in a "
            "migration from its table(metadata)"
        )
    table = find_table(session, name)
    columns = session.rows("registry.shape", table=table.oid)
    key = next((column for column in columns if column["is_key"]), None)
    missing = [name for name in needed if name not in table.columns] + (
        [] if key else ["a one-column primary key"]
    )
    if key is None or missing:
        raise InvalidOption(
            f"{table.label} is not a registry's table: it lacks {', '.join(missing)}; "
            "create one with the registry's create(conn) or table(metadata)"
        )
    return table, key["name"], key["type"]


def require(session: Session, name: str, key: KeyType) -> tuple[Table, str]:
    table, column, kind = find(session, name, tuple(name for name, _, _ in COLUMNS))
    if _KEY_TYPES.get(kind) != key:
        raise InvalidOption(
            f"the key of {table.label} is {kind}, but the registry's key_type is {key.name}; make the two agree"
        )
    return table, column
