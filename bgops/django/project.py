"""Reads a Django project's databases and handlers from its settings and apps."""

from dataclasses import replace
from functools import partial
from typing import Any

import psycopg
from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import module_has_submodule

from bgops import config
from bgops.adapters import callers
from bgops.config import DEFAULT_DATABASE, Config, Database
from bgops.db import urls
from bgops.db.session import Connection
from bgops.errors import InvalidOption
from bgops.log import logger


def load_config(path: str | None = None) -> Config:
    """The config file, with a database for each PostgreSQL alias and each app's `operations` among its imports."""
    loaded = config.load(path)
    aliases = [
        alias
        for alias in connections
        if connections[alias].vendor == "postgresql"
        and not connections[alias].settings_dict["TEST"]["MIRROR"]
    ]
    if not aliases:
        raise InvalidOption(
            "bgops needs PostgreSQL; give one of DATABASES the ENGINE django.db.backends.postgresql"
        )
    default = DEFAULT_DB_ALIAS if DEFAULT_DB_ALIAS in aliases else aliases[0]
    configured = {database.name: database for database in loaded.databases}
    if DEFAULT_DATABASE in configured and DEFAULT_DATABASE not in aliases and default not in configured:
        configured[default] = configured.pop(DEFAULT_DATABASE)
    if unknown := sorted(configured.keys() - set(aliases)):
        raise InvalidOption(
            f"the config file has [databases.{unknown[0]}], which is no PostgreSQL alias in DATABASES; rename it to "
            f"one of {', '.join(aliases)}"
        )
    databases = tuple(
        replace(
            configured.get(alias, Database()),
            name=alias,
            url=urls.Renewable(partial(_url, alias)),
            is_named=True,
            is_default=alias == default,
        )
        for alias in aliases
    )
    return replace(loaded, databases=databases, imports=(*loaded.imports, *handler_modules()))


def handler_modules() -> list[str]:
    return [
        f"{app.name}.operations"
        for app in apps.get_app_configs()
        if module_has_submodule(app.module, "operations")
    ]


def _url(alias: str) -> str:
    """Does not connect, as one database that is down must not stop work on the others."""
    connection = connections[alias]
    given = urls.known_to_libpq(connection.get_connection_params())
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        given["options"] = urls.with_role(given.get("options", ""), role)
    return psycopg.conninfo.make_conninfo(**given)


def install(connection: Any) -> None:
    """Installs or upgrades the schema in a transaction of its own."""
    from bgops.schema import install as installer

    with Connection(callers.adapt(connection).conninfo()) as own:
        for warning in installer.install(own).warnings:
            logger.warning("bgops: %s", warning)
