"""Puts Django's ORM inside a batch's transaction while a handler runs.

Django's connections belong to a thread. In the handler's thread, each alias for the batch's database is replaced by
a copy that sends everything through the batch's connection, and that believes it is inside `atomic()`.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, Self

import psycopg
from django.apps import apps
from django.conf import settings
from django.db import connections, transaction
from django.db.backends.postgresql.psycopg_any import get_adapters_template
from psycopg.adapt import AdaptersMap
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg.types import TypeInfo, hstore

from bgops.db.quoting import set_local
from bgops.handlers.guard import Guard, GuardedCursor, Misuse

_UTC = {"UTC", "Etc/UTC", "GMT"}
_WHICH_DATABASE = "SELECT current_database() || ' ' || extract(epoch FROM pg_postmaster_start_time())"


@contextmanager
def inside_batch(driver: psycopg.Connection[Any], guard: Guard) -> Iterator[None]:
    with ExitStack() as stack:
        joined = []
        for alias in connections if settings.configured else ():
            if (own := connections[alias]).vendor != "postgresql":
                continue
            stack.callback(own.close)
            if _has_same_address(own.settings_dict, driver):
                stack.callback(connections.__setitem__, alias, own)
                joined.append(_join(own, driver, guard))
            else:
                stack.enter_context(own.execute_wrapper(_SecondConnectionCheck(driver)))
        yield
        is_open = driver.info.transaction_status == TransactionStatus.INTRANS
        if is_open and any(each.needs_rollback for each in joined):
            raise Misuse(
                "the handler returned with Django's transaction marked for rollback; raise to roll the batch "
                "back, and put `with transaction.atomic():` around what may fail"
            )


def _has_same_address(alias: dict[str, Any], driver: psycopg.Connection[Any]) -> bool:
    info, options = driver.info, alias["OPTIONS"]
    # Aliases for one database may differ in their search_path, and so in their tables.
    if "search_path" in options.get("options", "") and not f"{info.options} ".startswith(
        f"{options['options']} "
    ):
        return False
    if "service" in options:
        is_same_service = info.get_parameters().get("service") == options["service"]
        return is_same_service and alias["NAME"] in ("", info.dbname)
    hosts = alias["HOST"] or options.get("host") or os.environ.get("PGHOST")
    ports = alias["PORT"] or options.get("port") or os.environ.get("PGPORT") or 5432
    is_same_host = info.host in hosts.split(",") if hosts else info.host.startswith("/")
    return is_same_host and str(info.port) in str(ports).split(",") and alias["NAME"] == info.dbname


class _SecondConnectionCheck:
    """Refuses an alias that reaches the batch's database by another address, as it would commit by itself."""

    def __init__(self, driver: psycopg.Connection[Any]) -> None:
        self._driver, self._is_checked = driver, False

    def __call__(self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
        if not self._is_checked:
            with context["connection"].connection.cursor() as cursor:
                cursor.execute(_WHICH_DATABASE)
                if cursor.fetchone() == self._driver.execute(_WHICH_DATABASE).fetchone():
                    raise Misuse(
                        f"the alias {context['connection'].alias!r} reaches this batch's database with another "
                        "address or search_path, so it would commit outside the batch; run the handler with "
                        "manage.py bgops, and use the alias that it runs on"
                    )
            self._is_checked = True
        return execute(sql, params, many, context)


def _join(own: Any, driver: psycopg.Connection[Any], guard: Guard) -> Any:
    adapters = AdaptersMap(get_adapters_template(settings.USE_TZ, own.timezone))
    copy = own.copy()
    copy.settings_dict["OPTIONS"].pop("pool", None)
    copy.connection, copy.on_commit = driver, _refuse_on_commit
    copy.in_atomic_block, copy.atomic_blocks = True, [transaction.atomic(own.alias)]
    copy.create_cursor = lambda name=None: _Cursor(driver, guard, own, adapters)
    connections[own.alias] = copy
    if apps.is_installed("django.contrib.postgres"):
        from django.contrib.postgres.signals import get_hstore_oids

        for oid, array_oid in zip(*get_hstore_oids(own.alias), strict=True):
            hstore.register_hstore(TypeInfo("hstore", oid, array_oid), adapters)
    return copy


def _refuse_on_commit(*_: object, **__: object) -> NoReturn:
    raise Misuse(
        "transaction.on_commit() cannot be used in a handler; do the work directly, so that it happens at least "
        "once, or write a row that asks for it"
    )


class _Cursor(GuardedCursor, psycopg.ClientCursor[Any]):
    def __init__(
        self, driver: psycopg.Connection[Any], guard: Guard, own: Any, adapters: AdaptersMap
    ) -> None:
        super().__init__(driver, guard=guard, row_factory=tuple_row)
        self._adapters, self._own = adapters, own

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        with self._in_djangos_zone():
            return super().execute(query, params, **options)

    def executemany(self, query: Any, params_seq: Any, **options: Any) -> None:
        with self._in_djangos_zone():
            super().executemany(query, params_seq, **options)

    @contextmanager
    def _in_djangos_zone(self) -> Iterator[None]:
        """Django takes the session's time zone to be its own, while the handler's `where` needs the batch's."""
        zone, wanted = self.connection.info.parameter_status("TimeZone"), self._own.timezone_name
        if not wanted or zone == wanted or {zone, wanted} <= _UTC:
            yield
            return
        self._set_zone(wanted)
        try:
            yield
        finally:
            self._set_zone(zone)

    def _set_zone(self, zone: str | None) -> None:
        if self.connection.info.transaction_status == TransactionStatus.INTRANS:
            self.connection.execute(set_local({"TimeZone": zone}).encode())
