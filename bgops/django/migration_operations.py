"""`Enqueue` and `EnsureFinished`: queue a backfill in one migration, and refuse a later one until it is complete."""

from collections.abc import Mapping
from typing import Any, Unpack

from django.db import router
from django.db.migrations.operations.base import Operation

from bgops import config
from bgops.adapters import callers
from bgops.api import migrating
from bgops.api.enqueue import EnqueueOptions, enqueue
from bgops.django import project
from bgops.handlers.definition import Handler
from bgops.planning import imported
from bgops.schema.version import installed_revision
from bgops.store import identities

# The handlers that loaded migrations name, so that a later migration can run them.
_named_handlers: dict[str, Handler[...]] = {}


class _DataOperation(Operation):
    """Changes no model. As with `RunSQL`, the routers decide where it runs, and are given its `hints`."""

    reduces_to_sql = False
    hints: Mapping[str, Any]

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def _runs_on(self, app_label: str, schema_editor: Any) -> bool:
        return bool(router.allow_migrate(schema_editor.connection.alias, app_label, **self.hints))


class Enqueue(_DataOperation):
    """`bgops.enqueue` in the migration's transaction. Reversed, it cancels the operation and frees its name."""

    def __init__(
        self,
        work: "str | Handler[...]",
        *,
        args: Mapping[str, Any] | None = None,
        hints: Mapping[str, Any] | None = None,
        **options: Unpack[EnqueueOptions],
    ) -> None:
        self.work, self.args, self.hints, self.options = work, args, hints or {}, options
        self.reversible = options.get("name") is not None
        if isinstance(work, Handler):
            _named_handlers[work.name] = work

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if self._runs_on(app_label, schema_editor):
            # A router that knows nothing of bgops may have kept `migrate` from installing it here.
            project.install(schema_editor.connection)
            options = self.options.copy()
            if name := options.get("name"):
                options["name"] = _name_for_tenant(name, schema_editor.connection)
            enqueue(schema_editor.connection, self.work, args=self.args, **options)

    def database_backwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if self._runs_on(app_label, schema_editor):
            name = _stored_name(self.options.get("name") or "", schema_editor.connection)
            migrating.forget(callers.adapt(schema_editor.connection), name)

    def describe(self) -> str:
        return f"Queue the bgops operation {self.options.get('name') or ''}".strip()


class EnsureFinished(_DataOperation):
    """Raises unless the named operation has finished and, with `verify`, no row still matches its filter.

    If anything is left, it commits the migration so far and does the rest itself, up to `inline_rows` rows.
    """

    def __init__(
        self,
        name: str,
        *,
        verify: bool = False,
        inline_rows: int = 100_000,
        hints: Mapping[str, Any] | None = None,
    ) -> None:
        migrating.check_inline_rows(inline_rows)
        self.name, self.verify, self.inline_rows, self.hints = name, verify, inline_rows, hints or {}

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if self._runs_on(app_label, schema_editor):
            session = callers.adapt(schema_editor.connection)
            # Committing underneath Django leaves its atomic block a transaction to go on with.
            commit = None if schema_editor.connection.savepoint_ids else session.driver.commit
            migrating.ensure_finished(
                session,
                _stored_name(self.name, schema_editor.connection),
                verify=self.verify,
                inline_rows=self.inline_rows,
                commit=commit,
                handlers=_handlers,
            )

    def database_backwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        pass

    def describe(self) -> str:
        return f"Ensure that the bgops operation {self.name} has finished"


def _name_for_tenant(name: str, connection: Any) -> str:
    """django-tenants runs a migration once for each schema, and each needs an operation of its own."""
    schema = getattr(connection, "schema_name", "public")
    return name if schema == "public" else f"{name}@{schema}"


def _stored_name(name: str, connection: Any) -> str:
    """Version 0.2 stored the first tenant's operation under the bare name."""
    own, session = _name_for_tenant(name, connection), callers.adapt(connection)
    is_missing = (
        own != name and installed_revision(session) and not identities.find(session, identities.of(own))
    )
    return name if is_missing and identities.find(session, identities.of(name)) else own


def _handlers() -> imported.Imported:
    found = imported.load([*config.load().imports, *project.handler_modules()])
    return imported.Imported({**found.handlers, **_named_handlers})
