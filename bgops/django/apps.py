"""The app. It installs or upgrades the bgops schema before `migrate`, and adds a system check and a serializer."""

from importlib.util import find_spec

from django.apps import AppConfig
from django.core import checks
from django.db import connections, router
from django.db.migrations.serializer import FunctionTypeSerializer, Serializer
from django.db.models.signals import pre_migrate

from bgops.django import project
from bgops.handlers.definition import Handler


class BgopsConfig(AppConfig):
    name = "bgops.django"
    label = "bgops"

    def ready(self) -> None:
        pre_migrate.connect(_install, sender=self)
        checks.register(_check_driver, checks.Tags.compatibility)
        # `squashmigrations` writes a handler as it would the function.
        Serializer.register(Handler, FunctionTypeSerializer)


def _check_driver(**_: object) -> list[checks.Warning]:
    if find_spec("psycopg2") is None:
        return []
    return [
        checks.Warning(
            "psycopg2 is installed, but Django uses psycopg 3, which bgops has brought.",
            hint="Test your project on psycopg 3, and then uninstall psycopg2 or silence this check. To stay on "
            "psycopg2, install bgops in an environment of its own, and give it a URL.",
            id="bgops.W001",
        )
    ]


def _install(using: str, **_: object) -> None:
    if connections[using].vendor == "postgresql" and router.allow_migrate(using, BgopsConfig.label):
        project.install(connections[using])
