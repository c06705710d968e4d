"""A project that the tests run in processes of their own, as Django can be set up only once."""

import os

from psycopg.conninfo import conninfo_to_dict


def _database(variable):
    address = conninfo_to_dict(os.environ[variable])
    if "ROLE" in os.environ:
        address["assume_role"] = os.environ["ROLE"]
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
SILENCED_SYSTEM_CHECKS = ["bgops.W001"]
