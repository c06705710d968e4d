"""`bgops.Registry`."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from bgops import options
from bgops.adapters import callers
from bgops.adapters.callers import Connectable
from bgops.adapters.checked import Checked
from bgops.db.quoting import identifier, name_parts
from bgops.errors import InvalidOption
from bgops.functions import require_plain_function
from bgops.registry import table as tables
from bgops.registry.spec import Followed, RegistrySpec
from bgops.schema.version import require_schema
from bgops.store import marks

if TYPE_CHECKING:
    import sqlalchemy as sa

Key = int | str | uuid.UUID
Sync = TypeVar("Sync", bound=Callable[[Any], object])
Verify = TypeVar("Verify", bound=Callable[[Any], bool])


class Registry:
    """Items that are synced and verified in parallel, at most `capacity` at once across all runners.

    `source` is the `table.column` whose existing values are registered as items. An item that runs for
    longer than `timeout` fails. `sync_every` and `verify_every` count from each item's last run.
    """

    def __init__(
        self,
        table: str,
        *,
        source: str | None = None,
        capacity: int = 25,
        timeout: str | float | timedelta = "1h",
        sync_every: str | float | timedelta | None = None,
        verify_every: str | float | timedelta | None = "7d",
        key_type: object = "bigint",
        name: str | None = None,
        database: str | None = None,
    ) -> None:
        if type(capacity) is not int or not 1 <= capacity <= 10_000:
            raise InvalidOption(f"capacity cannot be {capacity!r}: give a whole number from 1 to 10,000")
        self.name, self.database = name or table, database
        hint = 'source, which is like "files.id",'
        self._spec = RegistrySpec(
            name=self.name,
            parts=name_parts(table, "the registry's table", (1, 2)),
            key_type=tables.key_type(key_type),
            source=None if source is None else name_parts(source, hint, (2, 3)),
            capacity=capacity,
            timeout=options.period("timeout", timeout),
            sync_every=options.period("sync_every", sync_every),
            verify_every=options.period("verify_every", verify_every),
        )
        self._checked: Checked[bool] = Checked()

    def sync(self, function: Sync) -> Sync:
        """Decorates the function that copies one item. It fails by raising, and may be called twice."""
        require_plain_function(function, "a sync function")
        self._spec = replace(self._spec, sync=function)
        return function

    def verify(self, function: Verify) -> Verify:
        """Decorates the function that says whether one item's copy is right. False causes a resync."""
        require_plain_function(function, "a verify function")
        self._spec = replace(self._spec, verify=function)
        return function

    def follow(self, table: str, *, key: str, id: str = "id") -> None:
        """Marks the item in the column `key` for each row of an event table, whose `id` counts upward."""
        events = Followed(identifier(*name_parts(table, "the event table", (1, 2))), key, id)
        self._spec = replace(self._spec, followed=(*self._spec.followed, events))

    def create(self, conn: Connectable) -> None:
        """Creates the table in the caller's transaction, unless it exists."""
        session = callers.adapt(conn)
        with session.joined(), session.atomic():
            tables.create(session, self._spec.parts, self._spec.key_type)
            tables.require(session, self._spec.table, self._spec.key_type)

    def table(self, metadata: "sa.MetaData") -> "sa.Table":
        """Declares the table in SQLAlchemy metadata, for Alembic's autogenerate."""
        return tables.declare(metadata, self._spec.parts, self._spec.key_type)

    def mark(self, conn: Connectable, keys: Key | Iterable[Key]) -> None:
        """Says that these items are new or have changed, as part of the caller's transaction."""
        self._append(conn, keys, is_removal=False)

    def remove(self, conn: Connectable, keys: Key | Iterable[Key]) -> None:
        """Asks a runner to delete these items' rows. An item that is running is deleted after it finishes."""
        self._append(conn, keys, is_removal=True)

    def _append(self, conn: Connectable, keys: Key | Iterable[Key], *, is_removal: bool) -> None:
        several = keys if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [keys]
        texts = dict.fromkeys(map(self._spec.key_type.text, several))
        session = callers.adapt(conn)
        with session.joined():
            if not self._checked.get(session):
                require_schema(session)
                tables.require(session, self._spec.table, self._spec.key_type)
                self._checked.set(session, True)
            marks.add_keys(session, self._spec.target, texts, is_removal=is_removal)


def spec_of(registry: Registry) -> RegistrySpec:
    """Returns the spec. This is not an attribute, because that would become part of the public API."""
    return registry._spec
