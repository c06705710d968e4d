"""The app, which installs or upgrades the bgops schema before `migrate` runs any migration."""

from django.apps import AppConfig
from django.db import connections, router
from django.db.models.signals import pre_migrate

from bgops.django import project


class BgopsConfig(AppConfig):
    name = "bgops.django"
    label = "bgops"

    def ready(self) -> None:
        pre_migrate.connect(_install, sender=self)


def _install(using: str, **_: object) -> None:
    if connections[using].vendor == "postgresql" and router.allow_migrate(using, BgopsConfig.label):
        project.install(connections[using])
