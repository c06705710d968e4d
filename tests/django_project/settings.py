"""A project that the tests run in processes of their own, as Django can be set up only once."""

import os
import sys
from importlib import import_module

import psycopg
from psycopg.conninfo import conninfo_to_dict

if os.environ.get("DRIVER") == "psycopg2":
    # Django takes psycopg2 only if it cannot import psycopg.
    sys.modules["psycopg"] = None
    import_module("django.db.backends.postgresql.base")
    sys.modules["psycopg"] = psycopg


def _database(variable):
    address = conninfo_to_dict(os.environ[variable])
    return {"ENGINE": "django.db.backends.postgresql", "NAME": address.pop("dbname"), "OPTIONS": address}


class Router:
    def db_for_write(self, model, **_):
        return "logs" if model.__name__ == "Log" else None

    db_for_read = db_for_write

    def allow_migrate(self, alias, app_label, model_name=None, **_):
        return app_label == "bgops" or (alias == "logs") == (model_name == "log")


DATABASES = {
    "default": _database("DATABASE_URL"),
    "logs": _database("LOGS_URL"),
    "lite": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
DATABASE_ROUTERS = [Router()]
INSTALLED_APPS = ["bgops.django", "club"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
USE_TZ = True
